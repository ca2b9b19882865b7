"""The names in a dataset's folder, and how what was written in a work folder gets them."""

import dataclasses
import itertools
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from ...errors import ArgumentError
from ...files.durable import write_whole
from ...files.publish import LocalDestination
from . import manifest
from .manifest import Manifest

TOKENIZER_FILE = "tokenizer.json"
_SHARD_FILE = re.compile(rf"shard_[0-9]{{5,}}({'|'.join(map(re.escape, manifest.SHARD_FILES))})")


def shard_name(number: int) -> str:
    return f"shard_{number:05d}"


def is_shard_file(name: str) -> bool:
    return _SHARD_FILE.fullmatch(name) is not None


def is_own_file(name: str) -> bool:
    """Whether a job writes a file of this name."""
    return name in (manifest.NAME, manifest.REPORT, TOKENIZER_FILE) or is_shard_file(name)


def leftovers(names: Iterable[str], wanted: Collection[str]) -> list[str]:
    """What an earlier dataset leaves. Its tokenizer stays, as that may be the user's own file."""
    return [name for name in names if name not in wanted and (is_shard_file(name) or name == manifest.REPORT)]


def stage(work: Path, content: Manifest, definition: bytes | None, base: Manifest | None = None) -> dict[str, str]:
    """Write the tokenizer and the manifest beside the drafts of the shards and the report. Gives each one's final name.

    `base` is the dataset that the shards are to follow.
    """
    if base and content.shards and base.has_masks != content.has_masks:
        raise ArgumentError(
            "a dataset cannot hold documents with loss masks and documents without. Write the new ones to a folder "
            "of their own, and join the two in a Mixture."
        )
    shards = list(base.shards if base else ())
    moves: dict[str, str] = {}
    taken = {shard.name for shard in shards}
    names = (name for name in map(shard_name, itertools.count()) if name not in taken)
    for draft, name in zip(content.shards, names, strict=False):
        shards.append(dataclasses.replace(draft, name=name))
        moves.update(zip(draft.files(), shards[-1].files(), strict=True))
    if definition is not None and not base:
        write_whole(work / TOKENIZER_FILE, [definition])
        moves[TOKENIZER_FILE] = TOKENIZER_FILE
    if content.bad_rows > (base.bad_rows if base else 0):
        moves[manifest.REPORT] = manifest.REPORT
    write_whole(work / manifest.NAME, [dataclasses.replace(content, shards=shards).encode()])
    return moves | {manifest.NAME: manifest.NAME}


def install(out: LocalDestination, content: Manifest, definition: bytes | None, base: Manifest | None = None) -> None:
    """Without `base`, the dataset replaces the one that is there."""
    moves = stage(out.work, content, definition, base)
    out.install(moves, [] if base else [manifest.NAME, *leftovers(out.names(), set(moves.values()))])
