"""Several readers: the caller cannot tell how many there are, and they share the loader's limits."""

import dataclasses
import errno
import itertools
import os
import threading
import time
from types import SimpleNamespace

import foreign
import numpy as np
import pytest
from helpers import counting_documents, id_loader, ids, run_quietly, take, write_bare, write_documents

import plast_uring as pu
from plast_uring.engine import Backend, Ring, machine
from plast_uring.errors import BackendError, storage_error
from plast_uring.loader import reader_count
from plast_uring.loader.chunks import ChunkReader


def with_readers(data, config, readers, **options):
    config = dataclasses.replace(config, readers=readers, ring_size=160 * 1024)
    return pu.Loader(data, **{"seq_len": 50, "batch_size": 4, "config": config, **options})


@pytest.fixture
def uneven(monkeypatch):
    """Every third chunk is late, so that later ones overtake it. Gives the threads that have read a chunk."""
    threads, finish, calls = set(), ChunkReader.finish, itertools.count()

    def late(*args):
        threads.add(threading.current_thread())
        time.sleep(0.002 * (next(calls) % 3 == 1))
        return finish(*args)

    monkeypatch.setattr(ChunkReader, "finish", late)
    return threads


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    lengths = np.random.default_rng(0).integers(1, 90, 1200)
    return write_documents(tmp_path_factory.mktemp("readers") / "data", counting_documents(lengths), [300, 301, 900])


def plain(batch):
    """For `==`, which compares hundreds of batches much sooner than `np.testing` does."""
    if isinstance(batch, dict):
        return {name: plain(field) for name, field in batch.items()}
    if isinstance(batch, tuple | list):
        return [plain(field) for field in batch]
    return np.asarray(batch).tolist()


def history(loader, steps):
    """All that the caller sees, up to the first error."""
    seen = []
    with loader:
        try:
            for _ in range(steps):
                seen.append((plain(take(loader, 1)), loader.state_dict()))
        except pu.PlastError as error:
            seen.append((type(error).__name__, str(error), loader.state_dict()))
    return seen


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": False, "copy": False, "dtype": "stored", "drop_last": False, "output": ["inputs", "sample_ids"]},
        {"shuffle": "full", "output": ["targets", "cu_seqlens"], "rank": 1, "world_size": 2},
        {"shuffle": "block", "block_samples": 6, "repeat": True},
        {"packing": "best_fit", "output": "transformers"},
        {"mixed": True, "output": ["inputs", "source_ids"]},
    ],
    ids=str,
)
def test_batches_and_states_are_those_of_one_reader(documents, config, uneven, options):
    options, data = dict(options), documents
    if options.pop("mixed", False):
        data = pu.Mixture(dict(zip("ab", documents.split(1, 2), strict=True)), {"a": 1, "b": 1})
    expected = history(with_readers(data, config, 1, **options), 300)  # into the second epoch
    assert len(expected) == 300 and len(uneven) == 1
    assert history(with_readers(data, config, 6, **options), 300) == expected
    assert len(uneven) > 2


@pytest.mark.parametrize("fault", ["missing shard", "bad id", "bad id, then missing shard"])
@pytest.mark.parametrize("options", [{}, {"copy": False, "dtype": "stored"}], ids=str)
@pytest.mark.pairwise
def test_the_first_error_comes_at_the_same_step(tmp_path, config, uneven, fault, options):
    tokens = np.arange(60_000, dtype="i4")
    tokens[30_000] = -1 if "id" in fault else 0
    data = write_bare(tmp_path, tokens, [40_000, 45_000])
    id_loader(data).state_dict()  # takes the fingerprint, which reads each shard
    if "shard" in fault:
        os.remove(tmp_path / "part_1.bin")
    one, *more = (history(with_readers(data, config, n, shuffle=False, **options), 300) for n in (1, 2, 9, "auto"))
    assert len(one) > 140 and ("id -1" if "id" in fault else "part_1.bin") in one[-1][1]
    assert more == [one] * 3


def test_a_chunk_that_cannot_be_planned_does_not_overtake_earlier_ones(counting, config, uneven, monkeypatch):
    start = ChunkReader.start

    def fail_from_step_20(reader, schedule, cursor, *rest):
        if cursor.position >= 20 * 4:
            raise pu.errors.DataError(f"at {cursor.position}")
        return start(reader, schedule, cursor, *rest)

    monkeypatch.setattr(ChunkReader, "start", fail_from_step_20)
    for readers in (1, 4):
        *batches, (_, message, state) = history(with_readers(counting, config, readers), 50)
        assert len(batches) >= 20 and message == f"at {state['position']}"


def test_stats_count_every_reader_and_closing_ends_them_all(documents, config, uneven):
    with with_readers(documents, config, 4, output="tokens") as loader:
        steps = len(list(loader))
    assert len(uneven) > 1 and not any(thread.is_alive() for thread in uneven)
    assert loader.stats()["bytes"] >= steps * 4 * 50 * 2


def test_decoded_blocks_have_one_reader(tmp_path, config, uneven):
    foreign.parquet(tmp_path, [np.split(np.arange(40_000, dtype="i4"), 10)])
    with with_readers(pu.open_dataset(tmp_path), config, 4, output="tokens") as loader:
        assert np.array_equal(np.sort(list(loader), axis=None), np.arange(40_000))
    assert len(uneven) == 1


@pytest.mark.parametrize("refused", ["engine", "thread", "file"])
def test_what_the_system_refuses_to_further_readers_is_no_error(documents, config, monkeypatch, refused):
    expected = history(with_readers(documents, config, 1), 200)
    owner, name, error = {
        "engine": (Backend, "open", BackendError("the memlock limit is used up")),
        "thread": (threading.Thread, "start", RuntimeError("can't start new thread")),
        "file": (ChunkReader, "finish", storage_error(errno.EMFILE, "read a shard")),
    }[refused]
    real, before, refusals = getattr(owner, name), threading.active_count(), []

    def only_alone(*args, **options):
        if threading.active_count() - before > (refused != "thread"):
            refusals.append(error)
            raise error
        return real(*args, **options)

    monkeypatch.setattr(owner, name, only_alone)
    assert history(with_readers(documents, config, 3), 200) == expected
    assert refusals


def test_readers_share_the_limit_on_open_files(tmp_path, config):
    code = """
        import os, sys, resource, pathlib, numpy as np, plast_uring as pu
        from helpers import write_bare
        data = write_bare(pathlib.Path(sys.argv[1]), np.arange(60_000, dtype="u2"), range(200, 60_000, 200))
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        config = pu.Config(backend=sys.argv[2], direct=sys.argv[3], readers=4, ring_size="256KiB")
        with pu.Loader(data, seq_len=25, batch_size=20, output="tokens", config=config) as loader:
            for _ in range(3):
                assert np.array_equal(np.sort(list(loader), axis=None), np.arange(60_000))
            assert 16 < len(os.listdir("/proc/self/fd")) <= 128 + 4 + 4  # and the queues, the streams and this listing
    """
    run_quietly(code, tmp_path, config.backend, config.direct, forked=True)


def test_loaders_share_the_limit_on_open_files_and_leave_half_to_the_program(tmp_path):
    code = """
        import os, sys, resource, pathlib, numpy as np, plast_uring as pu
        from helpers import write_bare
        data = write_bare(pathlib.Path(sys.argv[1]), np.arange(60_000, dtype="u2"), range(200, 60_000, 200))
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        config = pu.Config(backend="mmap", readers=1, ring_size="256KiB")
        loaders = [pu.Loader(data, seq_len=25, batch_size=20, output="tokens", config=config) for _ in range(10)]
        for loader in loaders * 2:
            assert np.array_equal(np.sort(list(loader), axis=None), np.arange(60_000))
        assert 64 < len(os.listdir("/proc/self/fd")) <= 128 + 10 + 4  # each may always open one file
    """
    run_quietly(code, tmp_path, forked=True)


def test_no_read_lands_in_the_first_two_pages_of_the_registered_memory():
    ring = Ring(1, 1)
    assert min(part.ctypes.data for part in (ring.staging, *ring.slots(1)[1])) == ring.memory.ctypes.data + 8192


def test_more_readers_get_more_slots_of_the_same_size():
    (steps, few), (same_steps, many) = (Ring(2**26, 2**21 + 1024, readers=n).slots(32) for n in (1, 8))
    assert (steps, len(few)) == (same_steps, len(many) // 2) == (3, 9)


@pytest.fixture
def machine_with(monkeypatch):
    """16 cores, of which `free` are idle, and a clock that stands still."""
    state = SimpleNamespace(free=8, now=0.0)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    monkeypatch.setattr(machine.FreeCores, "since_last_call", lambda _: state.free)
    monkeypatch.setattr(reader_count, "time", SimpleNamespace(perf_counter=lambda: state.now))
    return state


def test_auto_follows_the_callers_wait_and_the_free_cores(machine_with):
    count, totals = reader_count.ReaderCount("auto", 9, 3), np.zeros(2)

    def after(seconds, waiting, busy):
        for _ in range(seconds):
            machine_with.now += 1
            totals[:] += waiting, busy
            count.review(*totals)
        return count.wanted

    assert after(5, waiting=0, busy=0.9) == 1
    machine_with.free = 0.2
    assert after(5, waiting=0.5, busy=1) == 1
    machine_with.free = 8
    assert after(2, waiting=0.5, busy=1) == 3
    assert after(20, waiting=0.5, busy=3) == 8
    assert after(5, waiting=0, busy=2.5) == 4
    assert after(1, waiting=0, busy=0.1) == 1


def test_auto_adds_no_reader_that_would_cost_the_others_their_open_files(machine_with, monkeypatch):
    monkeypatch.setattr(reader_count, "open_files_allowed", lambda: 256)
    assert [reader_count.ReaderCount("auto", 9, files).most for files in (3, 100, 256, 257)] == [8, 2, 1, 8]


def test_readers_come_and_go_under_auto_without_a_trace(counting, machine_with, uneven, monkeypatch):
    def next_wish(count, *_):
        count.wanted = next(wishes)

    options = {"repeat": True, "seq_len": 100, "config": pu.Config(ring_size="160KiB")}
    expected = ids(take(id_loader(counting, **options), 1500))
    wishes = itertools.cycle([1, 1, 4, 4, 2, 1, 1, 1, 1, 1, 1, 3])
    monkeypatch.setattr(reader_count.ReaderCount, "review", next_wish)
    with id_loader(counting, **options) as loader:
        assert ids(take(loader, 1500)) == expected
    assert len(uneven) > 5  # so some have ended, and others have taken their place


def test_free_cores_are_idle_ones_within_the_quota(tmp_path, monkeypatch):
    (tmp_path / "stat").write_text("cpu  9 9 9 900 900 9 9\ncpu0 1 2 3 400 100 6 7\ncpu1 1 2 3 7000 0 6 7\nintr 5 1\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    assert machine.idle_seconds(tmp_path / "stat") == 500 / os.sysconf("SC_CLK_TCK")

    (tmp_path / "cpu/job").mkdir(parents=True)
    for name, text in {"cpu.max": "max 100000", "v2": "0::/", "v1": "3:cpu,cpuacct:/job"}.items():
        (tmp_path / name).write_text(text)
    assert machine.cpu_quota(tmp_path, tmp_path / "v2") == machine.cpu_quota(tmp_path, tmp_path / "v1") == np.inf
    for name, text in {
        "cpu.max": "250000 100000",
        "cpu/cpu.cfs_quota_us": "50",
        "cpu/cpu.cfs_period_us": "100",
    }.items():
        (tmp_path / name).write_text(text)
    assert [machine.cpu_quota(tmp_path, tmp_path / version) for version in ("v2", "v1")] == [2.5, 0.5]

    for quota, free in ((np.inf, 6), (2.5, 1)):
        clock = SimpleNamespace(perf_counter=iter([0, 2]).__next__, process_time=iter([0, 3]).__next__)
        monkeypatch.setattr(machine, "time", clock)
        monkeypatch.setattr(machine, "idle_seconds", iter([100, 112]).__next__)
        monkeypatch.setattr(machine, "cpu_quota", lambda quota=quota: quota)
        cores = machine.FreeCores()
        assert [cores.since_last_call(), cores.since_last_call()] == [0, free]
