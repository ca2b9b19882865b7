import gzip
import json
import random
import shutil

import foreign
import numpy as np
import pytest
import xxhash
from helpers import FIXTURES, contents, counting_documents, pretokenize, write_bare, write_documents, write_jsonl
from tools import EXPECTED, error, fixture_arguments, flags, flip, output, result
from variants import VARIANTS
from word_tokenizer import write_tokenizer

from plast_uring.tools import verifying


def problems(capsys, *args):
    report = result(capsys, "verify", *args, status=1)
    assert report["ok"] is False
    return report["problems"]


@pytest.mark.parametrize("name", EXPECTED)
def test_the_real_writers_files_pass(capsys, name):
    expected, report = EXPECTED[name], result(capsys, "verify", *fixture_arguments(name))
    assert report["tokens"] == expected["tokens"] * (expected["kind"] == "tokens")
    assert report["rows"] == (expected["documents"] or 0)
    assert output(capsys, "verify", *fixture_arguments(name)).startswith("OK")


@pytest.mark.parametrize("name", VARIANTS)
def test_every_variant_has_its_range_checked(capsys, tmp_path, name):
    docs, hints = VARIANTS[name].make(tmp_path), flags(VARIANTS[name].hints)
    highest, before = int(foreign.joined(docs).max()), contents(tmp_path)
    report = result(capsys, "verify", tmp_path, *hints, f"--vocab-size={highest + 1}")
    assert (report["tokens"], report["highest_id"]) == (sum(map(len, docs)), highest)
    assert f"the id {highest} at token" in problems(capsys, tmp_path, *hints, f"--vocab-size={highest}")[0]
    assert contents(tmp_path) == before


def test_any_flipped_bit_in_our_shards_is_found(tmp_path):
    write_documents(tmp_path / "a", counting_documents([2, 1, 3, 1]), [1, 3])
    assert verifying.verify(tmp_path / "a").checksums == 6
    for path in (tmp_path / "a/shard_00001.bin", tmp_path / "a/shard_00001.idx"):
        for bit in range(0, 8 * path.stat().st_size, 1 if path.suffix == ".bin" else 7):
            flip(path, bit)
            (problem,) = verifying.verify(tmp_path / "a").problems
            assert str(path) in problem
            flip(path, bit)


def test_each_damaged_file_is_named(capsys, tmp_path):
    tokenizer, out = write_tokenizer(tmp_path / "t"), tmp_path / "out"
    pretokenize(write_jsonl(tmp_path / "a.jsonl", ["a b a b"] * 5), out, tokenizer=tokenizer, shard_size=12)
    assert "21 file(s) match" in output(capsys, "verify", out)
    (out / "shard_00000.bin").unlink()
    (out / "shard_00002.bin").write_bytes(b"ab")
    flip(out / "shard_00003.bin", 0)
    flip(out / "tokenizer.json", 800)
    names = ["shard_00000.bin", "shard_00002.bin", "shard_00003.bin", "tokenizer.json"]
    assert all(name in problem for name, problem in zip(names, problems(capsys, out), strict=True))
    (out / "manifest.json").unlink()
    assert "unfinished" in error(capsys, "verify", out)


@pytest.mark.parametrize("algorithm", ["sha1", "xxh64"])
def test_the_checksums_of_mds(capsys, tmp_path, algorithm):
    foreign.mds(tmp_path, foreign.in_shards(foreign.documents()))
    index, shard = json.loads((tmp_path / "index.json").read_text()), tmp_path / "shard.00001.mds"
    if algorithm == "xxh64":
        index["shards"][1]["raw_data"]["hashes"] = {"xxh64": xxhash.xxh64_hexdigest(shard.read_bytes())}
        (tmp_path / "index.json").write_text(json.dumps(index))
    assert result(capsys, "verify", tmp_path)["checksums"] == 3
    flip(shard, 8 * shard.stat().st_size - 1)  # in a column that holds no tokens
    (problem,) = problems(capsys, tmp_path)
    assert f"{shard} is damaged: its {algorithm}" in problem


def test_the_pages_of_parquet(capsys, tmp_path):
    output(capsys, "convert", FIXTURES / "megatron_uint16/data", tmp_path, "--to=parquet", "--shard-size=8KiB")
    shards = sorted(tmp_path.iterdir())
    assert result(capsys, "verify", tmp_path)["shards"] == len(shards) > 2
    for shard in shards[:2]:
        flip(shard, random.Random(0).randrange(8 * 200, 8 * 1000))
    assert all(str(shard) in problem for shard, problem in zip(shards[:2], problems(capsys, tmp_path), strict=True))


def test_damaged_indexes_and_ids_of_other_formats(capsys, tmp_path, monkeypatch):
    monkeypatch.setattr("plast_uring.formats.raw.CHECKED_AT_OPEN", 0)
    shutil.copytree(FIXTURES / "megatron_int32/data", tmp_path / "m")
    flip(tmp_path / "m/corpus_0_text_document.idx", 8 * 38)
    flip(tmp_path / "m/corpus_1_text_document.bin", 32 * 6 - 1)
    index, tokens = problems(capsys, tmp_path / "m")
    assert "corpus_0_text_document.idx" in index and "corpus_1_text_document.bin" in tokens and "token 5" in tokens
    write_bare(tmp_path / "b", np.array([0, 256, 257], "u2"))
    assert "257 at token 2" in problems(capsys, tmp_path / "b", "--dtype=uint16", "--tokenizer=bytes")[0]
    assert "no checksums" in output(capsys, "verify", tmp_path / "b", "--dtype=uint16")
    assert "--dtype" in error(capsys, "verify", tmp_path / "b")


def test_json_lines(capsys, tmp_path):
    good = b'\xef\xbb\xbf\n{"text": "a"}\r\n\n{"text": "b"}\n'
    (tmp_path / "0.jsonl").write_bytes(good)
    assert result(capsys, "verify", tmp_path)["rows"] == 2
    (tmp_path / "1.jsonl").write_bytes(good + b'{"text": "c')
    (tmp_path / "2.jsonl").write_bytes(good + b'{"text": "\xff"}')
    (tmp_path / "3.jsonl.gz").write_bytes(gzip.compress(good)[:-9])
    cut, not_utf8, packed = problems(capsys, tmp_path)
    assert f"row 2 (from 0) of {tmp_path}/1.jsonl" in cut and "2.jsonl" in not_utf8 and "3.jsonl.gz" in packed
    (tmp_path / "tokens.bin").write_bytes(b"ab")  # beside it, they are not what is to be verified
    assert "--dtype" in error(capsys, "verify", tmp_path)
