"""Writing files that are whole after a kill or a power cut."""

import errno
import os
from collections.abc import Iterable
from pathlib import Path

from ..errors import trying_to


def sync(path: str | Path) -> None:
    """Flush a file, or a folder's list of names, to disk."""
    with trying_to(f"write {path}"):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
            # A corpus would push everything else out of the page cache, and reusing the pages is faster too.
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):  # some mounts have no such call
                raise
        finally:
            os.close(descriptor)


def write_whole(path: Path, parts: Iterable[bytes], *, flush: bool = True) -> None:
    """No other process sees a part of the file. With `flush`, neither does this machine after a power cut."""
    draft = path.with_name(f"{path.name}.{os.urandom(4).hex()}")
    with trying_to(f"write {path}"):
        with open(draft, "wb") as file:
            file.writelines(parts)
        if flush:
            sync(draft)
        draft.replace(path)
