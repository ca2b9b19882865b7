"""CI runs this folder on tokenizers 1.0 and on 0.2x. Literal ids and hashes show where both give the same."""

import hashlib
import json
import random
import warnings
from types import SimpleNamespace

import pytest
import tokenizers
from families import from_hub
from helpers import FIXTURES, pretokenize, raises, write_jsonl
from inline import inline_jobs  # noqa: F401
from word_tokenizer import VOCABULARY, special, write_tokenizer

import plast_uring as pu
from plast_uring.tokenizer import encoders

GPT2 = "openai-community/gpt2"
HARD_TEXTS = [
    "Hello, world! It's 2 o'clock.",
    "before <|endoftext|> between </s> [SEP] <|im_end|> after",
    "naïve cafe\u0301 \ufb01 Привет 你好 مرحبا 👩\u200d👩\u200d👧 \u2028 \x00 \ufeff end",
    "tabs\t\t\tand" + " " * 300 + "spaces\r\n\r\n",
    "x" * 3000,
]


@pytest.fixture
def encode(tmp_path):
    def run(tokenizer, texts=("a b",), **options):
        corpus = write_jsonl(tmp_path / "in.jsonl", texts)
        dataset = pretokenize(corpus, tmp_path / "out", tokenizer=tokenizer, overwrite=True, **options)
        return [dataset.document(i).tolist() for i in range(dataset.num_documents)]

    return run


@pytest.mark.parametrize(
    ("adds_bos", "options", "expected"),
    [
        (False, {}, [3, 4, 2]),
        (True, {}, [1, 3, 4, 2]),
        (True, {"bos": "<s>"}, [1, 3, 4, 2]),
        (True, {"bos": None, "eos": None}, [3, 4]),
        (False, {"bos": 0, "eos": "a"}, [0, 3, 4, 3]),
    ],
)
def test_each_document_gets_its_markers_once(tmp_path, encode, adds_bos, options, expected):
    tokenizer = write_tokenizer(tmp_path / "t", adds_bos=adds_bos)
    assert encode(tokenizer, ["a b", "", " ", "a b"], **options) == [expected] * 2
    assert json.loads((tmp_path / "out/manifest.json").read_text())["empty_documents"] == 2
    assert (tmp_path / "out/tokenizer.json").read_bytes() == (tokenizer / "tokenizer.json").read_bytes()


@pytest.mark.parametrize(
    "configs",
    [
        {"tokenizer_config.json": {"eos_token": {"content": "</s>"}}, "config.json": {"eos_token_id": 1}},
        {"tokenizer_config.json": {"eos_token": None}, "special_tokens_map.json": {"eos_token": "</s>"}},
        {"config.json": {"eos_token_id": 2}},
        {"generation_config.json": {"eos_token_id": [2]}},
    ],
)
def test_the_eos_is_the_one_declared_beside_the_tokenizer(tmp_path, encode, configs):
    assert encode(write_tokenizer(tmp_path / "t", configs) / "tokenizer.json") == [[3, 4, 2]]


@pytest.mark.parametrize(
    ("configs", "options", "words"),
    [
        ({}, {}, "does not declare an EOS"),
        ({"config.json": {"eos_token_id": [1, 2]}}, {}, "several EOS"),
        ({"config.json": {"eos_token_id": 50256}}, {}, "50256"),
        ({}, {"eos": "<eos>"}, "no token '<eos>'"),
        ({}, {"eos": 2, "bos": 8}, "bos"),
    ],
)
def test_a_doubtful_marker_is_an_error_before_anything_is_written(tmp_path, encode, configs, options, words):
    with raises(ValueError, words):
        encode(write_tokenizer(tmp_path / "t", configs), **options)
    assert not (tmp_path / "out").exists()


def test_text_that_spells_a_special_token_stays_text(tmp_path, encode):
    assert encode(write_tokenizer(tmp_path / "t"), ["a </s> b"]) == [[3, 5, 6, 7, 4, 2]]


def test_special_tokens_are_parsed_on_request(tmp_path, encode):
    assert encode("bytes", ["a<eos>ÿ"], special_tokens="parse") == [[97, 256, 195, 191, 256]]
    tokenizer = write_tokenizer(tmp_path / "t")
    assert encode(tokenizer, ["a </s> b"], special_tokens="parse") == [[3, 2, 4, 2]]
    with raises(FileExistsError, "special_tokens ('parse', not 'text')"):
        pretokenize(tmp_path / "in.jsonl", tmp_path / "out", tokenizer=tokenizer)

    def loader(**options):
        text = pu.TextStream(tmp_path / "in.jsonl", tokenizer=tokenizer, **options)
        return pu.Loader(text, seq_len=4, batch_size=1, output="tokens")

    with loader(special_tokens="parse") as parsing, loader() as plain:
        assert next(iter(parsing)).tolist() == [[3, 2, 4, 2]]
        with raises(ValueError, "special_tokens is 'parse'"):
            plain.load_state_dict(parsing.state_dict())


def test_truncation_and_padding_are_ignored_and_an_object_is_unchanged(tmp_path, encode):
    truncation = dict(direction="Right", max_length=2, strategy="LongestFirst", stride=0)
    padding = dict(strategy={"Fixed": 9}, direction="Right", pad_id=0, pad_type_id=0, pad_token="<unk>")
    folder = write_tokenizer(tmp_path / "t", truncation=truncation, padding=padding)
    plain = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    before, expected = plain.to_str(), [[3, 4, 3, 4, 2], [4, 2]]
    assert encode(folder, ["a b a b", "b"]) == encode(plain, ["a b a b", "b"], eos=2) == expected
    assert encode(SimpleNamespace(backend_tokenizer=plain, eos_token="</s>"), ["a b a b", "b"]) == expected
    if hasattr(plain, "compile"):
        assert encode(plain.compile(), ["a b a b", "b"], eos=2) == expected
    assert plain.to_str() == before


def test_the_width_follows_the_highest_id_with_added_tokens(tmp_path, encode):
    assert encode(write_tokenizer(tmp_path / "t", extra_words=65_528), ["w65535"]) == [[65_535, 2]]
    assert pu.open_dataset(tmp_path / "out").dtype == "uint16"
    added = [special("</s>"), special("</s>") | {"id": 65_536, "content": "<new>", "special": False}]
    wide = write_tokenizer(tmp_path / "t", extra_words=65_528, added_tokens=added)
    assert encode(wide, ["a <new>"]) == [[3, 65_536, 2]]
    with raises(ValueError, "uint16", "65536"):
        encode(wide, dtype="uint16")


def test_what_is_no_usable_tokenizer(tmp_path, encode):
    with raises(FileNotFoundError, "none.json"):
        encode(str(tmp_path / "none.json"))
    with raises(TypeError, "int"):
        encode(5)
    with raises(ValueError, "tokenizer_config.json", "cannot load"):
        encode(write_tokenizer(tmp_path / "t") / "tokenizer_config.json")
    random_bpe = {"type": "BPE", "vocab": VOCABULARY, "merges": [], "dropout": 0.1}
    with raises(ValueError, "dropout"):
        encode(write_tokenizer(tmp_path / "t", model=random_bpe))


@pytest.mark.parametrize("name", ["jsonl_zephon_index", "parquet_text_zephon_index"])
def test_gpt2_on_other_tools_files(tmp_path, name):
    from_hub(GPT2)
    dataset = pretokenize(FIXTURES / name / "data", tmp_path, tokenizer=GPT2, workers=1)
    digest = hashlib.sha256(dataset.read(0, dataset.num_tokens).astype("<u4").tobytes()).hexdigest()
    assert digest == json.loads((FIXTURES / name / "expected.json").read_text())["sha256_u32_without_empty"]


@pytest.mark.parametrize(
    ("name", "options", "before", "eos", "digests"),
    [
        (GPT2, {}, [], 50256, "fff5201998b7 179cad62d906"),
        ("google-bert/bert-base-uncased", {"eos": "[SEP]"}, [101], 102, "8cf0d0d69b5b 373b066fa218"),
        ("google-t5/t5-small", {}, [], 1, "01c1ea357cac 3e4dac4c4801"),
    ],
)
def test_real_tokenizers_give_the_librarys_ids_on_both_apis(tmp_path, encode, name, options, before, eos, digests):
    library = tokenizers.Tokenizer.from_str(from_hub(name).decode())
    if hasattr(library, "compile"):
        library, flags = library.compile(), {"encode_special_tokens": True}
    else:
        library.encode_special_tokens, flags = True, {}
    documents = encode(name, HARD_TEXTS, **options)
    assert documents == [[*before, *library.encode(t, add_special_tokens=False, **flags).ids, eos] for t in HARD_TEXTS]
    vocabulary = json.loads((tmp_path / "out/manifest.json").read_text())["tokenizer"]["vocabulary_sha256"]
    assert f"{hashlib.sha256(str(documents).encode()).hexdigest()[:12]} {vocabulary[:12]}" == digests


@pytest.mark.parametrize(
    ("name", "digest"),
    [(GPT2, "edb69ad9c487"), ("google-bert/bert-base-uncased", "4990465681dc"), ("google-t5/t5-small", "b3c4a74b3438")],
)
@pytest.mark.filterwarnings("ignore:the corpus often contains")
def test_both_apis_give_the_same_ids_on_random_hard_text(encode, name, digest):
    from_hub(name)
    rng = random.Random(0)
    parts = [*" \t\n\r\x0b\x85\xa0\u2009\u2028\u3000\u200b\u200d\u202e\ufeff\ufffd\x00\x7f\u0301\u0308\ufe0f"]
    parts += [*"aZ9.'İıßẞΣςǅ①㎡ﬃｱ한\u1112\u1161你กิक्षـ▁Ġ😀🏽\U0001d400\U00020000\U0010ffff", "'s", "'LL", "##", "word"]
    parts += ["<|endoftext|>", "[CLS]", "[UNK]", "[MASK]", "</s>", "<pad>", "<unk>", "<extra_id_0>"]
    texts = [
        "x".join("".join(p * rng.choice([1, 1, 1, 2, 70]) for p in rng.choices(parts, k=8)) for _ in "abc")
        for _ in range(400)
    ]
    texts += [f"a{blank * 100_000}b" for blank in (" ", "\n", " \t")]
    documents = encode(name, texts, bos=None, eos=None)
    assert hashlib.sha256(str(documents).encode()).hexdigest()[:12] == digest


def test_a_large_job_on_the_older_tokenizers_is_told_so_once(tmp_path, monkeypatch):
    monkeypatch.setattr(encoders, "LARGE_JOB_BYTES", 1000)
    slow = not hasattr(tokenizers.Tokenizer, "compile")
    for count in (1, 1000):
        with warnings.catch_warnings(record=True, action="always") as caught:
            path = write_jsonl(tmp_path / "a.jsonl", ["a b"] * count)
            pretokenize(path, tmp_path / str(count), tokenizer=write_tokenizer(tmp_path / "t"), shuffle_documents=0)
        assert ["separate environment" in str(warning.message) for warning in caught] == [True] * (slow and count > 1)
