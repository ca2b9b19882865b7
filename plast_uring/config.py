"""`Config`: the settings that change how data is read, and never what a batch holds."""

import contextlib
import dataclasses
import os
import tomllib
from collections.abc import Callable
from typing import Any

from . import arguments, charsets
from .errors import ArgumentError, trying_to

DEFAULT_RING_BYTES = 64 * 2**20
_MAX_READERS = 64
_PREFIX = "PLAST_URING_"
_SWITCH = {"true": True, "on": True, "yes": True, "1": True, "false": False, "off": False, "no": False, "0": False}


def _switch(name: str, value: Any) -> bool | str:
    if isinstance(value, bool) or value == "auto":
        return value  # type: ignore[no-any-return]
    if isinstance(value, str) and value.lower() in _SWITCH:
        return _SWITCH[value.lower()]
    raise ArgumentError(f"{name} must be true, false or 'auto', not {value!r}")


def _on_or_off(name: str, value: Any) -> bool:
    return arguments.boolean(name, _SWITCH.get(value.lower(), value) if isinstance(value, str) else value)


def _cache_dir(name: str, value: Any) -> str:
    if value is None:
        value = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "plast_uring")
    return os.path.abspath(arguments.path(name, value))


def _count(low: int, high: int) -> Callable[[str, Any], int]:
    def check(name: str, value: Any) -> int:
        return arguments.integer(name, int(value) if isinstance(value, str) and value.isdecimal() else value, low, high)

    return check


def _readers(name: str, value: Any) -> int | str:
    if value == "auto":
        return "auto"
    if isinstance(value, str) and not value.isdecimal():
        raise ArgumentError(f"{name} must be 'auto' or a number from 1 to {_MAX_READERS}, not {value!r}")
    return _count(1, _MAX_READERS)(name, value)


def _seconds(name: str, value: Any) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if not isinstance(value, bool) and 0 < float(value) <= 86400:
            return float(value)
    raise ArgumentError(f"{name} must be a number of seconds, above 0 and at most 86400, not {value!r}")


# Each setting's check and default.
_SETTINGS: dict[str, tuple[Callable[[str, Any], Any], Any]] = {
    "backend": (lambda name, value: arguments.choice(name, value, ("auto", "uring", "mmap")), "auto"),
    "direct": (_switch, "auto"),
    "verify": (_switch, "auto"),
    "advice": (lambda name, value: arguments.choice(name, value, ("auto", "sequential", "random", "none")), "auto"),
    "ring_size": (arguments.size, DEFAULT_RING_BYTES),
    "queue_depth": (_count(1, 4096), 256),
    "readers": (_readers, "auto"),
    "cache_dir": (_cache_dir, None),
    "cache_size": (arguments.size, "32GiB"),
    "fetch_size": (lambda name, value: value if value == "auto" else arguments.size(name, value, 4096), "auto"),
    "fetch_ahead": (arguments.size, "128MiB"),
    "fetch_concurrency": (_count(1, 1024), 64),
    "fetch_timeout": (_seconds, 30.0),
    "fetch_retries": (lambda name, value: value if value == "auto" else _count(0, 10**6)(name, value), "auto"),
    "fastokens": (_on_or_off, True),
}


@dataclasses.dataclass(frozen=True, init=False)
class Config:
    """Settings for a loader's I/O, memory and cache. None of them changes the batches.

        Loader("tokens/", seq_len=2048, batch_size=32, config=Config(backend="mmap", ring_size="128MiB"))

    A setting that you leave out comes from the environment variable `PLAST_URING_<NAME>`, else from the TOML file, else
    from its default. A size is a number of bytes, or text such as "64MiB". docs/configuration.md is the full guide.

    Args:
        backend: How files are read: "uring" (io_uring) or "mmap". The default, "auto", uses whichever is faster at the
            time. Where io_uring is blocked, it uses mmap and warns.
        direct: Whether io_uring bypasses the page cache, with O_DIRECT. The default, "auto", does so if the data is
            larger than half of the memory.
        verify: Whether reads are checked against the dataset's checksums. The default, "auto", checks data that has
            them. True also rejects data that has none.
        advice: The read-ahead hint for the kernel: "auto" (the default), "sequential", "random" or "none".
        ring_size: The size of the buffer that a loader reads ahead into; "64MiB" by default. The loader enlarges it for
            remote shards, and up to 8 times for a block shuffle unless you set it below the default.
        queue_depth: The reads that each reader thread has in flight; 256 by default.
        readers: The number of threads that read ahead, from 1 to 64. The default, "auto", starts with one, and adds
            more while your loop waits and cores are idle. Remote and compressed shards always have one.
        cache_dir: The folder for downloads, decoded shards and packing plans; `~/.cache/plast_uring` by default.
        cache_size: The most that this folder holds, not counting the plans; "32GiB" by default.
        fetch_size: The most that one request downloads of a remote shard. The default, "auto", is one block of the
            block shuffle, or a part of it if the block is over 4 MiB.
        fetch_ahead: How much of the remote shards is downloaded before it is needed; "128MiB" by default.
        fetch_concurrency: The requests that one loader has in flight; 64 by default.
        fetch_timeout: A request fails if the server sends less than 16 KiB in this many seconds; 30 by default.
        fetch_retries: How often a failed request is tried again, with growing pauses. The default, "auto", keeps trying
            for 16 minutes, and warns while it waits.
        fastokens: Whether the fastokens library may encode text; True by default. False leaves all text to
            `tokenizers`, which is slower.
        file: The path of a TOML file with these names as its keys. By default it is `PLAST_URING_CONFIG`, if set.
    """

    backend: str
    direct: bool | str
    verify: bool | str
    advice: str
    ring_size: int
    queue_depth: int
    readers: int | str
    cache_dir: str
    cache_size: int
    fetch_size: int | str
    fetch_ahead: int
    fetch_concurrency: int
    fetch_timeout: float
    fetch_retries: int | str
    fastokens: bool

    def __init__(
        self,
        *,
        backend: str | None = None,
        direct: bool | str | None = None,
        verify: bool | str | None = None,
        advice: str | None = None,
        ring_size: int | str | None = None,
        queue_depth: int | None = None,
        readers: int | str | None = None,
        cache_dir: arguments.PathLike | None = None,
        cache_size: int | str | None = None,
        fetch_size: int | str | None = None,
        fetch_ahead: int | str | None = None,
        fetch_concurrency: int | None = None,
        fetch_timeout: float | None = None,
        fetch_retries: int | str | None = None,
        fastokens: bool | str | None = None,
        file: arguments.PathLike | None = None,
    ) -> None:
        given = dict(locals())
        if file is None:
            file = os.environ.get(f"{_PREFIX}CONFIG") or None
        stored = {} if file is None else _read_file(arguments.path("config", file))
        for name, (check, default) in _SETTINGS.items():
            variable = _PREFIX + name.upper()
            if given[name] is not None:
                value = check(name, given[name])
            elif os.environ.get(variable):
                value = check(variable, os.environ[variable].strip())
            else:
                value = check(name, stored.get(name, default))
            object.__setattr__(self, name, value)


def read_toml(path: str, what: str) -> dict[str, Any]:
    with trying_to(f"read {what} {path}"), open(path, "rb") as file:
        content = file.read()
    try:
        return tomllib.loads(charsets.decode(content))
    except ValueError as error:
        raise ArgumentError(f'{path} is not valid TOML: {error}. A line looks like: name = "text"') from None


def _read_file(path: str) -> dict[str, Any]:
    table = read_toml(path, "the config file")
    for name, value in table.items():
        check, _ = _SETTINGS[arguments.choice(f"a key in {path}", name, _SETTINGS)]
        check(f"{name} in {path}", value)
    return table


def resolve(config: Config | arguments.PathLike | None, backend: str | None) -> Config:
    """Combine a loader's `config` and `backend` arguments into one `Config`."""
    if not isinstance(config, Config):
        return Config(backend=backend, file=config)
    return config if backend is None else dataclasses.replace(config, backend=backend)
