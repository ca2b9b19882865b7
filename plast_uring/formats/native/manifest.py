"""`manifest.json`, which describes a dataset in our format. docs/formats.md lists its keys."""

import dataclasses
import json
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import xxhash

from ...errors import DataError, trying_to
from ...files import File, Folder, remote

NAME = "manifest.json"
REPORT = "bad_rows.jsonl"
FORMAT = "plast_uring"
VERSION = 2  # written only for data with loss masks, so that a release which would ignore them refuses it
MAX_ID = {"uint16": 2**16 - 1, "uint32": 2**31 - 1}  # Megatron reads the wide form as signed
TOKENS, INDEX, MASK, CHECKSUMS, ORIGINS = ".bin", ".idx", ".mask", ".crc", ".origins"
# The one list of a shard's files: each suffix, with the field of `ShardEntry` that has the file's checksum.
# The order is part of the format (see sidecar.py), so new kinds go just before CHECKSUMS, which covers those
# before it. Only the first two are always there.
SHARD_FILES = {TOKENS: "xxh3", INDEX: "index_xxh3", MASK: "mask_xxh3", CHECKSUMS: "crc_xxh3", ORIGINS: "origins_xxh3"}
CHECKED_FILES = list(SHARD_FILES)[: list(SHARD_FILES).index(CHECKSUMS)]
CHECKSUM = "manifest_xxh3"
NO_TOKENIZER = {"file": None, "sha256": None, "vocabulary_sha256": None}  # its keys say which one a dataset has
_MAX_COUNT = 2**58  # of tokens or documents, so that their bytes fit 64 bits


@dataclass(frozen=True)
class ShardEntry:
    name: str  # without a suffix
    tokens: int
    documents: int
    xxh3: str
    index_xxh3: str
    mask_xxh3: str | None = None
    crc_xxh3: str | None = None
    origins_xxh3: str | None = None

    def files(self) -> dict[str, str]:
        """The name of each of its files, with its checksum. It lacks a file whose checksum is None."""
        checksums = {self.name + suffix: getattr(self, key) for suffix, key in SHARD_FILES.items()}
        return {name: checksum for name, checksum in checksums.items() if checksum is not None}


@dataclass(frozen=True)
class Manifest:
    dtype: str
    highest_id: int
    bos: int | None
    eos: int | None
    tokenizer: dict[str, Any]
    job: dict[str, Any]  # the inputs and settings, to recognise a finished job when it is run again
    empty_documents: int
    shards: list[ShardEntry]
    bad_rows: int = 0  # that were skipped; REPORT lists them
    boundaries: bool = True  # False if converted from data without documents: the .idx entries are arbitrary cuts

    @property
    def has_masks(self) -> bool:
        """Either all shards have a mask, or none has."""
        return any(shard.mask_xxh3 for shard in self.shards)

    def encode(self) -> bytes:
        content = dataclasses.asdict(self)
        content["shards"] = [{k: v for k, v in shard.items() if v is not None} for shard in content["shards"]]
        if self.boundaries:
            del content["boundaries"]
        totals = {key: sum(shard[key] for shard in content["shards"]) for key in ("tokens", "documents")}
        version = VERSION if self.has_masks else 1
        text = json.dumps({"format": FORMAT, "version": version, **totals, **content}, indent=1)
        body = text.removesuffix("\n}").encode() + b",\n "
        return body + _ending(body)

    def files(self) -> list[str]:
        """The names of all that belongs to the dataset, apart from the manifest."""
        names = [name for shard in self.shards for name in shard.files()]
        names += [REPORT] if self.bad_rows else []
        return names + ([self.tokenizer["file"]] if self.tokenizer["file"] else [])


class Columns(NamedTuple):
    """The fields of all of a manifest's `ShardEntry`s."""

    names: list[str]
    tokens: list[int]
    documents: list[int]
    xxh3: list[str]
    index_xxh3: list[str]
    mask_xxh3: list[str | None]
    crc_xxh3: list[str | None]
    origins_xxh3: list[str | None]

    @staticmethod
    def of(entries: list[ShardEntry]) -> "Columns":
        return Columns(*map(list, zip(*map(dataclasses.astuple, entries), strict=True)))


def read(folder: str | Folder) -> Manifest:
    content, columns = read_apart(folder)
    return dataclasses.replace(content, shards=list(map(ShardEntry, *columns)))


def read_apart(folder: str | Folder) -> tuple[Manifest, Columns]:
    """The manifest with an empty list of shards, and the shards as columns, which is faster for very many."""
    path = (Folder.at(folder) if isinstance(folder, str) else folder) / NAME
    if remote.is_url(path):
        text = File.at(path).read()
    else:
        with trying_to(f"read {path}"), open(path, "rb") as file:
            text = file.read()
    try:
        content = json.loads(text)
        if not isinstance(content, dict) or content.get("format") != FORMAT:
            raise DataError(
                f"{path} was not written by plast_uring. Pass format=, such as 'raw' for headerless token files."
            )
        if _number(content, "version", 1) > VERSION:
            raise DataError(
                f"{path} has format version {content['version']}, and this release reads up to {VERSION}. "
                "Upgrade plast_uring."
            )
        _check_unchanged(path, text, content)
        return _parse(content)
    except DataError:
        raise
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise DataError(f"{path} is damaged: {reason}. Restore it, or pretokenize again with overwrite.") from None


def _ending(body: bytes | memoryview) -> bytes:
    return f'"{CHECKSUM}": "{xxhash.xxh3_64_hexdigest(body)}"\n}}\n'.encode()


def _check_unchanged(path: str, text: bytes, content: dict[str, Any]) -> None:
    """Sizes do not show that two names were swapped, or that an id has changed. The checksum does."""
    if CHECKSUM not in content:  # written by hand, unless it is the key's name that is damaged
        known = {"format", "version", "tokens", "documents", *(field.name for field in dataclasses.fields(Manifest))}
        if unknown := content.keys() - known:
            raise ValueError(f"it has the unknown key {min(unknown)!r}")
        return
    at = text.rfind(f'"{CHECKSUM}"'.encode())
    if text[at:] != _ending(memoryview(text)[:at]):
        raise DataError(
            f"{path} is damaged or was edited: it does not match its checksum. Restore it. If you meant the change, "
            f"remove the key {CHECKSUM!r}, and run `plast-uring verify`."
        )


def _parse(content: dict[str, Any]) -> tuple[Manifest, Columns]:
    dtype = _typed(content, "dtype", str)
    if dtype not in MAX_ID:
        raise ValueError(f"dtype is {dtype!r}")
    highest_id = _number(content, "highest_id", 0, MAX_ID[dtype])
    bos, eos = (None if content[key] is None else _number(content, key, 0, highest_id) for key in ("bos", "eos"))
    entries = _typed(content, "shards", list)
    shards = Columns(
        _file_names(entries, "name"),
        _column(entries, "tokens", int),
        _column(entries, "documents", int),
        _column(entries, "xxh3", str),
        _column(entries, "index_xxh3", str),
        _column(entries, "mask_xxh3", str) if content["version"] > 1 else [None] * len(entries),
        _optional_column(entries, "crc_xxh3", str),
        _optional_column(entries, "origins_xxh3", str),
    )
    for key in SHARD_FILES.values() if any(shards.crc_xxh3) else ():  # each is the salt of a file's block checksums
        digests = list(filter(None, getattr(shards, key)))
        if set(map(len, digests)) - {16} or len(bytes.fromhex("".join(digests))) != 8 * len(digests):
            raise ValueError(f"{key} is not 16 hexadecimal digits")
    if len(set(shards.names)) < len(entries):
        raise ValueError("a shard is listed twice")
    for key, counts in (("tokens", shards.tokens), ("documents", shards.documents)):
        if sum(counts) != _number(content, key, 1, _MAX_COUNT):
            raise ValueError(f"the shards' {key} do not add up to {content[key]}")
        if min(counts) < 1:
            raise ValueError(f"a shard has {min(counts)} {key}")
    tokenizer = _typed(content, "tokenizer", dict)
    if tokenizer["vocabulary_sha256"] is not None:
        _typed(tokenizer, "vocabulary_sha256", str)
    if tokenizer["file"] is not None:
        _file_names([tokenizer], "file")
    job = _typed(content, "job", dict)
    empty, bad = _number(content, "empty_documents", 0), _number({"bad_rows": 0} | content, "bad_rows", 0)
    boundaries = _typed({"boundaries": True} | content, "boundaries", bool)
    return Manifest(dtype, highest_id, bos, eos, tokenizer, job, empty, [], bad, boundaries), shards


def _typed(table: dict[str, Any], key: str, kind: type) -> Any:
    if type(table[key]) is not kind:
        raise ValueError(f"{key} is not of type {kind.__name__}")
    return table[key]


def _number(table: dict[str, Any], key: str, low: int, high: int = 2**62) -> int:
    value: int = _typed(table, key, int)
    if not low <= value <= high:
        raise ValueError(f"{key} is {value}, outside {low} to {high}")
    return value


def _column(tables: list[Any], key: str, kind: type) -> list[Any]:
    values = list(map(itemgetter(key), tables))
    if set(map(type, values)) - {kind}:
        raise ValueError(f"{key} is not of type {kind.__name__}")
    return values


def _optional_column(tables: list[Any], key: str, kind: type) -> list[Any]:
    values = [table.get(key) for table in tables]
    if set(map(type, values)) - {kind, type(None)}:
        raise ValueError(f"{key} is not of type {kind.__name__}")
    return values


def _file_names(tables: list[Any], key: str) -> list[str]:
    names: list[str] = _column(tables, key, str)
    for name in names:
        if not name or name[0] == "." or "/" in name or not name.isprintable():
            raise ValueError(f"{name!r} is not the name of a file in the folder")
    return names
