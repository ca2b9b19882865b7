"""What the system offers, and why it may refuse io_uring."""

import errno
import math
import mmap
import os
import re
import resource
import time
from collections.abc import Iterator
from pathlib import Path

from ._descriptors import alignment_of

_CAP_IPC_LOCK = 14
_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
NOT_BUILT = (
    "plast_uring was built without liburing. Install it (apt-get install liburing-dev), then build again: "
    "`make demo` in the checkout, or `pip install --force-reinstall --no-deps --no-cache-dir` with its path or git URL"
)


def _read(path: str | Path) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""


def explain_refusal(error: OSError) -> str:
    """The likely cause of a failed ring set-up, and the remedy."""
    if error.errno in (errno.EPERM, errno.EACCES):
        disabled = _read("/proc/sys/kernel/io_uring_disabled")
        if disabled in ("1", "2"):
            cause = f"kernel.io_uring_disabled is {disabled}; `sysctl kernel.io_uring_disabled=0` allows it"
        else:
            cause = (
                "a seccomp filter or security module blocks it, as Docker's default profile does; "
                "allow io_uring_setup, io_uring_enter and io_uring_register"
            )
    elif error.errno == errno.ENOMEM:
        cause = "the memlock limit is used up; raise it with `ulimit -l`, or Docker's --ulimit memlock=-1"
    elif error.errno in (errno.EMFILE, errno.ENFILE):
        cause = "too many files are open; raise the limit with `ulimit -n`"
    else:
        cause = "this kernel or sandbox lacks it; it needs Linux 5.6 or newer, outside gVisor"
    return f"{errno.errorcode.get(error.errno or 0, 'error')} ({error.strerror}): {cause}"


def may_lock_freely(status: Path = Path("/proc/self/status")) -> bool:
    """A memlock limit is shared by all of a user's processes, whose own rings need it. Root in Docker is not exempt."""
    held = re.search(r"^CapEff:\s*([0-9a-f]+)$", _read(status), re.MULTILINE)
    exempt = held is not None and bool(int(held[1], 16) >> _CAP_IPC_LOCK & 1)
    return exempt or resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] == resource.RLIM_INFINITY


def may_map_freely() -> bool:
    """Under `ulimit -v`, mappings of the shards would use up the addresses that the program needs."""
    return resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY


def direct_alignment(path: str) -> int | None:
    """The alignment with which an O_DIRECT read of this file has just worked, or None."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_DIRECT), "rb", buffering=0) as file:
            alignment = alignment_of(file.fileno())
            with mmap.mmap(-1, alignment) as page:
                file.readinto(page)
    except OSError:
        return None
    return alignment


def _cgroup_folders(controller: str, cgroups: Path, membership: Path) -> Iterator[Path]:
    """The folders of the cgroups whose limits bind this process, in cgroup version 1 or 2."""
    for line in _read(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root, inner = cgroups / controller if controllers else cgroups, Path(group.lstrip("/"))
            yield from (root / folder for folder in (inner, *inner.parents))


def memory_limit(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    """The memory in which this process's page cache must fit: the machine's, or less under a cgroup."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _cgroup_folders("memory", cgroups, membership):
        texts = [_read(folder / name) for name in ("memory.max", "memory.limit_in_bytes")]
        limits += [int(text) for text in texts if text.isdecimal()]
    return min(limits)


def cpu_quota(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> float:
    """How many cores a cgroup lets this process keep busy, as Docker's --cpus sets it. Infinity if none says."""
    limits = [math.inf]
    for folder in _cgroup_folders("cpu", cgroups, membership):
        both = _read(folder / "cpu.max").split()
        quota, period = both or (_read(folder / "cpu.cfs_quota_us"), _read(folder / "cpu.cfs_period_us"))
        if quota.isdecimal():
            limits.append(int(quota) / int(period))
    return min(limits)


def idle_seconds(stat: Path = Path("/proc/stat")) -> float:
    """The idle time since boot of the cores that this thread may run on. Waiting for a disk counts as idle."""
    own = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    rows = (line.split(maxsplit=6) for line in _read(stat).splitlines())
    return sum(int(row[4]) + int(row[5]) for row in rows if row[0] in own) / os.sysconf("SC_CLK_TCK")


class FreeCores:
    """Measures how many more cores this process could have used."""

    def __init__(self) -> None:
        self._last: tuple[float, float, float] | None = None
        self._quota: float | None = None

    def since_last_call(self) -> float:
        """The mean number of free cores since the last call. It is 0 at the first call, and after `forget`."""
        before, self._last = self._last, (time.perf_counter(), idle_seconds(), time.process_time())
        if before is None:
            return 0
        seconds, idle_s, used_s = (new - old for new, old in zip(self._last, before, strict=True))
        self._quota = self._quota or cpu_quota()
        return min(idle_s / seconds, self._quota - used_s / seconds)

    def forget(self) -> None:
        self._last = None
