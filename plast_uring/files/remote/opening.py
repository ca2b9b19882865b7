"""From what the user names, and `storage_options`, to trees and to the URLs in them."""

import collections
import contextlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from ...config import Config
from ...errors import ArgumentError, ArgumentTypeError
from ..cache import Cache
from . import urls
from .answers import Answers
from .store import Store
from .tree import Tree, Url

StorageOptions = Mapping[str, Any] | Any  # or an fsspec filesystem
_WORTH_A_LISTING = 8  # files that are named in one folder


def _is_filesystem(value: Any) -> bool:
    return "fsspec" in sys.modules and isinstance(value, sys.modules["fsspec"].AbstractFileSystem)


def _protocols(fs: Any) -> tuple[str, ...]:
    return (fs.protocol,) if isinstance(fs.protocol, str) else tuple(fs.protocol)


def _has_filesystem(item: Any) -> bool:
    """Whether an object carries its own filesystem, as fsspec's `OpenFile` and a `UPath` do."""
    return _is_filesystem(getattr(item, "fs", None)) and isinstance(getattr(item, "path", None), str)


def is_remote(item: Any) -> bool:
    return _has_filesystem(item) or (urls.is_url(item) and not item.startswith("file://"))


class Opener:
    """Opens the URLs of one call. Those with the same origin share a tree. `anew` ignores cached listings."""

    def __init__(self, options: StorageOptions | None, config: Config | None = None, anew: bool = False) -> None:
        if not (options is None or isinstance(options, Mapping) or _is_filesystem(options)):
            raise ArgumentTypeError(f"storage_options must be a dict or a filesystem, not {type(options).__name__}")
        self._options: Any = {} if options is None else options
        self._config = config
        self._anew = anew
        self._trees: dict[str, tuple[Tree, Any]] = {}

    def takes(self, item: Any) -> bool:
        """With a filesystem for `storage_options`, a path without a scheme lies on it."""
        return is_remote(item) or (_is_filesystem(self._options) and isinstance(item, str) and not urls.is_url(item))

    def address(self, name: str, item: Any) -> Url:
        """The URL without its credentials. From here on it can be used as a path."""
        options = self._options
        if _has_filesystem(item):
            options, item = item.fs, item.path
        if not urls.is_url(item):
            item = f"{_protocols(options)[0]}://{item}"
        first = next(link for link in item.split("::") if "://" in link) if "::" in item.partition("[")[0] else item
        parts = urls.split(first)
        if parts.address.partition("://")[2].strip("/") or parts.scheme in urls.WEB:
            parts = parts._replace(address=parts.address.rstrip("/"))
        if _is_filesystem(options):
            options = options if parts.scheme in _protocols(options) else {}
        elif first is item and options and all(map(_is_for_scheme, options.items())):
            options = options.get(parts.scheme, options.get("https", {}) if parts.scheme == "http" else {})
        origin = _origin(name, parts)
        way: tuple[Any, ...] = (
            item.replace(first, "", 1),
            parts.login,
            id(options) if _is_filesystem(options) else None,
        )
        if origin.endswith("://") and not _is_filesystem(options):
            way += (_server_in(first),)
        if origin not in self._trees:
            config = self._config = self._config or Config()
            cache = Cache(config.cache_dir, config.cache_size)
            answers = Answers(cache, self._anew)
            store = _store(origin, config, item, options, answers)
            self._trees[origin] = Tree(store, cache, answers), way
        tree, known_way = self._trees[origin]
        if way != known_way:
            raise ArgumentError(
                f"{name} reaches {origin} in two ways, such as with different logins. Use the same for all URLs, or "
                "open them separately."
            )
        bare = first.replace(f"{parts.login}@", "", 1) if parts.login else first
        spelled = bare.partition("#")[0].partition("?")[0].split("/", 3)[3:]
        tree.store.admit(parts, f"/{spelled[0]}".rstrip("/") if spelled else "")
        return Url(parts.address, tree)

    def addresses(self, name: str, items: Sequence[Any]) -> list[Any]:
        """The items, with addresses in place of those that are remote. Neighbours are looked up together."""
        found = [self.address(name, item) if self.takes(item) else item for item in items]
        by_folder = collections.defaultdict(list)
        for url in found:
            if isinstance(url, Url) and not urls.glob_pattern(url) and url not in self._trees:
                by_folder[url.tree, url.rpartition("/")[0]].append(str(url))
        for (tree, folder), own in by_folder.items():
            if len(own) >= _WORTH_A_LISTING and tree.store.lists_versions:
                tree.listing(folder)
            tree.look_at(own)
        return found


def _is_for_scheme(option: tuple[str, Any]) -> bool:
    import fsspec

    name, value = option
    return name in (*fsspec.available_protocols(), "hf") and (isinstance(value, Mapping) or _is_filesystem(value))


def _server_in(url: str) -> Any:
    """What fsspec takes from the URL to make its filesystem, such as the host of `sftp://`."""
    import fsspec

    with contextlib.suppress(ImportError, ValueError):  # the store explains these
        return fsspec.get_filesystem_class(url.partition(":")[0])._get_kwargs_from_urls(url)


def _is_hub(url: str) -> bool:
    return url.startswith("hf://")


def _origin(name: str, parts: urls.Parts) -> str:
    if _is_hub(parts.address):
        from .hub import origin_in

        return origin_in(parts.address)
    if parts.scheme not in (*urls.WEB, "s3", "s3a"):
        return f"{parts.scheme}://"
    host = parts.address.partition("://")[2].partition("/")[0]
    if not host or "*" in host:
        raise ArgumentError(f"{name} is a {parts.scheme}:// URL that names no single host or bucket. Check it.")
    return f"{parts.scheme}://{host}"


def _store(origin: str, config: Config, whole_url: str, options: Any, answers: Answers) -> Store:
    scheme, fs = origin.partition(":")[0], options if _is_filesystem(options) else None
    plain = fs.storage_options if fs else options
    chained = "::" in whole_url.partition("[")[0]
    if _is_hub(origin):
        from .hub import HubStore

        hub = HubStore(origin, config, plain)
        hub.commit = hub.commit or answers.get(["commit", hub.identity(origin), hub.revision], hub.resolve)
        return hub
    if scheme in urls.WEB and not chained:
        from .web import WebStore, headers_in

        if (headers := headers_in(plain)) is not None:
            return WebStore(origin, config, headers)
        if any(urls.split(whole_url)[1:]):
            raise ArgumentError(f"a URL of {origin} with a login or a query takes only headers in storage_options.")
    if scheme in ("s3", "s3a") and not chained and (fs is None or hasattr(fs, "call_s3")):
        from .s3 import S3Store

        if urls.split(whole_url).login:
            raise ArgumentError(f"{origin} takes no login in its URL. Pass key and secret in storage_options.")
        return S3Store(origin, config, fs or origin, {} if fs else options)
    from .generic import GenericStore

    return GenericStore(origin, config, fs or whole_url, {} if fs else options)
