"""A `datasets.Dataset` is recognised again by its rows, as files are, and is not mistaken for token files."""

import numpy as np
import pytest
from chatting import chat, write_chat_tokenizer
from helpers import contents, needs, pretokenize, raises, texts_of
from inline import inline_jobs  # noqa: F401

import plast_uring as pu

TEXTS = [f"text {number}" for number in range(600)]


@pytest.fixture
def datasets():
    return needs("datasets")


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in (folder, *folder.iterdir())}


@pytest.mark.parametrize("kind", ["rows", "column", "ids", "chat"])
def test_the_same_rows_again_do_nothing_however_they_are_stored(datasets, tmp_path, capsys, kind):
    columns = {"text": TEXTS, "input_ids": [[n, n + 1] for n in range(600)], "messages": [chat("Q", "A")] * 600}
    options = {"ids": {"tokenizer": None, "eos": 0}}.get(kind, {})
    if kind == "chat":
        options = {"tokenizer": write_chat_tokenizer(tmp_path / "tokenizer"), "chat": True}
        columns = {"messages": [row["messages"] for row in columns["messages"]]}

    def run(rows, **more):
        return pretokenize(rows["text"] if kind == "column" else rows, tmp_path / "out", **options, **more)

    first = datasets.Dataset.from_dict(columns)
    assert run(first).num_documents == 600
    before = stamps(tmp_path / "out")
    first.save_to_disk(tmp_path / "saved", num_shards=7)
    backwards = range(599, -1, -1)
    for same in (first, datasets.load_from_disk(tmp_path / "saved"), first.select(backwards).select(backwards)):
        assert run(same).num_documents == run(same, append=True).num_documents == 600
    run(first, progress=True)
    assert stamps(tmp_path / "out") == before and "Already done" in capsys.readouterr().err


def test_other_rows_are_refused_though_the_fingerprint_is_the_same(datasets, tmp_path):
    def rows(texts):
        return datasets.Dataset.from_dict({"text": texts, "title": texts[::-1]}).map(dict, new_fingerprint="same")

    pretokenize(rows(TEXTS), tmp_path)
    before, changed = contents(tmp_path), rows([*TEXTS[:300], "text 30O", *TEXTS[301:]])
    for other, options, words in [
        (changed, {}, "the datasets.Dataset has changed"),
        (rows(TEXTS).shuffle(seed=0), {}, "has changed"),
        (rows(TEXTS)["title"], {}, "the datasets.Dataset has"),
        (rows(TEXTS), {"text_column": "title"}, "another text_column"),
        (rows(TEXTS), {"eos": None}, "another eos"),
        (rows(TEXTS).with_transform(dict), {}, "iterable"),
        (rows(TEXTS).to_iterable_dataset(), {}, "iterable"),
    ]:
        with raises(FileExistsError, words, "overwrite"):
            pretokenize(other, tmp_path, **options)
    pretokenize(rows(TEXTS), tmp_path, text_column="text", append=True)
    assert contents(tmp_path) == before
    with pytest.warns(RuntimeWarning, match="same row.*only the new rows"):
        pretokenize(changed, tmp_path, append=True)
    for _ in range(2):
        added = texts_of(pretokenize(changed.select(range(598, 600)), tmp_path, append=True))
        assert added == TEXTS + list(changed["text"]) + TEXTS[598:]
    assert texts_of(pretokenize(changed, tmp_path, overwrite=True)) == list(changed["text"])


def test_ids_in_memory_are_refused_by_the_loader_with_advice_that_works(datasets, tmp_path):
    ids = [[1, 2, 3], [4, 5, 6]]
    rows = datasets.Dataset.from_dict({"input_ids": ids})
    for data in (rows, rows["input_ids"], rows.to_iterable_dataset(), ids, rows.to_list(), np.array(ids)):
        with raises(TypeError, type(data).__name__, "pretokenize(rows, 'tokens/', tokenizer=None, eos=EOS_ID)"):
            pu.Loader(data, seq_len=4, batch_size=2)
        for eos, stream in ((0, [1, 2, 3, 0, 4, 5, 6, 0]), (None, [1, 2, 3, 4, 5, 6])):
            pretokenize(data, tmp_path, tokenizer=None, eos=eos, overwrite=True)
            with pu.Loader(tmp_path, seq_len=len(stream), batch_size=1, output="tokens", backend="mmap") as loader:
                assert [batch.tolist() for batch in loader] == [[stream]]
