"""Our exceptions. Each derives from `PlastError` and from the built-in that a caller would expect."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager


def printable(text: str) -> str:
    """Spell out control characters, so that a file name or a piece of a corpus cannot steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


class PlastError(Exception):
    """The base of every error that plast_uring raises on purpose."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


class ArgumentError(PlastError, ValueError):
    """An argument or a setting has a wrong value."""


class ArgumentTypeError(ArgumentError, TypeError):
    """An argument or a setting has a wrong type."""


class RangeError(ArgumentError, IndexError):
    """A token, document or step lies outside the data."""


class DataError(PlastError, ValueError):
    """A file's content is damaged, unfinished or not understood."""


class StateError(PlastError, ValueError):
    """A saved state does not fit this loader."""


class StorageError(PlastError, OSError):
    """Reading or writing failed."""


class MissingError(StorageError, FileNotFoundError):
    """A file or folder is not there."""


class ExistsError(StorageError, FileExistsError):
    """Going on would overwrite something."""


class AccessError(StorageError, PermissionError):
    """The system denied access."""


class BackendError(PlastError, OSError, RuntimeError):
    """io_uring cannot be used here."""


class DeviceError(PlastError, RuntimeError):
    """A GPU is missing, or has failed."""


class DependencyError(PlastError, ImportError):
    """An optional library is not installed."""


class WorkerError(PlastError, RuntimeError):
    """A worker process died."""


_BY_ERRNO: dict[int | None, tuple[type[StorageError], str]] = {
    errno.ENOENT: (MissingError, "Check the path, or restore the file."),
    errno.ENOTDIR: (MissingError, "A part of the path is a file, not a folder."),
    errno.EEXIST: (ExistsError, "Choose another path."),
    errno.EACCES: (AccessError, "Check its permissions."),
    errno.EPERM: (AccessError, "Check its permissions."),
    errno.EROFS: (AccessError, "Choose a folder that can be written."),
    errno.EISDIR: (StorageError, "Name a file."),
    errno.ENOSPC: (StorageError, "Free some space, then run it again."),
    errno.EDQUOT: (StorageError, "Free some space, then run it again."),
    errno.EFBIG: (StorageError, "Raise the limit on file size, or lower shard_size."),
    errno.EMFILE: (StorageError, "Raise the limit on open files (ulimit -n)."),
    errno.ENOMEM: (StorageError, "Free some memory, or raise the limit on it (ulimit -v)."),
}


def storage_error(code: int | None, action: str, reason: str = "") -> StorageError:
    """Turn an errno into our error. `action` completes "cannot ...", and names the file."""
    kind, remedy = _BY_ERRNO.get(code, (StorageError, "Check the disk or the mount (dmesg), then try again."))
    error = kind(f"cannot {action}: {os.strerror(code) if code else reason}. {remedy}")
    error.errno = code
    return error


@contextmanager
def trying_to(action: str) -> Iterator[None]:
    """Report an `OSError` from the block as a failure of `action`."""
    try:
        yield
    except PlastError:
        raise
    except OSError as error:
        raise storage_error(error.errno, action, str(error)) from error


def damaged(path: str, reason: str) -> DataError:
    return DataError(f"{path} is damaged: {reason}. Copy it again, or write it again.")
