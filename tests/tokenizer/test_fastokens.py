"""fastokens must give the ids of the installed tokenizers. TEST_EFFORT=2 or more runs the sweeps in full."""

import json
import os
import random
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import families
import fastokens
import numpy as np
import pytest
import tokenizers
from effort import EFFORT
from helpers import contents, pretokenize, raises, write_jsonl
from inline import inline_jobs  # noqa: F401

import plast_uring as pu
from plast_uring.engine import machine
from plast_uring.prepare import pool, tasks, units
from plast_uring.tokenizer import byte_level, comparison, encoders, fast, loading
from plast_uring.tools.bench.data import sample_texts

PARTS = [*" \t\n\r\x0b\x1c\x85\xa0\u2028\u3000\u200d\ufeff\0\u0301aAs1.'!/İßǅ①한\u1112\u1161東は\u2581Ġ😀é\u017f\u0c3c"]
PARTS += ["'s", "'LL", " ", "  ", " the", "<|end", "<unk>", "<s>", "<0x41>", "<|endoftext|>", *families.MARKERS]


def library(definition):
    """Straight from tokenizers, with none of our code."""
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(definition))
    compiled = tokenizer.compile() if hasattr(tokenizer, "compile") else None

    def encode(texts, parse=False):
        if compiled:
            encodings = compiled.encode_batch(texts, add_special_tokens=False, encode_special_tokens=not parse)
        else:
            tokenizer.encode_special_tokens = not parse
            encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [list(encoding.ids) for encoding in encodings]

    return encode


def ours(definition):
    content = json.dumps(definition).encode()
    family = loading.family(content)
    assert family
    encoder = fast.FastEncoder(content, family, lambda: encoders.make_encoder(content))

    def encode(texts, parse=False):
        tokens, lengths = encoder.encode(texts, encoders.Form(parse=parse))
        return [row.tolist() for row in np.split(tokens, np.cumsum(lengths)[:-1])]

    return encode


def hard_texts(count):
    rng = random.Random(count)
    parts = (rng.choices(PARTS, k=rng.randrange(9)) for _ in range(count))
    texts = ["".join(part * rng.choice([1, 1, 1, 2, 5, 70]) for part in some) for some in parts]
    return [*comparison.AWKWARD, *texts, *(f"a{blank * 5000}b" for blank in (" ", "\n", "1", "="))]


def code_points(step):
    """Each in the places where its class or its normal form shows. Planes 4 to 13 are empty, and 15 and 16 private."""
    numbers = [*range(0x100, 0xD800), *range(0xE000, 0x34000), *range(0xE0000, 0xE0200), *range(0x10FF00, 0x110000)]
    for c in map(chr, [*range(0x100), 0x17F, 0x212A, *numbers[::step]]):
        yield f"a{c}a{c}A 1{c}!{c}\n a'{c}a a\u0345{c} a{c}\u0334 {unicodedata.normalize('NFD', c)}"
    # Pairs that compose since Unicode 16, which Python's own tables may lack.
    yield from ("\U000105d2\u0307", "\U00011382\U000113c9", "\U0001611e\U0001611f", "\U00016d67\U00016d67")


def assert_same(definition, *groups):
    mine, theirs = ours(definition), library(definition)
    for texts, parse in groups:
        pairs = zip(texts, mine(texts, parse), theirs(texts, parse), strict=True)
        assert [ascii(text[:200]) for text, one, other in pairs if one != other][:5] == []


def write(folder, definition):
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    return folder


@pytest.mark.parametrize("family", families.PIPELINES)
def test_each_pipeline_gives_the_librarys_ids(family):
    texts = hard_texts(150 * EFFORT)
    assert_same(
        families.small(family), (texts, False), (texts, True), ([*code_points(1 if EFFORT > 1 else 151)], False)
    )


@pytest.mark.parametrize("flag", ["lstrip", "rstrip", "single_word", "normalized"])
@pytest.mark.parametrize("family", ["GPT-NeoX", "Llama 3", "SentencePiece", "SentencePiece, Metaspace"])
def test_added_tokens_with_any_flag_give_the_librarys_ids_or_are_left_to_it(family, flag):
    definition = families.small(family)
    definition["added_tokens"] = [token | {flag: True} for token in definition["added_tokens"]]
    if loading.family(json.dumps(definition).encode()):
        assert_same(definition, *((hard_texts(60 * EFFORT), parse) for parse in (False, True)))
    else:
        assert flag == "single_word" or family.startswith("SentencePiece")


@pytest.mark.parametrize("name", families.FROM_HUB | families.FROM_WHEELS if EFFORT > 1 else families.FROM_HUB)
def test_real_vocabularies_give_the_librarys_ids(name):
    texts = hard_texts(200 * EFFORT)
    real = sample_texts(os.environ.get("BENCH_CORPUS"), 100_000 * EFFORT)
    definition = (families.FROM_HUB | families.FROM_WHEELS)[name]()
    assert_same(definition, (texts + real, False), (texts, True), ([*code_points(1 + 300 // EFFORT)], False))


def test_threads_that_share_an_encoder_get_the_librarys_ids():
    definition, texts = families.small("Llama 3"), sample_texts(None, 100_000)
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(ours(definition), [texts] * 4 * EFFORT)) == [library(definition)(texts)] * 4 * EFFORT


def test_the_long_s_needs_the_reference():
    definition, text = families.small("o200k"), "it'\u017fa"
    assert fastokens.Tokenizer.from_json_str(json.dumps(definition)).encode(text).ids != library(definition)([text])[0]


def unusual(change):
    definition = families.small("SentencePiece" if change == "a letter is missing" else "GPT-2")
    vocabulary, added, level = definition["model"]["vocab"], definition["added_tokens"], definition["pre_tokenizer"]
    if change == "digits":
        steps = [{"type": "Digits", "individual_digits": True}, level]
        definition["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    elif change == "prefix space":
        definition["pre_tokenizer"] = level | {"add_prefix_space": True}
    elif change == "lower case":
        definition["normalizer"] = {"type": "Lowercase"}
    elif change == "a gap":
        vocabulary["zzz"] = len(vocabulary) + 5
    elif change == "a misnumbered token":
        added.append(byte_level.added_token("!!!", len(vocabulary) + 5))
    elif change == "overlapping tokens":
        added.append(byte_level.added_token("end|", len(vocabulary), special=False) | {"normalized": True})
    else:
        vocabulary["\u4eac\u4eac"] = len(vocabulary)
    return definition


@pytest.mark.parametrize(
    "change",
    [
        "digits",
        "prefix space",
        "lower case",
        "a gap",
        "a misnumbered token",
        "a letter is missing",
    ],
)
def test_other_pipelines_are_left_to_the_reference(change):
    assert loading.family(json.dumps(unusual(change)).encode()) is None


def test_added_tokens_that_overlap_give_the_librarys_ids():
    assert_same(unusual("overlapping tokens"), *((hard_texts(100), parse) for parse in (False, True)))


@pytest.fixture
def job(tmp_path, monkeypatch):
    """Four units, of which the third has the word "odd"."""
    monkeypatch.setattr(units, "unit_bytes", lambda total: 70)
    texts = [
        "a it'\u017f <|end|>",
        "",
        "plain words",
        "a\u0345\u1ac1 東京",
        "an odd one, to be sure",
        "the last of them",
    ]
    corpus, tokenizer = write_jsonl(tmp_path / "in.jsonl", texts), write(tmp_path / "t", families.small("Qwen"))

    def run(out="out", inputs=corpus, **options):
        return pretokenize(inputs, tmp_path / out, **{"tokenizer": tokenizer, "bos": 1, "eos": 2} | options)

    run.corpus, run.tokenizer, run.texts = corpus, tokenizer, texts
    run.expected = [token for row in library(families.small("Qwen"))(texts) if row for token in (1, *row, 2)]
    return run


def libraries(folder):
    return [entry.split()[0] for entry in json.loads((folder / "manifest.json").read_text())["tokenizer"]["libraries"]]


def test_a_job_gives_the_same_shards_with_and_without_fastokens(job, tmp_path, monkeypatch):
    data = job("on", workers=2)
    assert data.read(0, data.num_tokens).tolist() == job.expected
    monkeypatch.setenv("PLAST_URING_FASTOKENS", "off")
    job("off")
    assert (libraries(tmp_path / "on"), libraries(tmp_path / "off")) == (["tokenizers", "fastokens"], ["tokenizers"])
    on, off = ({**contents(tmp_path / name), "manifest.json": None} for name in ("on", "off"))
    assert on == off


def go_wrong(monkeypatch, word):
    right = fast.FastEncoder._encode
    monkeypatch.setattr(
        fast.FastEncoder, "_encode", lambda self, texts, form: right(self, [t.replace(word, "x") for t in texts], form)
    )


@pytest.mark.parametrize(("word", "named"), [("odd", ["an odd one", "in.jsonl"]), ("o'clock", ["test text"])])
def test_a_difference_stops_the_job_and_the_switch_mends_it(job, tmp_path, monkeypatch, word, named):
    go_wrong(monkeypatch, word)
    with raises(ValueError, "different ids", "PLAST_URING_FASTOKENS=off", *named):
        job()
    assert not (tmp_path / "out/manifest.json").exists()
    monkeypatch.setenv("PLAST_URING_FASTOKENS", "off")
    data = job()
    assert data.read(0, data.num_tokens).tolist() == job.expected


def test_the_switch_redoes_the_units_whose_wrong_ids_were_not_sampled(job, monkeypatch):
    go_wrong(monkeypatch, "plain")
    monkeypatch.setattr(comparison, "_FIRST_TOKENS", -1000)
    assert job(task="0/2") is None
    monkeypatch.setenv("PLAST_URING_FASTOKENS", "off")
    data = job()
    assert data.read(0, data.num_tokens).tolist() == job.expected


def test_a_difference_stops_a_stream(job, monkeypatch):
    def rows(**options):
        text = pu.TextStream(job.corpus, tokenizer=job.tokenizer, bos=1, eos=2, **options)
        with pu.Loader(text, seq_len=len(job.expected), batch_size=1, output="tokens", shuffle=False) as loader:
            return next(iter(loader)).tolist()

    assert rows() == [job.expected]
    go_wrong(monkeypatch, "odd")
    with raises(ValueError, "an odd one", "PLAST_URING_FASTOKENS=off"):
        rows()
    assert rows(config=pu.Config(fastokens=False)) == [job.expected]


def test_the_sample_is_a_small_share_and_reaches_later_batches():
    sampler, texts = comparison.Sampler(None), ["x"] * 100
    documents = np.zeros(100_000, np.uint16), np.full(100, 1000)
    counts = [len(list(sampler.pick(texts, documents, encoders.Form(), ""))) for _ in range(500)]
    assert counts[0] > 1 and sum(counts[250:]) in range(45, 55)


def test_a_worker_with_another_version_stops_the_job(job, monkeypatch):
    monkeypatch.setenv("PLAST_URING_FASTOKENS", "off")
    make, other = tasks.Tools.__init__, json.dumps(families.small("Qwen") | {"normalizer": None}).encode()
    monkeypatch.setattr(tasks.Tools, "__init__", lambda self, definition: make(self, other))
    with raises(ValueError, "same version of tokenizers"):
        job()


def test_work_goes_on_under_other_versions_only_if_they_encode_alike(job, tmp_path, monkeypatch):
    def stream():
        return pu.Loader(pu.TextStream(job.corpus, tokenizer=job.tokenizer, eos=2), seq_len=4, batch_size=1)

    more = write_jsonl(tmp_path / "more.jsonl", ["more"])
    job("whole"), job("begun", task="0/2"), job("anew", task="0/2")
    with stream() as loader:
        state = loader.state_dict()
    monkeypatch.setattr(loading.Tokenizer, "libraries", lambda self: ["other 9"])
    with monkeypatch.context() as patch:
        patch.setattr(loading.Tokenizer, "awkward_xxh3", "other")
        with raises(ValueError, "cannot resume", tokenizers.__version__, "other 9"):
            job("begun")
        with raises(ValueError, "cannot append", tokenizers.__version__):
            job("whole", more, append=True)
        with stream() as loader, raises(ValueError, "version of tokenizers"):
            loader.load_state_dict(state)
        job("anew", overwrite=True)
    job("begun"), job("whole", more, append=True)
    assert libraries(tmp_path / "begun") == libraries(tmp_path / "whole") == ["tokenizers", "fastokens", "other"]
    assert libraries(tmp_path / "anew") == ["other"]


@pytest.mark.parametrize(
    ("family", "digests"), [("GPT-2", ("ca8d34153a657773",) * 2), ("Qwen", ("4b1cb3d919e6f572", "f24430fdffe59382"))]
)
def test_the_awkward_text_tells_the_versions_apart_where_they_differ(family, digests):
    digest = comparison.awkward_digest(encoders.make_encoder(json.dumps(families.small(family)).encode()))
    assert digest == digests[encoders.is_slow()]


@pytest.mark.parametrize(("quota", "gib", "workers"), [(float("inf"), 999, 192), (7.5, 999, 8), (8, 2, 3), (0.1, 0, 1)])
def test_the_default_workers_fit_a_cgroup(monkeypatch, quota, gib, workers):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(192))
    monkeypatch.setattr(machine, "cpu_quota", lambda: quota)
    monkeypatch.setattr(machine, "memory_limit", lambda: gib * 2**30)
    assert pool.Pool(None, None)._size == workers
