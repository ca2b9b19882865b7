"""Text columns of MDS, litData and Vortex as input for pretokenize."""

import hashlib
import json

import foreign
import pyarrow as pa
import pytest
from helpers import FIXTURES, contents, pretokenize, raises, texts_of
from inline import inline_jobs  # noqa: F401

from plast_uring.text import corpus, finding

TEXTS = [f"{i} é€" * (i % 7 + 1) for i in range(30)]


def rows(texts):
    return foreign.in_shards([{"id": b"x", "text": t if isinstance(t, bytes) else t.encode()} for t in texts])


def mds(folder, texts, encoding="str", **options):
    foreign.mds_rows(folder, rows(texts), {"id": "str", "text": encoding}, **options)


def litdata(folder, texts, layout):
    shards = foreign.in_shards([{"id": "x", "text": t} for t in texts]) if "arrow" in layout else rows(texts)
    foreign.litdata_rows(folder, shards, {"id": "str", "text": "str"}, layout)


def vortex(folder, texts):
    import vortex

    vortex.io.write(pa.table({"id": ["x"] * len(texts), "text": texts}), str(folder / "a.vortex"))


WRITERS = {
    "mds": (mds, {}),
    "mds bytes": (mds, {"encoding": "bytes"}),
    "mds merged gz": (mds, {"nested": True, "compression": "gz"}),
    **{
        f"litdata {n}": (litdata, {"layout": n}) for n in ("classic", "whole", "framed", "items", "arrow", "arrow zstd")
    },
    "vortex": (vortex, {}),
}


def read(source, piece_bytes=2**30, **options):
    files = [corpus.examine(path, corpus.Reading(**options)) for path in finding.find(source, "/none")[0]]
    pieces, cursor = [piece for file in files for piece in corpus.pieces(file, piece_bytes)], corpus.PieceReader()
    return [text for piece in pieces for batch in cursor.read(piece) for text in batch.texts]


@pytest.mark.parametrize("name", ["mds_text", "litdata_text_arrow", "vortex_text"])
def test_what_the_real_writers_wrote(tmp_path, name):
    folder, before = FIXTURES / name / "data", contents(FIXTURES / name)
    texts = read(folder)
    assert hashlib.sha256("\0".join(texts).encode()).hexdigest() == json.loads(before["expected.json"])["texts_sha256"]
    assert texts_of(pretokenize(folder, tmp_path)) == [text for text in texts if text]
    assert contents(FIXTURES / name) == before


@pytest.mark.parametrize("name", WRITERS)
def test_each_variant_gives_its_texts_however_it_is_cut(tmp_path, name):
    write, options = WRITERS[name]
    write(tmp_path, TEXTS, **options)
    for piece_bytes in (1, 170, 2**30):
        assert read(tmp_path, piece_bytes) == TEXTS
    assert read(tmp_path, text_column="id") == ["x"] * 30
    with raises(ValueError, "text_column", "'id', 'text'"):
        read(tmp_path, text_column="other")


def test_a_shard_that_lies_there_packed_and_unpacked_is_read_once(tmp_path):
    mds(tmp_path, TEXTS)
    mds(tmp_path, TEXTS, compression="zstd")
    assert read(tmp_path) == read(tmp_path / "*") == TEXTS


def test_a_lost_shard_and_a_pickle_are_errors(tmp_path):
    mds(tmp_path, TEXTS, "pkl")
    with raises(ValueError, "holds pkl, not text"):
        read(tmp_path)
    (tmp_path / "shard.00001.mds").unlink()
    with raises(FileNotFoundError, "shard.00001.mds"):
        read(tmp_path)


@pytest.mark.parametrize(("write", "bad", "words"), [(mds, b"\xff", "not UTF-8"), (vortex, None, "null")])
def test_a_bad_row_is_named_or_skipped(tmp_path, write, bad, words):
    (folder := tmp_path / "in").mkdir()
    write(folder, [*TEXTS[:3], bad, *TEXTS[3:]])
    with raises(ValueError, folder, "row 4", words):
        pretokenize(folder, tmp_path / "a")
    assert texts_of(pretokenize(folder, tmp_path / "b", workers=1, on_error="skip")) == TEXTS
