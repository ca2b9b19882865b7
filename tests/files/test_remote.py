"""Shards behind a URL give the batches of a block shuffle of their local copy."""

import itertools
import json
import os
import pickle
import shutil
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import foreign
import fsspec
import numpy as np
import pytest
from helpers import FIXTURES, counting_documents, needs, raises, take, write_bare, write_documents
from servers import S3_PAGE, on
from variants import VARIANTS

import plast_uring as pu
from plast_uring.dataset.blocks.feeder import Feeder
from plast_uring.dataset.blocks.ranges import Grid
from plast_uring.dataset.extents import ExtentMap
from plast_uring.loader import memory
from plast_uring.tools.contents import Contents

SHAPE = {"seq_len": 16, "batch_size": 4, "backend": "mmap"}


def plain(batches):
    return [[np.asarray(part).tolist() for part in (b.values() if isinstance(b, dict) else b)] for b in batches]


def assert_same_batches(remote, local, steps=None, **options):
    options = SHAPE | options
    with pu.Loader(remote, **options) as ours, pu.Loader(local, **{"shuffle": "block"} | options) as theirs:
        steps = steps or len(theirs) + 2
        assert plain(take(ours, steps)) == plain(take(theirs, steps))
        assert ours.state_dict() == theirs.state_dict()


@pytest.fixture
def local(tmp_path):
    return write_documents(tmp_path / "local", counting_documents([7, 300, 1, 45] * 28), [5, 6, 100])


@on("s3", "hub", "http", "memory")
def test_a_url_gives_the_batches_and_the_state_of_a_local_copy(site, local, tmp_path):
    url = site.put(tmp_path / "local")
    assert_same_batches(remote := pu.open_dataset(url, storage_options=site.options), local, block_samples=64)
    assert remote.read(0, remote.num_tokens).tolist() == list(range(1, local.num_tokens + 1))
    assert remote.document(101).tolist() == local.document(101).tolist()
    with pu.Loader(f"{url}/", storage_options=site.options, **SHAPE) as loader:
        assert plain(loader) == plain(pu.Loader(local, shuffle="block", **SHAPE))


def test_each_engine_reads_fetched_blocks(site, local, tmp_path, config):
    assert_same_batches(site.put(tmp_path / "local"), local, block_samples=64, backend=None, config=config)


@pytest.mark.parametrize(
    "options",
    [
        {"output": "transformers"},
        {"packing": "best_fit"},
        {"shuffle": "full"},
        {"shuffle": False, "copy": False, "dtype": "stored"},
        {"block_samples": 3, "rank": 1, "world_size": 3},
        {"config": pu.Config(fetch_size=4096, fetch_ahead=1, fetch_concurrency=1).__dict__},
    ],
    ids=lambda options: next(iter(options)),
)
def test_every_kind_of_loader_works(site, local, tmp_path, options):
    if "config" in options:
        options = {"config": pu.Config(**options["config"] | {"cache_dir": tmp_path / "cache"})}
    assert_same_batches(site.put(tmp_path / "local"), local, **options)


def test_views_and_mixtures_of_remote_and_local_data(site, local, tmp_path):
    remote = pu.open_dataset(site.put(tmp_path / "local"))
    mixtures = [pu.Mixture({"a": data.split(0.3, 0.7)[1], "b": local}, {"a": 2, "b": 1}) for data in (remote, local)]
    assert_same_batches(*mixtures, steps=400, block_samples=64, output="transformers")


@pytest.mark.parametrize("name", VARIANTS)
@on("memory")
def test_every_variant_of_every_format(site, tmp_path, name):
    docs, hints = VARIANTS[name].make(tmp_path / "local"), VARIANTS[name].hints
    remote, local = (pu.open_dataset(place, **hints) for place in (site.put(tmp_path / "local"), tmp_path / "local"))
    assert remote.read(0, remote.num_tokens).tolist() == np.concatenate(docs).tolist()
    fields = ["inputs", "targets", "position_ids"] if VARIANTS[name].indexed else "pairs"
    assert_same_batches(remote, local, seq_len=8, output=fields)


@pytest.mark.parametrize("name", ["megatron_uint16", "datatrove_uint16", "mds_ndarray_int32", "parquet_input_ids"])
@on()
def test_other_tools_shards_by_folder_glob_and_list(site, name):
    folder = FIXTURES / name / "data"
    url, local = site.put(folder), pu.open_dataset(folder)
    named = [f"{url}/{os.path.basename(shard.path)}" for shard in local._source.layout.shards]
    for source in (url, f"{url}/*", named):
        remote = pu.open_dataset(source, storage_options=site.options)
        assert remote.read(0, remote.num_tokens).tolist() == local.read(0, local.num_tokens).tolist()
        assert (remote.num_documents, remote._source.fingerprint) == (local.num_documents, local._source.fingerprint)


def test_a_web_server_through_fsspec(site, local, tmp_path):
    needs("aiohttp")
    remote = pu.open_dataset(site.put(tmp_path / "local"), storage_options={"simple_links": False})
    assert remote.read(0, remote.num_tokens).tolist() == list(range(1, local.num_tokens + 1))


@on("s3")
def test_filesystem_objects_and_chained_urls(site, local, tmp_path):
    url = site.put(tmp_path / "local")
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for path in (tmp_path / "local").iterdir():
            archive.write(path, f"in/{path.name}")
    sources = [
        (url, site.fs),
        (url.removeprefix("s3://"), site.fs),
        (url, {"s3": site.options, "hf": {"token": False}}),
        (fsspec.core.OpenFile(site.fs, url.removeprefix("s3://")), None),
        ("local", fsspec.filesystem("dir", path=str(tmp_path), target_protocol="file")),
        (f"zip://in::{tmp_path}/a.zip", None),
        (f"file://{tmp_path}/local", None),
    ]
    for source, options in sources:
        assert pu.open_dataset(source, storage_options=options).read(0, 9000).tolist() == list(range(1, 9001))


@on()
def test_a_loader_is_pickled_and_forked(site, local, tmp_path):
    expected = plain(pu.Loader(local, shuffle="block", block_samples=64, **SHAPE))
    with pu.Loader(site.put(tmp_path / "local"), storage_options=site.options, block_samples=64, **SHAPE) as loader:
        loader.batch_at(0)
        if not (pid := os.fork()):
            try:
                (tmp_path / "child").write_text(json.dumps(plain(loader)))
            finally:
                os._exit(0)
        os.waitpid(pid, 0)
        shutil.rmtree(pu.Config().cache_dir)
        with pickle.loads(pickle.dumps(loader)) as copy:
            assert plain(copy) == json.loads((tmp_path / "child").read_text()) == expected


@pytest.mark.parametrize("cuts", [(), range(4096, 2**16, 4096), range(5000, 2**16, 7001)], ids=["one", "even", "odd"])
def test_ranks_with_their_own_caches_fetch_different_bytes(site, tmp_path, cuts):
    local = write_bare(tmp_path / "local", np.arange(2**16 + 1, dtype="u4"), list(cuts))
    remote = pu.open_dataset(site.put(tmp_path / "local"), dtype="u4", format="raw")
    site.proxy.take()
    for rank in range(4):
        options = {"seq_len": 128, "batch_size": 2, "block_samples": 16, "rank": rank, "world_size": 4}
        with pu.Loader(remote, config=pu.Config(cache_dir=tmp_path / str(rank)), **options) as loader:
            batches = list(loader)
        assert plain(batches) == plain(pu.Loader(local, shuffle="block", **options))
    assert 1 <= sum(request.bytes for request in site.proxy.take()) / 2**18 < 1.01


def test_ranks_fetch_little_twice_where_lanes_outnumber_the_blocks(site, tmp_path):
    local = write_bare(tmp_path / "local", np.arange(2**17, dtype="u4"), [50_001])
    remote = pu.open_dataset(site.put(tmp_path / "local"), dtype="u4", format="raw")
    site.proxy.take()
    for rank in range(4):
        options = {"seq_len": 127, "batch_size": 2, "block_samples": 151, "rank": rank, "world_size": 4}
        with pu.Loader(remote, config=pu.Config(cache_dir=tmp_path / str(rank)), **options) as loader:
            assert plain(loader) == plain(pu.Loader(local, shuffle="block", **options))
    assert sum(request.bytes for request in site.proxy.take()) <= 1.25 * 2**19


def test_the_cuts_of_a_grid():
    for grid in (Grid(10), Grid(10, parts=3, shift=7), Grid(7, parts=7, shift=5)):
        step = grid.tokens // grid.parts
        every = [t for t in range(40) if (t + grid.shift) % grid.tokens in range(0, step * grid.parts, step)]
        for start, stop in itertools.combinations(range(40), 2):
            assert grid.cuts(start, stop).tolist() == [token for token in every if start <= token < stop]


@pytest.mark.parametrize(("tokens", "samples"), [(2**20, 64), (2**25, 64), (10**8, 190), (2**28, 512), (2**33, 512)])
def test_the_default_block_is_fixed_for_ever(tmp_path, tokens, samples):
    with open(tmp_path / "sparse.bin", "wb") as file:
        file.truncate(2 * tokens)
    data = pu.open_dataset(tmp_path / "sparse.bin", dtype="u2", format="raw")
    for options in ({"batch_size": 1}, {"batch_size": 8, "rank": 1, "world_size": 4}):
        assert pu.Loader(data, seq_len=2048, shuffle="block", **options).state_dict()["block_samples"] == samples


@pytest.mark.parametrize(("seq_len", "batch_size"), [(2048, 4), (8, 2)])  # the second has many rows in a turn
def test_the_ring_grows_within_bounds_so_that_a_local_block_is_one_read(tmp_path, monkeypatch, seq_len, batch_size):
    data = write_bare(tmp_path, np.zeros(2**23, "u2"))

    def ring_and_slot(ring_size, default):
        monkeypatch.setattr(memory, "DEFAULT_RING_BYTES", default)
        options = {"seq_len": seq_len, "batch_size": batch_size, "output": "tokens", "shuffle": "block"}
        with pu.Loader(data, config=pu.Config(ring_size=ring_size, backend="mmap"), **options) as loader:
            take(loader, 1)
            ring, readers = loader._producer._memory[1], loader._producer._read_ahead
            return ring.size, readers._slot_steps * seq_len

    turn_bytes = batch_size * 2**18
    size, tokens = ring_and_slot(turn_bytes // 2, 1)
    assert 2 * turn_bytes < size < 3 * turn_bytes and tokens == 2**17
    assert ring_and_slot(turn_bytes // 4, 1)[0] == turn_bytes // 4  # it would have to grow too much
    assert ring_and_slot(turn_bytes // 2, 2**26)[0] == turn_bytes // 2  # the user has lowered it


def test_a_turn_that_is_larger_than_fetch_ahead_is_still_fetched_early(site, tmp_path, monkeypatch):
    write_bare(tmp_path / "local", np.zeros(8 * 2048, "u2"))
    remote = pu.open_dataset(site.put(tmp_path / "local"), dtype="u2", format="raw")
    asked = []
    monkeypatch.setattr(Feeder, "_ask_for", lambda self, block: asked.append(block))
    places = ExtentMap([remote._source.layout], remote._source.layout.cache, [Grid(2048)])
    feeder = Feeder(None, None, places.blocks, pu.Config(fetch_ahead=4096))
    for turn in range(4):
        feeder.submit(places.extents(np.array([[turn * 4096, 4096, 0]])), np.zeros(8192, np.uint8))
    assert asked == [0, 1, 2, 3]


@on()
def test_opening_takes_as_many_requests_for_many_shards_as_for_few(site, tmp_path):
    counts = []
    for shards in (2, 14):
        write_documents(tmp_path / str(shards), counting_documents([10] * shards), range(1, shards))
        pu.open_dataset(site.put(tmp_path / str(shards), f"{shards}/data"), storage_options=site.options)
        counts.append(len(site.proxy.take()))
    assert counts[0] == counts[1] <= 5


@on("hub")
def test_listings_are_followed_through_their_pages(site, tmp_path):
    site.server.page_size = 3
    write_bare(tmp_path / "local", np.arange(110, dtype="u2"), range(10, 110, 10))
    remote = pu.open_dataset(site.put(tmp_path / "local"), dtype="u2", storage_options=site.options)
    assert remote.read(0, remote.num_tokens).tolist() == list(range(110))


@on("s3")
def test_a_bucket_with_more_files_than_a_page(site, tmp_path):
    site.fs.pipe({f"{site.url}/{i}.bin": np.uint16(i).tobytes() for i in range(S3_PAGE + 3)})
    remote = pu.open_dataset(site.url, dtype="u2", format="raw", storage_options=site.options)
    assert (remote.num_tokens, len(site.proxy.take())) == (S3_PAGE + 3, 2)
    assert remote.read(7, 12).tolist() == list(range(7, 12))


@pytest.mark.parametrize("cache_size", ["1GiB", 30_000])
def test_a_bare_server_with_no_ranges_listings_or_tags(site, local, tmp_path, cache_size):
    site.server.ranges = site.server.etags = site.server.index_pages = False
    config = pu.Config(cache_size=cache_size)
    assert_same_batches(site.put(tmp_path / "local"), local, block_samples=64, config=config)


@on()
def test_what_is_missing_is_named(site, local, tmp_path):
    url = site.put(tmp_path / "local")
    with raises(FileNotFoundError, f"{url}x"):
        pu.open_dataset(f"{url}x", storage_options=site.options)
    site.remove("data/shard_00002.bin")
    with raises(FileNotFoundError, f"{url}/shard_00002.bin"):
        pu.open_dataset(url, storage_options=site.options)


def test_a_server_that_denies_what_it_lacks(site, local, tmp_path):
    url = site.put(tmp_path / "local", "v1.0")
    site.proxy.fault = lambda request: None if (site.server.root / request.target[1:]).is_file() else 403
    for source, options in ((url, {}), (f"{url}/shard_00000.bin", {}), (f"{url}/shard_00000.bin", {"format": "raw"})):
        assert pu.open_dataset(source, dtype="u2", **options).read(0, 300).tolist() == list(range(1, 301))
    with raises(PermissionError, f"{url}x", "403", "credentials"):
        pu.open_dataset(f"{url}x")


def test_bad_sources_and_missing_libraries(monkeypatch):
    with raises(ValueError, "nothing://", "does not know that scheme"):
        pu.open_dataset("nothing://a/b")
    with raises(ValueError, "OWNER/NAME"):
        pu.open_dataset("hf://datasets/name")
    with raises(ValueError, "two ways"):
        pu.open_dataset(["ftp://127.0.0.1:1/a.bin", "ftp://127.0.0.1:2/a.bin"])
    with raises(TypeError, "storage_options"):
        pu.open_dataset("memory://a", storage_options="anon")
    monkeypatch.setitem(sys.modules, "adlfs", None)
    with raises(ImportError, "pip install adlfs"):
        pu.open_dataset("az://container/tokens")


@pytest.fixture
def namesakes(tmp_path):
    """Two filesystems, on which the same names hold different documents."""
    pairs = []
    for number in range(2):
        (folder := tmp_path / str(number) / "data").mkdir(parents=True)
        foreign.mds(folder, foreign.in_shards(documents := foreign.documents(20 + 10 * number, "i4", number)))
        pairs.append((fsspec.filesystem("dir", path=str(folder.parent), target_protocol="file"), documents))
    return pairs


def test_two_threads_open_the_same_name_on_different_servers(namesakes, monkeypatch):
    (ours, our_documents), (theirs, their_documents) = namesakes
    recognise, opened = pu.formats._recognise, []

    def after_another_opening(request):
        monkeypatch.setattr(pu.formats, "_recognise", recognise)
        with ThreadPoolExecutor(1) as thread:
            opened.append(thread.submit(pu.open_dataset, "data", storage_options=theirs).result())
        return recognise(request)

    monkeypatch.setattr(pu.formats, "_recognise", after_another_opening)
    opened.append(pu.open_dataset("data", storage_options=ours))
    for data, documents in zip(opened, (their_documents, our_documents), strict=True):
        assert np.array_equal(data.read(0, data.num_tokens), foreign.joined(documents))


@pytest.mark.parametrize("is_open", [True, False])
@pytest.mark.parametrize("in_thread", [True, False])
def test_tables_that_are_found_later_are_those_of_the_same_server(namesakes, is_open, in_thread):
    (ours, documents), (theirs, _) = namesakes
    contents = Contents("data", storage_options=ours)
    contents = Contents(pu.Dataset(contents.dataset)) if is_open else contents
    pu.open_dataset("data", storage_options=theirs)
    with ThreadPoolExecutor(1) as thread:
        tables = thread.submit(lambda: contents.tables).result() if in_thread else contents.tables
    assert sum(table.count() for table in tables) == len(documents)
