"""Writing a dataset to a URL: it is made in a local folder, and then uploaded with its manifest last.

The folder starts with the manifest that the URL has, so a job treats it like the dataset itself. It lasts until the
upload is complete, so a job that is run again goes on where it stopped.
"""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import ArgumentError, ExistsError, trying_to
from ..files import Folder, cache, remote
from ..formats.native import manifest
from ..formats.native import reader as native
from . import output

VERSION = 1
_BEGAN_WITH = "began-with"  # the manifest that the URL had then, or nothing


def destination(out: Any, storage_options: remote.StorageOptions | None) -> tuple[remote.Url, remote.Tree]:
    """The URL without its credentials, and what is there at this moment."""
    url = remote.Opener(storage_options, anew=True).address("out", out)
    if url.startswith(("http://", "https://")) or remote.urls.glob_pattern(url):
        raise ArgumentError(f"cannot write to {url}. Name a folder in a store, such as s3://bucket/tokens.")
    return url, url.tree


@contextlib.contextmanager
def staged(out: Any, storage_options: remote.StorageOptions | None, overwrite: bool) -> Iterator[tuple[Path, str]]:
    """A folder to write into, and the URL without its credentials."""
    url, tree = destination(out, storage_options)
    store = tree.store
    home = Path(store.config.cache_dir, f"uploads-v{VERSION}", cache.key(store.identity(url), store.origin))
    folder = home / "dataset"
    with _claimed(home, url):
        began_with, names = _stored_manifest(url), url.tree.names(url)
        with trying_to(f"write to {home}"):
            earlier = (home / _BEGAN_WITH).read_bytes() if (home / _BEGAN_WITH).exists() else None
            uploading = any(folder.glob("*.bin")) and began_with in (earlier, b"")
            if not uploading and not began_with and not overwrite:
                for name in filter(output.is_data_file, sorted(names)):
                    raise output.exists(url, f"it has {name}")
            if not uploading and earlier != began_with:
                _begin(url, folder, names)
                output.write_whole(home / _BEGAN_WITH, [began_with])
        try:
            yield folder, str(url)
        except ExistsError as error:
            raise ExistsError(str(error).replace(str(folder), url)) from None
        if shards := sorted(path for path in folder.iterdir() if path.suffix in (".bin", ".idx")):
            url, _ = destination(out, storage_options)
            if _stored_manifest(url) not in (began_with, b""):
                raise ExistsError(f"another job has written to {url} meanwhile. Run this one again.")
            _upload(url, folder, shards)
        shutil.rmtree(home, ignore_errors=True)


@contextlib.contextmanager
def _claimed(home: Path, url: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        with trying_to(f"write to {home}"):
            home.mkdir(parents=True, exist_ok=True)
            try:
                fcntl.flock(stack.enter_context(open(f"{home}.lock", "ab")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ExistsError(f"another job is writing to {url}. Wait for it, or choose another URL.") from None
        yield


def _stored_manifest(url: remote.Url) -> bytes:
    there = manifest.NAME in url.tree.names(url)
    return Folder.at(url).file(manifest.NAME).read() if there else b""


def _begin(url: str, folder: Path, names: list[str]) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for name in {manifest.NAME, manifest.REPORT}.intersection(names) if manifest.NAME in names else ():
        file = Folder.at(url).file(name)
        (folder / name).write_bytes(file.read(0, file.size))
        if isinstance(file.status, remote.Object) and (modified_s := file.status.entry.modified_s):
            os.utime(folder / name, (modified_s + 1, modified_s + 1))


def _upload(url: remote.Url, folder: Path, shards: list[Path]) -> None:
    tree, wanted = url.tree, set(manifest.read(str(folder)).files())
    there = {name for name in tree.names(url) if native.is_own_file(name)}
    files = [folder / name for name in sorted(wanted) if (folder / name).exists()]
    if lost := wanted - there - {path.name for path in files}:
        raise ExistsError(f"{url} has lost {min(lost)}. Write the whole dataset again, with overwrite=True.")
    gone = sorted(there - wanted - {manifest.NAME, native.TOKENIZER_FILE})
    if manifest.NAME in there and (gone or any(path.name in there for path in shards)):
        gone.insert(0, manifest.NAME)  # so that nobody opens a mixture of the two
    tree.store.write(url, gone, files, folder / manifest.NAME)
