"""Ids and markers that depend on more than a `tokenizer.json`, and other sources of ids."""

import json
import warnings

import families
import numpy as np
import pytest
import tiktoken
from effort import EFFORT
from helpers import pretokenize, raises, write_jsonl
from inline import inline_jobs  # noqa: F401
from word_tokenizer import special, write_tokenizer

import plast_uring as pu
from plast_uring.tokenizer import byte_level, comparison, declarations, encoders, from_tiktoken, loading
from plast_uring.tools.bench.data import sample_texts
from plast_uring.tools.inspection import wording

THINK = byte_level.added_token("<think>", 8, special=False)
CONFIG = {"eos_token": "</s>", "bos_token": {"content": "<s>"}, "add_bos_token": True}
DECLARING = CONFIG | {"added_tokens_decoder": {"2": special("</s>"), "8": {"content": "<new>"}}}


def documents(data):
    return [data.document(i).tolist() for i in range(data.num_documents)]


def with_config(tmp_path, config, **changes):
    return write_tokenizer(tmp_path / "t", {"tokenizer_config.json": config}, **changes)


def test_a_token_in_both_spellings_always_gets_the_byte_level_id():
    definition = families.small("GPT-2")
    vocabulary = definition["model"]["vocab"]
    vocabulary["\n"], vocabulary["\t"] = raw, _ = len(vocabulary), len(vocabulary) + 1
    definition["added_tokens"] += [byte_level.added_token("\n", raw), byte_level.added_token("<late>", raw + 2)]
    for _ in range(8):
        encoder = encoders.make_encoder(json.dumps(definition).encode())
        assert encoder.encode(["x\n", "\t"], encoders.Form())[0].tolist() == [*b"x\n\t"]
        assert encoder.encode(["x\n<late>"], encoders.Form(parse=True))[0].tolist() == [120, raw, raw + 2]
    assert encoder.vocabulary() == vocabulary | {"<late>": raw + 2} and encoder.decode([raw]) == "\n"


def test_a_bos_and_added_tokens_come_from_the_config(tmp_path):
    tokenizer = with_config(tmp_path, DECLARING)
    assert documents(pretokenize(iter(["a <new>"]), tmp_path / "out", tokenizer=tokenizer)) == [[1, 3, 8, 2]]
    assert pu.Inspector(tmp_path / "out").document(0)["text"] == "<s> a <new> </s>"
    with raises(ValueError, "'<new>' the id 20", "object"):
        loading.find(with_config(tmp_path, CONFIG | {"added_tokens_decoder": {"20": {"content": "<new>"}}}))
    with raises(ValueError, "damaged added_tokens_decoder"):
        loading.find(with_config(tmp_path, CONFIG | {"added_tokens_decoder": {"x": 1}}))


def test_the_folder_gives_the_ids_of_the_object_from_transformers(tmp_path):
    transformers = pytest.importorskip("transformers")
    folder = with_config(tmp_path, DECLARING | {"bos_token": "<s>", "tokenizer_class": "PreTrainedTokenizerFast"})
    both = (folder, transformers.AutoTokenizer.from_pretrained(folder))
    made = [pretokenize(iter(["a <new>"]), tmp_path / str(i), tokenizer=each, bos=1) for i, each in enumerate(both)]
    assert documents(made[0]) == documents(made[1]) == [[1, 3, 8, 2]]


@pytest.mark.parametrize(
    ("template", "options", "ids"),
    [("{{ '<think>' }}", {}, [0, 0, 7]), ("{{ '<think>' }}", {"special_tokens": "parse"}, [8]), ("{{ x }}", {}, [8])],
)
def test_text_that_spells_a_marker_of_the_chat_template_stays_text(tmp_path, template, options, ids):
    tokenizer = with_config(tmp_path, {"chat_template": template}, added_tokens=[THINK])
    assert documents(pretokenize(iter(["<think>"]), tmp_path / "out", tokenizer=tokenizer, eos=None, **options)) == [
        ids
    ]


@pytest.mark.parametrize("config", [CONFIG, DECLARING])
def test_what_was_begun_without_the_declarations_goes_on_without_them(tmp_path, monkeypatch, config):
    tokenizer, ids = with_config(tmp_path, config), [3, 0, 0, 7, 2]
    one, two = (write_jsonl(tmp_path / f"{count}.jsonl", ["a <new>"] * count) for count in (1, 2))

    def stream():
        return pu.Loader(pu.TextStream(one, tokenizer=tokenizer), seq_len=5, batch_size=1, output="tokens")

    with monkeypatch.context() as patch:  # as release 0.1.0 did
        patch.setattr(declarations, "completed", lambda files, with_markers: files)
        patch.setattr(declarations, "bos", lambda files: None)
        pretokenize(one, tmp_path / "whole", tokenizer=tokenizer)
        assert pretokenize(one, tmp_path / "begun", tokenizer=tokenizer, task="1/2") is None
        with stream() as loader:
            next(iter(loader))
            state = {k: v for k, v in loader.state_dict().items() if k not in ("declarations", "awkward_xxh3")}
    with pytest.warns(RuntimeWarning, match="continues without them"):
        assert documents(pretokenize(two, tmp_path / "whole", tokenizer=tokenizer, append=True)) == [ids] * 3
    with pytest.warns(RuntimeWarning, match="continues without them"):
        assert documents(pretokenize(one, tmp_path / "begun", tokenizer=tokenizer)) == [ids]
    for _ in range(2):
        with stream() as loader:
            with pytest.warns(RuntimeWarning, match="continues without them"):
                loader.load_state_dict(state)
            assert next(iter(loader)).tolist() == [ids]
            state = loader.state_dict()
    assert pu.Inspector(tmp_path / "whole", tokenizer=tokenizer).summary()["bos"] is None
    assert documents(pretokenize(one, tmp_path / "whole", tokenizer=tokenizer, overwrite=True))[0][0] == 1


def test_an_end_of_turn_gives_a_warning_unless_it_was_asked_for(tmp_path):
    added = [byte_level.added_token("<|im_end|>", 8), byte_level.added_token("<|endoftext|>", 9)]
    tokenizer = with_config(tmp_path, {"eos_token": "<|im_end|>"}, added_tokens=added)
    corpus = write_jsonl(tmp_path / "a.jsonl", ["a"])
    with pytest.warns(RuntimeWarning, match="end a chat turn.*endoftext"):
        pretokenize(corpus, tmp_path / "1", tokenizer=tokenizer)
    with pytest.warns(RuntimeWarning, match="end a chat turn"):
        pu.TextStream(corpus, tokenizer=tokenizer)
    assert documents(pretokenize(corpus, tmp_path / "2", tokenizer=tokenizer, eos="<|im_end|>")) == [[3, 8]]


def test_the_summary_and_inspect_name_the_tokenizer_and_its_markers(tmp_path, capsys):
    pretokenize(iter(["a"]), tmp_path / "out", tokenizer=with_config(tmp_path, CONFIG), progress=True)
    summary = capsys.readouterr().err
    assert "tokenizer t (tokenizers " in summary and "BOS '<s>' (1), EOS '</s>' (2)" in summary
    cells = dict(wording.summary(pu.Inspector(tmp_path / "out").summary()))
    assert cells["tokenizer"].startswith("t (tokenizers ") and (cells["bos"], cells["eos"]) == (
        "'<s>' (1)",
        "'</s>' (2)",
    )


@pytest.mark.parametrize(
    ("changes", "options", "words"),
    [
        ({"padding": None}, {}, None),
        ({"pre_tokenizer": {"type": "WhitespaceSplit"}}, {}, "encode differently"),
        ({}, {"eos": 1}, "EOS 2 and 1"),
        ({}, {"bos": 1}, "BOS None and 1"),
    ],
)
def test_a_mixture_warns_of_sources_that_differ(tmp_path, changes, options, words):
    one = pretokenize(iter(["a"]), tmp_path / "1", tokenizer=write_tokenizer(tmp_path / "t"))
    other = pretokenize(iter(["a"]), tmp_path / "2", tokenizer=write_tokenizer(tmp_path / "u", **changes), **options)
    with warnings.catch_warnings(record=True, action="always") as caught:
        pu.Mixture({"one": one, "other": other}, {"one": 1, "other": 1})
    assert [words in str(warning.message) for warning in caught] == [True] * bool(words)


@pytest.mark.parametrize("pattern", [from_tiktoken._R50K, from_tiktoken._CL100K, families.O200K, r"[a-z]+|[^a-z]"])
def test_a_tiktoken_encoding_gives_its_own_ids(tmp_path, pattern):
    if EFFORT > 1:
        ranks = families.ranks("llama-models==0.3.0", "llama_models/llama3/tokenizer.model")
    else:
        words = [b"  ", b"    ", b"in", b"th", b"the", b" the", b"he", b"12", b"123", b"34", b"\n\n", b" \n", b"ing"]
        ranks = {token: rank for rank, token in enumerate([*(bytes([byte]) for byte in range(256)), *words])}
    eos = len(ranks) + 1
    encoding = tiktoken.Encoding("mine", pat_str=pattern, mergeable_ranks=ranks, special_tokens={"<|endoftext|>": eos})
    texts = [*comparison.AWKWARD, *sample_texts(None, 20_000 * EFFORT), "the end \n  "]
    data = pretokenize(iter(texts), tmp_path, tokenizer=encoding)
    assert documents(data) == [[*encoding.encode_ordinary(text), eos] for text in texts]
    summary = pu.Inspector(tmp_path).summary()
    assert (summary["tokenizer"], summary["eos_token"]) == ("mine", "<|endoftext|>")
    assert len(summary["libraries"]) == 1 + (pattern != r"[a-z]+|[^a-z]")


@pytest.mark.parametrize(
    ("pattern", "special"),
    [
        ("[a-z]+", {}),
        (r"\S+|\s+", {"<|bos|>": 256}),  # text that spells it would get its id
        (from_tiktoken._R50K, {"BEGIN": 256}),
        (r"\S+|\s+", {"two words": 257}),  # and here, text that spells our name for the unused id 256
    ],
)
def test_a_tiktoken_encoding_that_would_get_other_ids_is_refused(pattern, special):
    ranks = {bytes([byte]): byte for byte in range(256)}
    encoding = tiktoken.Encoding("odd", pat_str=pattern, mergeable_ranks=ranks, special_tokens=special)
    with raises(ValueError, "'odd'", "tokenizer=None"):
        loading.find(encoding)


def test_rows_of_ids(tmp_path):
    rows = [[1, 2], np.array([70_000], np.uint32), (), {"input_ids": [255, 0]}, "text", [-1], [[1]], [1.5]]
    with raises(ValueError, "row 5", "integers"):
        pretokenize(rows, tmp_path, tokenizer=None, eos=9)
    data = pretokenize(rows, tmp_path, tokenizer=None, bos=8, eos=9, on_error="skip", workers=1)
    assert documents(data) == [[8, 1, 2, 9], [8, 70_000, 9], [8, 255, 0, 9]] and data.dtype == "uint32"
    assert documents(pretokenize([[5]], tmp_path, tokenizer=None, bos=8, eos=9, append=True))[3:] == [[8, 5, 9]]
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert (manifest["highest_id"], manifest["bad_rows"], manifest["empty_documents"]) == (70_000, 4, 1)
    with raises(ValueError, "row 2", "70000", "65535"):
        pretokenize(rows, tmp_path / "narrow", tokenizer=None, eos=None, dtype="uint16")
    with raises(ValueError, "eos"):
        pretokenize(rows, tmp_path / "x", tokenizer=None)
    with raises(TypeError, "pass a tokenizer"):
        pretokenize("corpus/", tmp_path / "x", tokenizer=None, eos=0)
