"""What the system offers, and why it may refuse io_uring."""

import errno
import mmap
import os
import re
import resource
from pathlib import Path

from ._descriptors import alignment_of

_CAP_IPC_LOCK = 14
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


def memory_limit(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """The memory in which this process's page cache must fit: the machine's, or less under a cgroup."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for line in _read(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root, name = (cgroups / "memory", "memory.limit_in_bytes") if controllers else (cgroups, "memory.max")
        inner = Path(group.lstrip("/"))
        texts = [_read(root / folder / name) for folder in (inner, *inner.parents)]
        limits += [int(text) for text in texts if text.isdecimal()]
    return min(limits)
