"""The engines on their own: extents in, bytes out."""

import errno
import random
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
from effort import IN_CI
from extents import page_aligned, random_job, write_files
from helpers import URING_PROBLEM, needs_uring, raises

from plast_uring.engine import Backend, Counters, Files, Ring, machine
from plast_uring.engine._descriptors import Descriptors


@pytest.fixture
def disk(tmp_path):
    return write_files(tmp_path)


def uring_engine(files, direct, kind=None, depth=8, counters=None, ring=1):
    from plast_uring.engine._uring import UringEngine

    values = (counters or Counters()).values
    return (kind or UringEngine)(Descriptors(files, direct, "none"), values, Ring(ring, 1).staging, depth)


def run_jobs(engine, jobs):
    for extents, slot, _ in jobs:
        engine.submit(extents, slot)
    for _, slot, expected in jobs:
        assert engine.wait()
        assert np.array_equal(slot, expected)


def read_range(engine, file, offset, length):
    slot = page_aligned(length)
    engine.submit(np.array([[file, offset, length, 0]]), slot)
    engine.wait()
    return slot


@pytest.mark.skipif(not IN_CI, reason="a user's build may lack io_uring")
def test_ci_has_io_uring():
    assert URING_PROBLEM is None


@pytest.mark.parametrize("ring_size", [1, 2**26])
def test_any_extents_arrive_and_nothing_else_is_written(disk, config, ring_size):
    files, data = disk
    engine = Backend(files, config, prefer_mmap=False).open(Ring(ring_size, 1), Counters(), in_order=False)
    rng = random.Random(ring_size)
    for _ in range(25):
        run_jobs(engine, [random_job(rng, data, rng.choice([9000, 2_500_000])) for _ in range(rng.randint(1, 4))])
    engine.close()


@pytest.mark.parametrize("extent", [(5, 0, 1, 0), (-1, 0, 1, 0), (1, 500, 12, 0), (1, -1, 2, 0), (2, 0, 9, 4090)])
def test_an_extent_outside_its_file_or_slot_is_refused(disk, config, extent):
    engine = Backend(disk[0], config, prefer_mmap=False).open(Ring(1, 1), Counters(), in_order=False)
    with pytest.raises(ValueError, match="outside"):
        engine.submit(np.array([extent]), page_aligned(4096))
    engine.close()


@needs_uring
@pytest.mark.parametrize("direct", [False, True])
def test_short_and_interrupted_reads_are_finished(disk, meddled, direct):
    files, data = disk
    for seed in range(60):
        rng = random.Random(seed)

        def meddle(length, rng=rng):
            short = rng.randint(1, length)
            return rng.choice(
                [length, length, -errno.EINTR, -errno.EAGAIN, -(-short // 4096) * 4096 if direct else short]
            )

        engine = uring_engine(files, direct, meddled(meddle), depth=rng.choice([1, 3, 64]))
        run_jobs(engine, [random_job(rng, data) for _ in range(3)])
        engine.close()


@needs_uring
@pytest.mark.parametrize("refusal", [-errno.EINVAL, -errno.EFAULT, 100])  # a misaligned length gives a real EINVAL
def test_a_file_that_refuses_o_direct_is_read_buffered_and_others_are_not(disk, meddled, refusal):
    files, data = disk
    if machine.direct_alignment(files.paths[3]) is None:
        pytest.skip("this filesystem has no O_DIRECT")
    answers, counters = iter([refusal]), Counters()
    engine = uring_engine(files, True, meddled(lambda length: next(answers, length)), counters=counters)
    assert np.array_equal(read_range(engine, 3, 7, 5000), data[3][7:5007])
    direct_reads = counters.values[Counters.NAMES.index("direct_reads")]
    assert np.array_equal(read_range(engine, 3, 9001, 10), data[3][9001:9011])
    assert np.array_equal(read_range(engine, 4, 7, 5000), data[4][7:5007])
    assert counters.values[Counters.NAMES.index("direct_reads")] == direct_reads + 1
    engine.close()


@needs_uring
def test_a_file_that_cannot_be_opened_with_o_direct_is_read_buffered():
    path = "/sys/class/net/lo/address"  # sysfs refuses the flag at open, and reports the size of a page
    if machine.direct_alignment(path) is not None or not Path(path).exists():
        pytest.skip("needs sysfs")
    status = Path(path).stat()
    engine = uring_engine(Files([(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)]), True)
    assert read_range(engine, 0, 1, 4).tobytes() == b"0:00"
    engine.close()


@needs_uring
@pytest.mark.parametrize("code", [errno.EIO, errno.EAGAIN])  # the second, for ever
def test_a_failed_read_names_the_file_and_spares_the_jobs_around_it(disk, meddled, code):
    files, data = disk
    engine = uring_engine(files, False, meddled(lambda length: -code if length == 777 else length))
    slots = [page_aligned(4096) for _ in range(3)]
    for slot, length in zip(slots, (100, 777, 200), strict=True):
        engine.submit(np.array([[3, 1234, length, 0]]), slot)
    assert engine.wait()
    with raises(OSError, "3.bin", "byte 1234") as caught:
        engine.wait()
    assert caught.value.errno == code
    assert engine.wait()
    assert np.array_equal(slots[2][:200], data[3][1234:1434])
    engine.close()


@needs_uring
def test_reads_are_merged_and_submitted_in_batches(disk):
    counters = Counters()
    engine = uring_engine(disk[0], False, depth=256, counters=counters, ring=2**26)
    overlapping = [(4, 1000 * i, 1002, 1002 * i) for i in range(500)]
    engine.submit(np.array(overlapping), page_aligned(501_000))
    engine.wait()
    assert counters.values.tolist() == [1, 0, 500_002, 1]
    engine.submit(np.array([(4, 2000 * i, 100, 100 * i) for i in range(1024)]), page_aligned(102_400))
    engine.wait()
    reads, _, _, submit_calls = counters.values
    assert reads == 1025
    assert submit_calls <= 64
    engine.close()


@needs_uring
def test_the_queue_runs_on_into_later_jobs(disk, meddled):
    attempts = []
    engine = uring_engine(disk[0], False, meddled(lambda length: attempts.append(length) or length), depth=64)
    for length in (10, 20, 30):
        engine.submit(np.array([(4, 5000 * i, length, length * i) for i in range(8)]), page_aligned(4096))
    engine.wait()
    assert attempts == [10] * 8 + [20] * 8 + [30] * 8
    engine.close()


@needs_uring
def test_close_waits_for_reads_in_flight(disk):
    files, data = disk
    for _ in range(20):
        engine = uring_engine(files, True, depth=256, ring=2**26)
        slot = page_aligned(2**21)
        engine.submit(np.empty((0, 4), np.int64), page_aligned(1))
        engine.submit(np.array([[4, 0, 2**21, 0]]), slot)
        engine.wait()  # for the empty job, which leaves the other in the kernel
        engine.close()
        assert slot[-64:].tobytes() == data[4][2**21 - 64 : 2**21].tobytes()
        assert np.array_equal(slot, data[4][: 2**21])


@needs_uring
def test_signals_do_not_disturb_a_wait(disk):
    files, data = disk
    received, done, reader = [], threading.Event(), threading.get_ident()
    previous = signal.signal(signal.SIGUSR1, lambda *_: received.append(1))

    def pester():
        while not done.wait(0.0001):
            signal.pthread_kill(reader, signal.SIGUSR1)

    thread = threading.Thread(target=pester)
    thread.start()
    try:
        engine, rng = uring_engine(files, True), random.Random(0)
        while len(received) < 200:
            run_jobs(engine, [random_job(rng, data)])
        engine.close()
    finally:
        done.set()
        thread.join()
        signal.signal(signal.SIGUSR1, previous)


@pytest.mark.parametrize(
    ("membership", "limits", "expected"),
    [
        ("0::/job/step", {"job/memory.max": "5000", "job/step/memory.max": "max"}, 5000),
        ("0::/", {"memory.max": "7000"}, 7000),
        ("3:cpu:/a\n4:memory:/b", {"memory/b/memory.limit_in_bytes": "9000", "a/memory.max": "1"}, 9000),
    ],
)
def test_the_memory_limit_follows_the_cgroup(tmp_path, membership, limits, expected):
    (tmp_path / "membership").write_text(membership)
    for name, text in limits.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert machine.memory_limit(tmp_path, tmp_path / "membership") == expected


@pytest.mark.parametrize(
    ("capabilities", "limit", "expected"),
    [("000001ffffffffff", 2**23, True), ("00000000a80425fb", 2**23, False), ("0", -1, True)],  # the second is Docker's
)
def test_memory_is_locked_only_where_no_limit_applies(tmp_path, monkeypatch, capabilities, limit, expected):
    (tmp_path / "status").write_text(f"CapPrm:\t000001ffffffffff\nCapEff:\t{capabilities}\nSeccomp:\t0\n")
    monkeypatch.setattr(machine.resource, "getrlimit", lambda _: (limit, limit))
    assert machine.may_lock_freely(tmp_path / "status") is expected


@needs_uring
def test_direct_reads_go_on_in_and_beside_registered_memory(disk):
    files, data = disk
    if machine.direct_alignment(files.paths[3]) is None:
        pytest.skip("this filesystem has no O_DIRECT")
    from plast_uring.engine._uring import UringEngine

    ring, rng = Ring(1, 1), random.Random(0)
    engine = UringEngine(Descriptors(files, True, "none"), Counters().values, ring.staging, 8)
    engine.register_later(ring.staging[: len(ring.staging) // 2], 5)
    assert not engine.registered
    run_jobs(engine, [random_job(rng, data) for _ in range(20)])
    assert engine.registered or not machine.may_lock_freely()
    engine.close()
