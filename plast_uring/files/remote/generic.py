"""Any filesystem that fsspec has."""

import contextlib
import datetime
import os
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import fsspec

from ...config import Config
from ...errors import ArgumentError, DependencyError, PlastError
from . import urls
from .retrying import Failure, refusal
from .store import FOLDER, UNSEEN, Entry, Listing, Range, Store, nonce

T = TypeVar("T")
_TIMES = ("mtime", "LastModified", "last_modified", "updated", "modificationTime", "modify", "created")
# Google's ETag also changes with a file's metadata, so its generation comes first.
_VERSIONS = ("generation", "ETag", "etag", "md5Hash", "sha", "xet_hash", "blob_id", "CRC")
_PLACES = ("endpoint_url", "endpoint", "host", "port", "account_name", "base_url", "path", "fo", "org", "repo", "sha")
_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}
_EXTRAS = {"s3fs": "s3", "gcsfs": "gcs", "adlfs": "azure"}
_UPLOADS = 4


class GenericStore(Store):
    """`source` is the user's filesystem, or the URL with its credentials from which to make one."""

    def __init__(self, origin: str, config: Config, source: Any, options: Mapping[str, Any]) -> None:
        super().__init__(origin, config)
        self._source = source
        self._options = dict(options)
        self.in_process = origin == "memory://" or (isinstance(source, str) and "::memory://" in source)

    @property
    def fs(self) -> Any:
        return self.own("fs", self._connect)

    def identity(self, url: str) -> Any:
        chain = map(urls.split, self._source.split("::")[1:] if isinstance(self._source, str) else ())
        return [url, [[link.address, urls.without_signature(link.query)] for link in chain], _places(self.fs)]

    def probe(self, url: str) -> Entry | None:
        found = self.call(f"open {url}", lambda: self._info(url))
        return found if isinstance(found, Entry) else None

    def listing(self, folder: str, deep: bool) -> Listing | None:
        return self.call(f"list {folder}", lambda: self._listing(folder, deep))

    def read(self, url: str, entry: Entry, wanted: Range) -> tuple[Iterator[bytes], Entry]:
        """fsspec has no conditional read, so the file is looked at afterwards."""
        start, stop = wanted[:2]
        with self.translating():
            content, seen = self.fs.cat_file(self.key(url), start=start, end=stop), self._info(url)
            if isinstance(seen, Entry) and seen[:2] != entry[:2]:  # a listing may spell the version in another way
                folder, _, name = url.rpartition("/")
                seen = listed if isinstance(listed := self._listing(folder, False).get(name), Entry) else seen
        if not isinstance(seen, Entry):
            raise Failure("it is not there", 404)
        if len(content) == entry.size:
            content = content[start:stop] if stop - start < entry.size else content
        if len(content) != stop - start and seen.size == entry.size:
            raise Failure("the reply was cut off")
        return iter([content]), seen

    def write(self, folder: str, first_remove: Sequence[str], files: Sequence[Path], last: Path | None) -> None:
        def remove(name: str) -> None:
            with contextlib.suppress(FileNotFoundError):
                self.fs.rm_file(self.key(f"{folder}/{name}"))

        def put(path: Path) -> None:
            url = f"{folder}/{path.name}"
            self.call(f"write {url}", lambda: self.fs.put_file(str(path), self.key(url)))
            if (stored := self.probe(url)) is None or stored.size != path.stat().st_size:
                self.attempt(f"write {url}", _lost)

        self.make_folder(folder)
        for name in first_remove:
            self.call(f"remove {folder}/{name}", lambda: remove(name))  # noqa: B023
        with ThreadPoolExecutor(_UPLOADS) as threads:
            list(threads.map(put, files))
        if last is not None:
            put(last)

    def make_folder(self, folder: str) -> None:
        self.call(f"write to {folder}", lambda: self.fs.makedirs(self.key(folder), exist_ok=True))

    def key(self, url: str) -> str:
        return str(self.fs._strip_protocol(url))

    def call(self, action: str, function: Callable[[], T]) -> T:
        def request() -> T:
            with self.translating():
                return function()

        return self.attempt(action, request)

    @contextlib.contextmanager
    def translating(self) -> Iterator[None]:
        try:
            yield
        except (PlastError, Failure, MemoryError):
            raise
        except Exception as error:
            raise self.failure(error) from None

    def failure(self, error: Exception) -> Failure:
        for cause in (error, error.__cause__):
            for status in (getattr(cause, name, None) for name in ("status", "status_code", "code")):
                if isinstance(status, int) and status >= 400:
                    return refusal(status, getattr(cause, "headers", None) or {})
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            return Failure("it is not there", 404)
        if isinstance(error, PermissionError) or str(error).startswith("Forbidden"):  # gcsfs raises a plain OSError
            return Failure("access is denied", 403)
        lasting = isinstance(error, ValueError | TypeError | LookupError | AttributeError | NotImplementedError)
        return Failure(f"its filesystem raised {type(error).__name__}", 400 if lasting else 0)

    def _connect(self) -> Any:
        if not isinstance(self._source, str):
            self._source.invalidate_cache()
            forked = getattr(self._source, "async_impl", False) and self._source._pid != os.getpid()
            return pickle.loads(pickle.dumps(self._source)) if forked else self._source
        scheme = self.origin.partition(":")[0]
        try:
            return fsspec.core.url_to_fs(self._source, **self._options)[0]
        except ImportError as error:
            package = _PACKAGES.get(scheme)
            remedy = f"Run `pip install {package}`, or `pip install '.[{_EXTRAS.get(package or '')}]'` in the checkout."
            raise DependencyError(
                f"{scheme}:// needs a library that is not installed. {remedy if package else error}"
            ) from None
        except (ValueError, TypeError) as error:
            known = scheme in fsspec.available_protocols()
            reason = (
                f"it raised {type(error).__name__}. Check storage_options"
                if known
                else "fsspec does not know that scheme"
            )
            raise ArgumentError(f"cannot make a filesystem for {scheme}://: {reason}.") from None

    def _info(self, url: str) -> Entry | str | None:
        self.fs.invalidate_cache(self.key(url.rpartition("/")[0]))
        try:
            return _entry(self.fs.info(self.key(url)))
        except (FileNotFoundError, NotADirectoryError) as error:
            if error.__cause__ is not None and self.failure(error).status not in (403, 404):
                raise
            return None

    def _listing(self, folder: str, deep: bool) -> Listing:
        self.fs.invalidate_cache()
        key = self.key(folder).rstrip("/")
        try:
            items = self.fs.find(key, detail=True).values() if deep else self.fs.ls(key, detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        prefix = f"{key}/".lstrip("/")
        named = ((item["name"].strip("/"), item) for item in items)
        return {name[len(prefix) :]: _entry(item) for name, item in named if name.startswith(prefix) and name}


def _lost() -> None:
    raise Failure("the upload was incomplete", 409)


def _entry(info: Mapping[str, Any]) -> Entry | str:
    if info["type"] == "directory":
        return FOLDER
    if info.get("size") is None:
        return UNSEEN
    time = next((info[name] for name in _TIMES if info.get(name)), "")
    time = time.timestamp() if isinstance(time, datetime.datetime) else time
    version = str(next((info[name] for name in _VERSIONS if info.get(name)), time)).strip('"')
    return Entry(int(info["size"]), version, time if isinstance(time, float) else 0.0, "" if version else nonce())


def _places(fs: Any) -> list[Any]:
    """The options that say where a filesystem's data is."""
    options = {**fs.storage_options, **(fs.storage_options.get("client_kwargs") or {})}
    values = [str(options[name]) for name in _PLACES if isinstance(options.get(name), str | int)]
    values += [value for value in fs.storage_args[:1] if isinstance(value, str)]
    inner = _places(fs.fs) if isinstance(getattr(fs, "fs", None), fsspec.AbstractFileSystem) else []
    return [type(fs).__name__, *(urls.split(value).address if urls.is_url(value) else value for value in values), inner]
