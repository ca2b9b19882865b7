"""The output of a job: what may be in it already, and how a job goes on if it is a URL.

For a URL, the job runs in a local folder, which is then uploaded. The folder starts with a copy of the URL's manifest,
so `append` and `overwrite` see the existing dataset. It is kept until the upload is complete, so the job can resume.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from .. import arguments
from ..errors import ExistsError, trying_to
from ..files import publish
from ..files.durable import write_whole
from ..files.publish import LocalDestination, RemoteDestination
from ..files.remote import StorageOptions
from ..formats import native
from ..formats.native import manifest

_BEGAN_WITH = "began-with"  # the manifest that the URL had then, or nothing
_DATASET_SUFFIXES = (".bin", ".idx", ".npy", ".ds", ".mds")  # of anyone's datasets


def refuse_other_data(out: LocalDestination | RemoteDestination, definition: bytes | None = None) -> None:
    """Raise if a folder holds another dataset, or a file that a job with this tokenizer.json would replace."""
    for name in out.names():
        is_local_tokenizer = name == native.TOKENIZER_FILE and isinstance(out, LocalDestination)
        if is_local_tokenizer and definition in (None, out.read(name)):
            continue
        if native.is_own_file(name) or name.endswith(_DATASET_SUFFIXES):
            raise publish.exists(out.place, f"it has {name}")


@contextlib.contextmanager
def staged(
    out: arguments.PathLike, storage_options: StorageOptions | None, overwrite: bool
) -> Iterator[tuple[Path, str]]:
    """A folder to write into, and the URL without its credentials."""
    destination = RemoteDestination(out, storage_options)
    url, home = destination.place, destination.home
    folder = home / "dataset"
    with destination.claim():
        began_with = _stored_manifest(destination)
        with trying_to(f"write to {home}"):
            earlier = (home / _BEGAN_WITH).read_bytes() if (home / _BEGAN_WITH).exists() else None
            uploading = any(folder.glob(f"*{native.TOKENS}")) and began_with in (earlier, b"")
            if not uploading and not began_with and not overwrite:
                refuse_other_data(destination)
            if not uploading and earlier != began_with:
                _begin(destination, folder)
                write_whole(home / _BEGAN_WITH, [began_with])
        try:
            yield folder, url
        except ExistsError as error:
            raise ExistsError(str(error).replace(str(folder), url)) from None
        if any(map(native.is_shard_file, os.listdir(folder))):
            now = RemoteDestination(out, storage_options)
            if _stored_manifest(now) not in (began_with, b""):
                raise ExistsError(f"another job has written to {url} meanwhile. Run this one again.")
            _upload(folder, now)
        shutil.rmtree(home, ignore_errors=True)


def _stored_manifest(destination: RemoteDestination) -> bytes:
    return destination.read(manifest.NAME) if manifest.NAME in destination.names() else b""


def _begin(destination: RemoteDestination, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    names = destination.names()
    for name in {manifest.NAME, manifest.REPORT}.intersection(names) if manifest.NAME in names else ():
        (folder / name).write_bytes(destination.read(name))
        if modified_s := destination.modified_s(name):
            os.utime(folder / name, (modified_s + 1, modified_s + 1))


def _upload(folder: Path, destination: RemoteDestination) -> None:
    """After an append, the folder has only the new shards."""
    wanted, there = set(manifest.read(str(folder)).files()), destination.names()
    here = wanted.intersection(os.listdir(folder))
    if lost := wanted.difference(here, there):
        raise ExistsError(
            f"{destination.place} is missing {min(lost)}. Write the whole dataset again, with overwrite=True."
        )
    remove = native.leftovers(there, wanted)
    if manifest.NAME in there and (remove or any(map(native.is_shard_file, here.intersection(there)))):
        remove.insert(0, manifest.NAME)  # so that nobody can open a mix of old and new shards
    destination.upload([folder / name for name in (*sorted(here), manifest.NAME)], remove)
