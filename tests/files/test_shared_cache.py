"""A cache that several nodes share, that is deleted, or whose disk fills."""

import contextlib
import errno
import json
import os
import pickle
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import foreign
import numpy as np
import pytest
from effort import EFFORT
from helpers import SUPPORT, counting_documents, python_command, raises, write_documents

import plast_uring as pu
from plast_uring.files import lock
from plast_uring.files.cache import Cache, key
from plast_uring.files.remote import objects

RANK = """
    import os, sys, numpy as np, plast_uring as pu
    from plast_uring.files import lock
    url, rounds = sys.argv[1], int(sys.argv[2])
    print(lock.take(os.open(sys.argv[3], os.O_RDWR), wait=False), flush=True), input()
    data, config = pu.open_dataset(url), pu.Config(cache_size=50_000, fetch_size=4096, backend="mmap")
    for seq_len in range(60, 60 + rounds):
        options = dict(seq_len=seq_len, batch_size=4, config=config, block_samples=32)
        with pu.Loader(data, output=["input_ids", "sample_ids"], **options) as loader:
            for batch in loader:
                assert (batch["input_ids"] == 1 + batch["sample_ids"][:, None] * seq_len + np.arange(seq_len)).all()
        options |= dict(packing="best_fit", drop_last=False)
        with pu.Loader(data, output=["input_ids", "segment_ids"], **options) as loader:
            tokens = np.concatenate([batch["input_ids"][batch["segment_ids"] > 0] for batch in loader])
        assert np.array_equal(np.sort(tokens), np.arange(1, 30_001))
"""


@pytest.fixture
def url(site, tmp_path):
    write_documents(tmp_path / "local", counting_documents([10, 40] * 600), [400, 800])
    return site.put(tmp_path / "local")


@pytest.fixture(scope="module")
def node_locks(tmp_path_factory):
    library = tmp_path_factory.mktemp("locks") / "node_locks.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, SUPPORT / "node_locks.c"], check=True)
    return str(library)


def assert_right_epoch(url, **settings):
    config = pu.Config(**{"backend": "mmap", "fetch_size": 4096} | settings)
    options = {"seq_len": 50, "batch_size": 2, "block_samples": 40, "output": ["input_ids", "sample_ids"]}
    with pu.Loader(url, config=config, **options) as loader:
        rows = [(batch["input_ids"] - batch["sample_ids"][:, None] * 50) for batch in loader]
    assert len(rows) == 300 and (np.array(rows) == np.arange(1, 51)).all()


@pytest.mark.parametrize("has_locks", [True, False], ids=["locks within a node", "no locks"])
def test_two_nodes_share_blocks_and_plans(url, tmp_path, node_locks, has_locks):
    with contextlib.ExitStack() as stack:
        stack.enter_context(lock.held(tmp_path / "held"))
        ranks = []
        for node in range(2):
            (folder := tmp_path / f"node-{node}").mkdir()
            environment = os.environ | {"LD_PRELOAD": node_locks} | ({"NODE_LOCKS": str(folder)} if has_locks else {})
            command = python_command(RANK, url, 2 * EFFORT, tmp_path / "held")
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            ranks.append(stack.enter_context(subprocess.Popen(command, env=environment, **pipes)))
        assert [rank.stdout.readline() for rank in ranks] == ["True\n"] * 2  # our lock does not show there
        for rank in ranks:
            print(file=rank.stdin, flush=True)
        assert [rank.wait() for rank in ranks] == [0, 0]


@pytest.mark.parametrize("step", ["_store", "_reserve", "_evict", "_install"])
def test_the_folder_may_be_deleted_at_any_step_of_a_write(tmp_path, monkeypatch, step):
    cache, original, folders = Cache(str(tmp_path / "cache"), 1000), getattr(Cache, step), [tmp_path / "cache"]
    monkeypatch.setattr(Cache, step, lambda *all: (folders and shutil.rmtree(folders.pop())) or original(*all))
    assert cache.fetch(f"{key()}.page", lambda: (3, [b"abc"])).tobytes() == b"abc" and not folders


@pytest.fixture
def disk(monkeypatch):
    """The cache's disk holds `size` bytes, and then fails with `code`."""
    state, reserve, folder = SimpleNamespace(failures=0), Cache._reserve, Path(Cache(pu.Config().cache_dir, 1).folder)

    def free():
        return state.size - sum(status.st_size for _, status in Cache(str(folder.parent), 1)._listing())

    def reserve_or_fail(self, fd, size):
        reserve(self, fd, size)
        if free() < 0:
            state.failures += 1
            raise OSError(state.code, os.strerror(state.code))

    monkeypatch.setattr(Cache, "_reserve", reserve_or_fail)
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: SimpleNamespace(free=free() if state.code == errno.ENOSPC else 2**40)
    )
    return state


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT])
def test_a_disk_or_quota_that_is_smaller_than_the_limit(url, disk, code):
    disk.size, disk.code = 30_000, code
    assert_right_epoch(url)
    assert disk.failures


def test_a_disk_that_holds_no_block_is_an_error(url, disk):
    disk.size, disk.code = 3000, errno.ENOSPC
    with raises(OSError, "No space", "cache_dir"):
        assert_right_epoch(url)


def test_an_evicted_index_frees_its_disk(site, tmp_path):
    write_documents(tmp_path / "local", counting_documents([2] * 6000), range(100, 6000, 100))
    config = pu.Config(cache_size=24_000, backend="mmap")
    options = {"seq_len": 50, "batch_size": 2, "shuffle": False, "output": ["position_ids"], "config": config}
    with pu.Loader(pu.open_dataset(site.put(tmp_path / "local"), config=config), **options) as loader:
        for batch in loader:
            assert (batch["position_ids"] == np.arange(50) % 2).all()
            mapped = [line for line in Path("/proc/self/maps").read_text().splitlines() if config.cache_dir in line]
            assert sum(".whole" in line for line in mapped) <= 4  # of 60, which have 2 kB each


def zero_a_page(pattern):
    """In place, so that mappings see it."""
    paths = list(Path(pu.Config().cache_dir).rglob(pattern))
    for path in paths:
        with open(path, "r+b") as file:
            file.seek(path.stat().st_size // 4)
            file.write(bytes(min(4096, path.stat().st_size // 2)))
    assert paths


@pytest.mark.parametrize("pattern", ["*.whole", "*.checksum", "*.scan"])
@pytest.mark.parametrize("write", [foreign.arrow, foreign.mds, foreign.vortex])
def test_damage_in_mid_run_to_what_another_tools_files_left_in_the_cache(site, tmp_path, monkeypatch, write, pattern):
    monkeypatch.setattr(objects, "_TRUST_S_PER_BYTE", 1)  # as for a large file
    (tmp_path / "local").mkdir()
    write(tmp_path / "local", [documents := foreign.documents(300)])
    data = pu.open_dataset(site.put(tmp_path / "local"))
    loader = pu.Loader(data, seq_len=20, batch_size=4, shuffle=False, output=["input_ids", "position_ids"])
    loader.batch_at(0)
    zero_a_page(pattern)
    for block in Path(pu.Config().cache_dir).rglob("*.block*"):
        block.unlink()
    with loader:
        tokens, positions = (np.concatenate(part, None) for part in zip(*map(dict.values, loader), strict=True))
    assert np.array_equal(tokens, foreign.joined(documents)[: len(tokens)])
    within = np.concatenate([np.arange(len(document)) for document in documents])[: len(tokens)]
    assert np.array_equal(positions, np.minimum(within, np.arange(len(tokens)) % 20))


def test_the_copy_of_an_index_without_checksums_is_fetched_again_when_it_is_damaged(url, monkeypatch):
    monkeypatch.setattr(objects, "_TRUST_S_PER_BYTE", 1)
    with pu.Loader(url, seq_len=50, batch_size=4, shuffle=False, output=["position_ids"]) as loader:
        expected = loader.batch_at(0)["position_ids"]
        zero_a_page("*.whole")
        assert all(np.array_equal(batch["position_ids"], expected) for batch in loader)


def test_a_rank_starts_on_ten_trillion_remote_tokens_without_a_table_of_all_blocks(site, tmp_path):
    write_documents(tmp_path / "local", [[1]])
    manifest = json.loads((tmp_path / "local/manifest.json").read_text())
    shards = [manifest["shards"][0] | {"name": f"shard_{n:05d}", "tokens": 5 * 10**9} for n in range(2000)]
    manifest |= {"shards": shards, "tokens": 10**13, "documents": 2000}
    (site.folder / "manifest.json").write_text(json.dumps(manifest))
    site.server.index_pages = False
    data, before = pu.open_dataset(site.url), int(Path("/proc/self/statm").read_text().split()[1])
    with pu.Loader(data, seq_len=4096, batch_size=8, rank=7, world_size=4096) as loader:
        assert (int(Path("/proc/self/statm").read_text().split()[1]) - before) * 4096 < 32 * 2**20
        assert len(pickle.dumps(loader)) < 2**23
