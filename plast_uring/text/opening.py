"""Opening a file of a corpus: as it is stored, or as the UTF-8 text in it."""

import codecs
import io
import os
import resource
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from .. import charsets
from ..errors import DataError
from ..files import File, remote, signatures
from ..files.finder import names
from ..files.remote import Object, ObjectReader
from .base import BATCH_BYTES, BLANK

HEAD_BYTES = 64 * 1024  # what `peek` shows of a new stream
COMPRESSED_SUFFIX = names.COMPRESSED_SUFFIX
_FORMATS = {
    "json": ".json .jsonl .ndjson",
    "csv": ".csv .tsv .tab",
    "text": ".txt .text .md .markdown .rst",
    "parquet": ".parquet",
    "arrow": ".arrow .feather",
    "tar": ".tar .tgz",
}
_BY_SUFFIX = {suffix: name for name, suffixes in _FORMATS.items() for suffix in suffixes.split()}
_STEP_BYTES = 32 * 1024  # the libraries make longer output in parts, and copy those to join them
_MAGIC_BYTES = 10  # less than the smallest compressed file has
_open_files: weakref.WeakSet[io.FileIO] = weakref.WeakSet()

# Undecodable input becomes invalid UTF-8, which the readers report with its row.
codecs.register_error("plast_uring", lambda error: ("\udcff", getattr(error, "end", 0)))


class _Reopened(io.RawIOBase):
    """A file that holds a descriptor only during a read. Its reader checks that it has stayed the same."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._place = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._place = offset + (os.path.getsize(self._path) if whence == os.SEEK_END else self._place * whence)
        return self._place

    def readinto(self, out: Any) -> int:
        with io.FileIO(self._path) as file:
            count = os.preadv(file.fileno(), [out], self._place)
        self._place += count
        return count


def format_by_name(path: str) -> str | None:
    return _BY_SUFFIX.get(names.stem_and_suffix(path)[1])


def open_stored(path: str) -> io.BufferedReader:
    """Every read of a corpus goes through here."""
    if remote.is_url(path) and isinstance(known := File.at(path).status, Object):
        whole = not path.endswith((".parquet", ".pq"))  # what follows one column is not wanted
        return io.BufferedReader(ObjectReader(known, read_ahead=whole), HEAD_BYTES)
    # A TextStream may be reading many files at once. We hold at most a quarter of `ulimit -n` open, and reopen others.
    if len(_open_files) >= resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4:
        return io.BufferedReader(_Reopened(path), HEAD_BYTES)
    _open_files.add(file := io.FileIO(path))
    return io.BufferedReader(file, HEAD_BYTES)


class TextReader(NamedTuple):
    reader: io.BufferedReader  # gives UTF-8, with the byte-order mark if there is one: places count it
    unpacked: io.BufferedReader  # what `reader` draws on, before it is recoded
    stored: io.BufferedReader
    stored_bytes: int
    compression: str | None
    encoding: str

    def fraction(self) -> float:
        return self.stored.tell() / max(1, self.stored_bytes)

    def in_memory(self) -> "TextReader":
        """The same text, which can be read once the stream that holds it has gone on."""
        return self._replace(reader=buffered(iter([self.reader.read()])))

    def head(self) -> str:
        """The start of the text, without a byte-order mark and blank space."""
        return charsets.decode(self.reader.peek(), charsets.UTF8, "replace").lstrip(BLANK)


@contextmanager
def open_text(path: str, encoding: str | None) -> Iterator[TextReader]:
    """Open a file as UTF-8 text, decompressing and recoding as needed. A byte-order mark overrides `encoding`."""
    with open_stored(path) as stored:
        size = stored.seek(0, os.SEEK_END)
        stored.seek(0)
        yield text_in(stored, size, path, encoding)


def text_in(stored: io.BufferedReader, size: int, path: str, encoding: str | None) -> TextReader:
    """Like `open_text`, for a file that is open already or for a member of an archive."""
    compression = signatures.compression_of(stored.peek())
    if not compression and size < _MAGIC_BYTES and COMPRESSED_SUFFIX.search(path):
        raise DataError(f"{path} is cut off: it has only {size} bytes. Download or write it again.")
    unpacked = buffered(_unpack(stored, compression, path)) if compression else stored
    encoding = charsets.codec_of(unpacked.peek(), encoding).name.removesuffix("-sig")
    reader = unpacked if encoding == "utf-8" else buffered(_recode(unpacked, encoding, path))
    return TextReader(reader, unpacked, stored, size, compression, encoding)


def _decompressor(compression: str) -> Any:
    if compression == "gzip":
        from isal import igzip_lib

        return igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_GZIP)
    if compression == "zstd":
        zstd = zstd_module()
        window = zstd.DecompressionParameter.window_log_max  # `zstd --long` goes past the default limit
        return zstd.ZstdDecompressor(options={window: window.bounds()[1]})
    if compression == "bz2":
        import bz2

        return bz2.BZ2Decompressor()
    import lzma

    return lzma.LZMADecompressor(lzma.FORMAT_XZ)


def zstd_module() -> Any:
    import importlib
    import sys

    return importlib.import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")


def _unpack(stored: io.BufferedReader, compression: str, path: str) -> Iterator[bytes]:
    """All members of a file. `bz2.open` and `lzma.open` would take a damaged later member for the file's end."""
    data = b""
    while data or (data := stored.read(HEAD_BYTES)):
        if not (data := data.lstrip(b"\0")):  # padding between members
            continue
        decompressor = _decompressor(compression)
        while not decompressor.eof:
            ended = decompressor.needs_input and not data and not (data := stored.read(HEAD_BYTES))
            try:
                text = decompressor.decompress(data, _STEP_BYTES)
            except MemoryError:
                raise
            except Exception as error:  # each library has a type of its own
                raise DataError(f"{path} is damaged ({compression}: {error}). Download or write it again.") from None
            if ended and not text and not decompressor.eof:
                raise DataError(f"{path} is cut off: its {compression} data has no end. Download or write it again.")
            data = b""
            yield text
        data = decompressor.unused_data


def _recode(reader: io.BufferedReader, encoding: str, path: str) -> Iterator[bytes]:
    try:
        for text in codecs.iterdecode(iter(lambda: reader.read(BATCH_BYTES), b""), encoding, "plast_uring"):
            yield text.encode(errors="surrogatepass")
    except UnicodeError as error:
        raise DataError(f"cannot read {path} as {encoding}: {error}. Pass another encoding.") from None


class _Chunks(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._held = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, out: Any) -> int:
        """Fills all of `out`, so that what `peek` shows does not depend on the library that unpacks."""
        filled = 0
        while filled < len(out) and (held := self._held or memoryview(next(self._chunks, b""))):
            count = min(len(held), len(out) - filled)
            out[filled : filled + count] = held[:count]
            self._held, filled = held[count:], filled + count
        return filled


def buffered(chunks: Iterator[bytes]) -> io.BufferedReader:
    return io.BufferedReader(_Chunks(chunks), HEAD_BYTES)
