"""Block checksums: how they are stored, what a mismatch does, and adding them. test_damage.py damages at random."""

import dataclasses
import itertools
import json
import os
import pickle
import shutil

import masked
import numpy as np
import pytest
from helpers import contents, pretokenize, raises, take, write_bare, write_jsonl
from record_release import RELEASES
from servers import on

import plast_uring as pu
from plast_uring import _checksum
from plast_uring.cli import main
from plast_uring.files import File

DOCUMENTS, MASKS = masked.conversations(0, 300, 200)
TOKENS = np.concatenate(DOCUMENTS)


def crc32c(content):
    crc = 2**32 - 1
    for byte in content:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc ^ (2**32 - 1)


@pytest.fixture
def folder(tmp_path):
    return masked.write_native(tmp_path / "data", DOCUMENTS, None, shard_size=30_000)


def flip(path, at):
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, at)[0] ^ 1]), at)


def in_order(data, config=None, **options):
    options = {"seq_len": 100, "batch_size": 2, "shuffle": False, "output": "tokens"} | options
    return pu.Loader(data, config=dataclasses.replace(config or pu.Config(backend="mmap"), ring_size=4096), **options)


def is_right(batches):
    tokens = np.ravel(list(batches))
    return len(tokens) > len(TOKENS) - 200 and np.array_equal(tokens, TOKENS[: len(tokens)])


@pytest.mark.parametrize("in_hardware", [True, False])
def test_the_crc_is_castagnoli_s_on_any_cpu(in_hardware):
    assert crc32c(b"123456789") == 0xE3069283
    content, before = np.random.default_rng(0).bytes(5000), _checksum.use_hardware(False)
    _checksum.use_hardware(before and in_hardware)
    try:
        for start, stop in [(0, 0), (0, 1), (1, 520), (0, 2048), (3, 5000)]:
            expected = [crc32c(content[at : min(stop, at + 512)]) for at in range(start, stop, 512)]
            assert _checksum.crcs(content[start:stop]).tolist() == expected
    finally:
        _checksum.use_hardware(before)


def test_a_sidecar_is_what_the_docs_say(tmp_path):
    folder = masked.write_native(tmp_path / "data", DOCUMENTS, MASKS, shard_size=30_000)
    shard, expected = json.loads((folder / "manifest.json").read_text())["shards"][1], []
    for suffix, key in ((".bin", "xxh3"), (".idx", "index_xxh3"), (".mask", "mask_xxh3")):
        content = (folder / f"shard_00001{suffix}").read_bytes()
        for block, at in enumerate(range(0, len(content), 512)):
            mask = (int(shard[key], 16) + block) * 0x9E3779B97F4A7C15 % 2**64 >> 32
            expected.append(crc32c(content[at : at + 512]) ^ mask)
    assert np.fromfile(folder / "shard_00001.crc", "<u4").tolist() == expected
    assert 4 * len(expected) < (folder / "shard_00001.bin").stat().st_size / 100


@pytest.mark.parametrize("options", [{}, {"copy": False, "dtype": "stored"}])
def test_a_mismatch_names_the_bytes_and_the_run_goes_on_once_they_are_restored(folder, config, options):
    flip(folder / "shard_00001.bin", 9000)
    seen = []
    with in_order(folder, config, **options) as loader:
        with raises(ValueError, "shard_00001.bin", "bytes 8704 to 9216", "shard_00001.crc"):
            seen.extend(loop := iter(loader))
        assert main(["verify", str(folder)]) == 1
        flip(folder / "shard_00001.bin", 9000)
        assert is_right(itertools.chain(seen, loop)) and loader.stats()["checked"]


@pytest.mark.parametrize("options", [{}, {"copy": False, "dtype": "stored"}])
def test_a_mismatch_that_a_second_reading_does_not_have_is_no_error(folder, config, options, monkeypatch):
    data, read_into, mended = pu.open_dataset(folder), File.read_into, []
    flip(folder / "shard_00001.bin", 9000)

    def mending(file, offset, out):
        read_into(file, offset, out)
        if file.path.endswith("1.bin") and not mended:
            mended.append(flip(folder / "shard_00001.bin", 9000))

    monkeypatch.setattr(File, "read_into", mending)
    assert is_right(in_order(data, config, **options)) and mended


def test_a_boundary_that_was_moved_to_a_plausible_place_is_an_error(folder):
    content = np.fromfile(path := folder / "shard_00000.idx", np.uint8)
    count = (len(content) - 42) // 20
    content[34:][: 4 * count].view("<i4")[70:72] += [1, -1]
    content[34 + 4 * count :][: 8 * count].view("<i8")[71] += 2
    content.tofile(path)
    uses = [
        lambda data: data.document(70),
        lambda data: list(in_order(data, output=["position_ids"])),
        lambda data: in_order(data, output=["position_ids"], packing="pad"),
    ]
    for use in uses:
        with raises(ValueError, "shard_00000.idx", "do not match their checksums"):
            use(pu.open_dataset(folder))
    assert len(pu.open_dataset(folder, config=pu.Config(verify=False)).document(70)) == len(DOCUMENTS[70]) + 1


@on("http")
@pytest.mark.parametrize("name", ["shard_00001.bin", "shard_00001.crc", "shard_00001.idx"])
def test_what_a_server_once_sent_wrong_does_not_stay_in_the_cache(site, folder, name):
    site.server.etags = False  # or the client would see that the file has changed
    url, at = site.put(folder), 100 if name.endswith(".crc") else 1000
    before = (served := site.folder / "data" / name).stat()
    data = pu.open_dataset(url)
    for is_damaged in (True, False):
        flip(served, at)
        os.utime(served, ns=(before.st_atime_ns, before.st_mtime_ns))
        with in_order(data, output=["input_ids", "position_ids"]) as loader:
            if is_damaged:
                with raises(ValueError, f"{url}/{name}", "read twice"):
                    list(loader)
            else:
                assert is_right(batch["input_ids"] for batch in loader)


def test_checked_shards_may_be_touched_or_replaced_by_copies(folder, config):
    with in_order(pu.open_dataset(folder), config, output=["input_ids", "position_ids"]) as loader:
        seen = take(loader, 3)
        for path in list(folder.glob("shard_*")):
            os.utime(path, (1, 1))
            os.replace(shutil.copy(path, folder / "copy"), path)
        assert is_right(
            batch["input_ids"] for batch in [*seen, *pickle.loads(pickle.dumps(loader)), *loader][: len(loader)]
        )


@pytest.mark.parametrize("options", [{}, {"copy": False, "dtype": "stored"}])
@pytest.mark.parametrize("keeps_time", [False, True])
def test_an_open_file_without_checksums_that_is_rewritten_in_place_is_noticed(tmp_path, config, keeps_time, options):
    data, path = write_bare(tmp_path, np.ones(400_000, "u2")), tmp_path / "part_0.bin"
    with in_order(data, config, **options) as loader:
        next(loop := iter(loader))
        before = path.stat()
        while path.stat().st_ctime_ns == before.st_ctime_ns:  # the kernel's clock for files may tick slowly
            flip(path, 799_000)
        if keeps_time:
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        with raises(OSError, "part_0.bin", "written to"):
            for batch in loop:
                assert batch.all()
    with raises(ValueError, "part_0.bin", "written to"):
        data.read(0, 1)


def test_verify_true_refuses_data_without_checksums(folder, counting):
    assert in_order(folder, pu.Config(verify=True, backend="mmap")).stats()["checked"]
    assert not in_order(pu.open_dataset(folder), pu.Config(verify=False, backend="mmap")).stats()["checked"]
    assert not in_order(counting).stats()["checked"]
    with raises(ValueError, "part_0.bin", "plast-uring convert"):
        in_order(counting, pu.Config(verify=True))
    with raises(ValueError, "shard_00000.bin", "plast-uring index"):
        pu.open_dataset(RELEASES / "0.1.0/tokens", config=pu.Config(verify=True))


def test_index_gives_an_older_dataset_checksums_and_its_states_still_load(tmp_path, capsys):
    folder = shutil.copytree(RELEASES / "0.1.0/tokens", tmp_path / "tokens")
    with in_order(folder, seq_len=8, shuffle=True) as loader:
        take(loader, 2)
        state, following = loader.state_dict(), take(loader, 2)
    assert not pu.Inspector(folder).summary()["checked"]
    flip(folder / "shard_00001.bin", 0)
    before = contents(folder)
    assert main(["index", str(folder)]) == 1 and "shard_00001.bin is damaged" in capsys.readouterr().err
    assert contents(folder) == before
    flip(folder / "shard_00001.bin", 0)
    assert main(["index", str(folder)]) == main(["verify", str(folder)]) == main(["inspect", str(folder)]) == 0
    assert "checked against checksums" in capsys.readouterr().out
    with in_order(folder, pu.Config(verify=True, backend="mmap"), seq_len=8, shuffle=True) as loader:
        loader.load_state_dict(state)
        assert np.array_equal(take(loader, 2), following)


def test_index_makes_lost_and_damaged_sidecars_anew(folder):
    before = contents(folder)
    (folder / "shard_00000.crc").unlink()
    flip(folder / "shard_00001.crc", 5)
    with raises(FileNotFoundError, "shard_00000.crc", "plast-uring index"):
        pu.open_dataset(folder)
    assert is_right(in_order(folder, pu.Config(verify=False, backend="mmap")))
    assert main(["index", str(folder)]) == 0 and contents(folder) == before


def test_shards_appended_to_an_older_dataset_are_checked(tmp_path, config):
    first, second = (write_jsonl(tmp_path / f"{name}.jsonl", [name * 999]) for name in "ab")
    pretokenize(first, out := tmp_path / "out")
    content = json.loads((out / "manifest.json").read_text())
    del content["manifest_xxh3"], content["shards"][0]["crc_xxh3"]
    (out / "manifest.json").write_text(json.dumps(content))
    (out / "shard_00000.crc").unlink()
    with in_order(pretokenize([first, second], out, append=True), config) as loader:
        assert len(list(loader)) == 10 and not loader.stats()["checked"]
    flip(out / "shard_00001.bin", 0)
    with raises(ValueError, "shard_00001.bin", "checksums"):
        list(in_order(out, config))
