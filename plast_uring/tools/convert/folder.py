"""The output folder of a conversion: what may be replaced in it, and putting the new files in place.

All is written in the work folder, and while that is there the output opens as unfinished.
"""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from ... import formats
from ...dataset import Source
from ...errors import ArgumentError, ExistsError, trying_to
from ...formats.native import manifest
from ...formats.native import reader as native
from ...formats.tables import offline_index
from ...prepare import output

_OTHER_INDEXES = ("index.json", "_index.json", "state.json", "dataset_dict.json")


def refuse_source(out: Path, dataset: Source) -> None:
    if not out.is_dir():
        return
    for shard in dataset.layout.shards:
        for folder in {os.path.dirname(shard.path), os.path.dirname(os.path.realpath(shard.path))}:
            if os.path.isdir(folder) and os.path.samefile(folder, out):
                raise ArgumentError(f"{out} holds the source ({shard.path}). Choose another folder for the output.")


def replaced(out: Path, patterns: Sequence[re.Pattern[str]], tokenizer: bytes | None, overwrite: bool) -> list[str]:
    if not overwrite and (out / native.WORK_FOLDER / output.JOB_FILE).exists():
        raise output.exists(out, "it has the unfinished work of another job")
    with trying_to(f"list {out}"):
        names = os.listdir(out)
        return replaced_among(out, names, lambda name: (out / name).read_bytes(), patterns, tokenizer, overwrite)


def replaced_among(
    out: Path | str,
    names: Sequence[str],
    read: Callable[[str], bytes],
    patterns: Sequence[re.Pattern[str]],
    tokenizer: bytes | None,
    overwrite: bool,
) -> list[str]:
    """The files that must go. Only names that a conversion writes ever do, and only with `overwrite`."""
    own = [name for name in sorted(names) if name == offline_index.NAME or any(p.fullmatch(name) for p in patterns)]
    if tokenizer and native.TOKENIZER_FILE in names and read(native.TOKENIZER_FILE) != tokenizer:
        own.append(native.TOKENIZER_FILE)
    suffixes = (".idx", ".mds", *(suffix for module in formats.modules().values() for suffix in module.SUFFIXES))
    shards = [name for name in names if name.endswith(suffixes) and name[0] != "."]
    if others := {*shards, *set(names).intersection(_OTHER_INDEXES)}.difference(own):
        raise ExistsError(
            f"{out} holds {min(others)}, which would be read together with the output, and which convert does not "
            "remove. Choose another folder."
        )
    if own and not overwrite:
        raise output.exists(out, f"it has {own[0]}")
    return own


def install(out: Path, names: dict[str, str], old: Sequence[str]) -> None:
    work = out / native.WORK_FOLDER
    for draft in names:
        output.sync(work / draft)
    output.write_whole(work / output.JOB_FILE, [b"{}"])  # keeps the work folder, should the moves be cut short
    output.sync(work)
    with trying_to(f"write to {out}"):
        for name in sorted(old, key=lambda name: name != manifest.NAME):
            (out / name).unlink(missing_ok=True)
        output.sync(out)
        for draft, name in names.items():
            if name == manifest.NAME:
                output.sync(out)
            (work / draft).replace(out / name)
        output.sync(out)
        (work / output.JOB_FILE).unlink()
