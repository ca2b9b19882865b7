"""backend="auto": cached data is copied out of mappings, and cold data is read through io_uring."""

import ctypes
import mmap
import os
import random
import resource
from pathlib import Path

import numpy as np
import pytest
from extents import UNTOUCHED, page_aligned, random_job, write_files
from helpers import needs_uring, raises, run_quietly, take, write_bare

import plast_uring as pu
from plast_uring.engine import PAGE, Backend, Counters, Files, MmapEngine, Ring, backend, machine
from plast_uring.engine._descriptors import Descriptors
from plast_uring.tools.bench import auto_backend
from plast_uring.tools.bench.beyond_memory import cached_bytes
from plast_uring.tools.bench.data import write_shards
from plast_uring.tools.bench.job import drop_cache

pytestmark = needs_uring
ROWS = 16  # in a job, each on a page of its own
FILE_BYTES = 2**22


def mappings_of(path):
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if line.endswith(str(path))]
    return [[int(address, 16) for address in line.split()[0].split("-")] for line in lines]


def evict(path):
    """As the kernel does when memory is short, even where the file is mapped."""
    for start, end in mappings_of(path):
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
    drop_cache([Path(path)])


def make_cold(path):
    evict(path)
    if cached_bytes(Path(path)):
        pytest.skip("this filesystem keeps files in memory")


def files_of(paths):
    return Files((str(path), (status := path.stat()).st_size, status.st_mtime_ns, status.st_ctime_ns) for path in paths)


def auto_engine(files, retry_bytes, depth=4, kind=None, counters=None):
    from plast_uring.engine._uring import UringEngine

    descriptors, values = Descriptors(files, False, "random"), (counters or Counters()).values
    engine = (kind or UringEngine)(descriptors, values, Ring(2**26, 1).staging, depth)
    engine.copy_cached_with(MmapEngine(descriptors, values, "random", depth), retry_bytes)
    return engine


class Rig:
    """Two cached files and an engine. Job n has rows of 1,000 + n bytes, by which the ring's reads are told apart."""

    def __init__(self, folder, meddled=None):
        self.paths = [folder / "a.bin", folder / "b.bin"]
        self.data = np.random.default_rng(0).integers(0, 256, (2, FILE_BYTES), np.uint8)
        for path, content in zip(self.paths, self.data, strict=True):
            content.tofile(path)
        self.attempts, self.jobs, self.finished = [], [], 0
        self.counters, kind = Counters(), meddled and meddled(self._note)
        self.engine = auto_engine(files_of(self.paths), 2 * ROWS * 1000, kind=kind, counters=self.counters)

    def _note(self, length):
        self.attempts.append(length)
        return length

    def submit(self, *files):
        """A job for each of the files, on pages that no other job reads."""
        for file in files:
            number = len(self.jobs)
            self.submit_rows([(file, (number * ROWS + row) * PAGE) for row in range(ROWS)], 1000 + number)

    def submit_rows(self, starts, length):
        slot = page_aligned(len(starts) * length)
        self.engine.submit(np.array([(*start, length, row * length) for row, start in enumerate(starts)]), slot)
        self.jobs.append((slot, np.concatenate([self.data[file, at : at + length] for file, at in starts])))

    def finish(self, count=None):
        for slot, expected in self.jobs[self.finished :][:count]:
            assert self.engine.wait()
            assert np.array_equal(slot, expected)
            self.finished += 1

    def used_ring(self):
        return self.counters.values[Counters.NAMES.index("submit_calls")] > 0

    def through_ring(self):
        return [self.attempts.count(1000 + number) for number in range(len(self.jobs))]


@pytest.fixture
def rig(tmp_path):
    rig = Rig(tmp_path)
    yield rig
    rig.engine.close()


@pytest.fixture
def watched(tmp_path, meddled):
    """A rig on the simulated ring, which notes each of its reads."""
    rig = Rig(tmp_path, meddled)
    yield rig
    rig.engine.close()


def test_the_choice_follows_the_data_in_both_directions_with_jobs_queued(watched):
    make_cold(watched.paths[1])
    watched.submit(0, 0, *[1] * 9, *[0] * 12)
    watched.finish()
    reads = watched.through_ring()
    assert reads[:11] == [0] * 2 + [ROWS] * 9 and reads[-5:] == [0] * 5
    make_cold(watched.paths[0])  # which the engine has mapped by now
    watched.submit(0, 0)
    watched.finish()
    assert watched.through_ring()[-2:] == [ROWS] * 2


def test_mappings_are_not_tried_again_while_reads_come_from_the_disk(rig):
    make_cold(rig.paths[1])
    before = resource.getrusage(resource.RUSAGE_THREAD)
    rig.submit(*[1] * 60)
    rig.finish()
    after = resource.getrusage(resource.RUSAGE_THREAD)
    if after.ru_inblock - before.ru_inblock < 60 * ROWS * PAGE // 512:
        pytest.skip("the kernel does not count this thread's reads from this filesystem")
    assert after.ru_majflt - before.ru_majflt < 5


def test_the_ring_takes_over_in_the_middle_of_a_job(watched):
    make_cold(watched.paths[1])
    watched.submit_rows([(file, row * PAGE) for file in (0, 1) for row in range(200)], 1000)
    watched.finish()
    assert 100 < len(watched.attempts) <= 200


def test_a_rare_miss_does_not_end_the_copying(rig):
    make_cold(rig.paths[1])
    cached = [(0, row * PAGE) for row in range(1000)]
    rig.submit_rows([*cached, (1, 0), *cached], 1000)
    rig.finish()
    assert not rig.used_ring()


def test_a_long_cold_read_is_not_faulted_in_page_by_page(watched):
    make_cold(watched.paths[1])
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_majflt
    watched.submit_rows([(file, part * 2**20) for file in (0, 1) for part in range(4)], 2**20)
    watched.finish()
    assert watched.attempts == [2**20] * 4
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_majflt - before < 16


@pytest.mark.parametrize("interrupt", [False, True])
@pytest.mark.parametrize("finished", range(11))
def test_an_engine_ends_at_any_point_of_a_switch(tmp_path, finished, interrupt):
    open_before = set(os.listdir("/proc/self/fd"))
    rig = Rig(tmp_path)
    make_cold(rig.paths[1])
    rig.submit(0, 1, 1, *[0] * 10)
    rig.finish(finished)
    if interrupt:
        rig.engine.interrupt()
        assert not rig.engine.wait()
    rig.engine.close()
    assert (rig.jobs[-1][0] == UNTOUCHED).all()
    assert set(os.listdir("/proc/self/fd")) <= open_before
    assert not any(map(mappings_of, rig.paths))


@pytest.mark.parametrize("open_files", [4, 1024])
def test_any_extents_arrive_while_files_come_and_go(tmp_path, monkeypatch, open_files):
    files, data = write_files(tmp_path)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (open_files, open_files))
    for seed in range(8):
        rng, waiting = random.Random(seed), []
        engine = auto_engine(files, rng.choice([0, 10**5, 10**6]), rng.choice([1, 8, 256]))
        for _ in range(30):
            while not waiting or (len(waiting) < 8 and rng.random() < 0.5):
                waiting.append(random_job(rng, data))
                engine.submit(*waiting[-1][:2])
            if rng.random() < 0.2:
                evict(rng.choice(files.paths))
            _, slot, expected = waiting.pop(0)
            assert engine.wait()
            assert np.array_equal(slot, expected)
        engine.close()


@pytest.mark.parametrize("size", [0, 5 * PAGE + 500, 15 * PAGE + 500, FILE_BYTES - 1])
def test_a_truncated_file_gives_what_io_uring_gives(rig, size):
    """At 15 pages and a bit, a mapping would give zeros for the last row's end, and no signal."""
    config = pu.Config(backend="uring", direct=False, queue_depth=4)
    plain = Backend(files_of(rig.paths), config, prefer_mmap=False).open(Ring(1, 1), Counters(), in_order=False)

    def outcome(engine):
        slot = page_aligned(ROWS * 1000)
        engine.submit(np.array([(0, row * PAGE, 1000, row * 1000) for row in range(ROWS)]), slot)
        try:
            return engine.wait() and slot.tobytes()
        except pu.PlastError as error:
            return str(error)

    whole = outcome(plain)
    assert outcome(rig.engine) == whole and not rig.used_ring()
    os.truncate(rig.paths[0], size)
    expected = outcome(plain)
    assert "truncated" in expected
    assert outcome(rig.engine) == expected
    plain.close()


def test_zeros_past_a_truncated_end_are_noticed_where_cold_data_ends_the_copying(rig):
    rig.submit(0)
    rig.finish()
    os.truncate(rig.paths[0], 100 * PAGE + 500)
    make_cold(rig.paths[0])
    with open(rig.paths[0], "rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        os.pread(file.fileno(), 1, 100 * PAGE)
    rig.submit_rows([(0, 100 * PAGE), (0, 0)], 1000)
    with raises(OSError, "a.bin", "truncated"):
        rig.finish()


def test_a_replaced_file_is_an_error(rig):
    rig.data[0].tofile(new := rig.paths[1].with_name("new"))
    os.utime(new, (1, 1))
    new.replace(rig.paths[1])
    rig.submit(1)
    with raises(OSError, "b.bin", "replaced"):
        rig.finish()


def test_a_truncated_file_is_an_error_after_another_library_took_sigbus(tmp_path):
    code = """
        import os, pathlib, signal, sys
        sys.path.append(sys.argv[2])
        from test_auto_backend import Rig, raises
        rig = Rig(pathlib.Path(sys.argv[1]))
        rig.submit(0, 0)
        rig.finish(1)
        signal.signal(signal.SIGBUS, signal.SIG_DFL)
        os.truncate(rig.paths[0], 1)
        with raises(OSError, "a.bin", "truncated"):
            rig.finish()
    """
    run_quietly(code, tmp_path, Path(__file__).parent)


@pytest.mark.parametrize("shuffle", [False, "full", "block"])
def test_a_loader_reads_its_cold_epoch_through_io_uring_and_copies_later_ones(tmp_path, monkeypatch, shuffle):
    monkeypatch.setattr(backend, "_RETRY_MAPPINGS_BYTES", 2**18)
    dataset = write_bare(tmp_path, np.arange(2**19, dtype="u4"), [100_000])
    for path in tmp_path.iterdir():
        make_cold(path)
    options = {"seq_len": 1024, "batch_size": 8, "output": ["input_ids", "sample_ids"], "shuffle": shuffle}
    with pu.Loader(dataset, **options, config=pu.Config(ring_size=2**19)) as loader:
        calls = []
        for _ in range(4):
            for batch in loader:
                assert np.array_equal(batch["input_ids"], batch["sample_ids"][:, None] * 1024 + np.arange(1024))
            calls.append(loader.stats()["submit_calls"])
        assert calls[0] > 0 and calls[2] == calls[3]
        assert loader.backend == loader.stats()["backend"] == "uring"


@pytest.mark.parametrize("case", ["usual", "uring", "direct", "beyond memory", "many files", "large", "ulimit -v"])
def test_shards_are_mapped_only_where_that_pays(tmp_path, monkeypatch, case):
    dataset = write_bare(tmp_path, np.arange(2**16, dtype="u2"), [1000, 2000])
    config = {"uring": pu.Config(backend="uring"), "direct": pu.Config(direct=True)}.get(case, pu.Config())
    limits = {"many files": {resource.RLIMIT_NOFILE: (8, 8)}, "ulimit -v": {resource.RLIMIT_AS: (2**40, 2**40)}}
    real_limit = resource.getrlimit
    monkeypatch.setattr(resource, "getrlimit", lambda kind: limits.get(case, {}).get(kind) or real_limit(kind))
    monkeypatch.setattr(machine, "memory_limit", lambda: 2**10 if case == "beyond memory" else 2**40)
    if case == "large":
        monkeypatch.setattr(Files, "total_bytes", 2**35)
    with pu.Loader(dataset, seq_len=100, batch_size=4, config=config) as loader:
        take(loader, 20)
        assert bool(mappings_of(tmp_path / "part_2.bin")) == (case == "usual")
        assert (loader.stats()["submit_calls"] == 0) == (case == "usual")


def test_the_benchmark_has_a_row_for_each_state_and_order(tmp_path):
    write_shards(tmp_path, ["some text"], 2**21)
    rows = auto_backend.compare(tmp_path, 1).rows
    assert set(rows) == {f"auto_{state}_{order}" for state in ("warm", "cold") for order in ("shuffled", "in_order")}
    assert all(row.ratio > 0 and row.baseline_name in ("uring", "mmap") for row in rows.values())
