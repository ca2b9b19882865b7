"""Whether the output folder holds this same job, finished or not; and if it holds another, how the two differ."""

import collections
import dataclasses
import os
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from ..errors import ArgumentError, DataError, printable
from ..files import File, finder, publish
from ..formats.native import Manifest, manifest
from ..text import corpus, hf_datasets
from ..text.base import TextFile
from ..tokenizer.chat import counts
from . import chat

ITERABLE = {"name": None}  # among the inputs; no two are known to be the same
_DATASET = "the datasets.Dataset"  # in messages, where a file's name would stand
_MARKERS = ("tokenizer", "dtype", "bos", "eos")
_UNLESS_RECORDED = {"special_tokens": "text", "separator": None}


def entry(file: TextFile) -> dict[str, Any]:
    """An input, as the manifest lists it."""
    name, column = os.path.basename(file.path), ".".join(file.column)
    return {"name": name, "bytes": file.size, "column": column, "sample_xxh3": file.sample_xxh3}


def dataset_entry(digests: hf_datasets.Digests, column: str) -> dict[str, Any]:
    """The same for a `datasets.Dataset`, which is the one kind of iterable that can be recognised again."""
    return ITERABLE | {"column": column, **digests._asdict()}


def count_files(job: dict[str, Any]) -> int:
    return sum(entry.get("name") is not None for entry in _inputs(job))


def has_iterable(job: dict[str, Any]) -> bool:
    return count_files(job) < len(_inputs(job))


def is_new(out: Path, base: Manifest, entry: dict[str, Any]) -> bool:
    """Whether the iterable with this entry is to be appended. Warns if the dataset seems to have a part of it."""
    if entry == ITERABLE:
        return True
    if entry in (recorded := _inputs(base.job)):
        return False
    if any(all(old.get(key) == entry[key] for key in ("column", "first_row_xxh3")) for old in recorded):
        finder.warn(
            f"{_DATASET} begins with the same row as one that {out} already has, and all its rows are being appended. "
            "If it is the same one with more rows, stop the job and pass only the new rows, such as "
            "dataset.select(range(old_length, len(dataset))). Otherwise the old ones would be there twice."
        )
    return True


def _name(entry: dict[str, Any]) -> str:
    return str(entry.get("name") or _DATASET)


def settings(content: Manifest) -> dict[str, Any]:
    own = {name: getattr(content, name) for name in _MARKERS}
    return own | {"tokenizer": {key: content.tokenizer.get(key) for key in manifest.NO_TOKENIZER}} | content.job


def encoder(record: dict[str, Any]) -> dict[str, Any]:
    """The part of a tokenizer's record that may change while a dataset is made."""
    return {key: record[key] for key in ("awkward_xxh3", "libraries") if key in record}


def joined_encoder(earlier: dict[str, Any], now: dict[str, Any], refusal: str) -> dict[str, Any]:
    """Merge two `encoder` records, or raise if their libraries encode differently. Release 0.1.0 left it empty."""
    before = list(earlier.get("libraries", ()))
    if earlier.get("awkward_xxh3", now.get("awkward_xxh3")) != now.get("awkward_xxh3"):
        raise ArgumentError(
            f"{refusal}: it was begun with {' and '.join(before)}, and {now['libraries'][0]} gives different ids for "
            "some text with this tokenizer. Install the earlier version of tokenizers, or start over with "
            "overwrite=True."
        )
    return now | {"libraries": list(dict.fromkeys(before + now["libraries"]))} if now else now


def difference(found: dict[str, Any], wanted: dict[str, Any], may_change: Collection[str] = ()) -> str | None:
    """How a job differs from the one that was `found`. Inputs with a name in `may_change` do not count."""
    if change := chat.difference(found.get(chat.SETTINGS), wanted.get(chat.SETTINGS)):
        return f"it was made {change}"
    found, wanted = _UNLESS_RECORDED | found, _UNLESS_RECORDED | wanted
    for name, value in wanted.items():
        if name not in ("inputs", "encoder") and found.get(name) != value:
            values = f" ({found.get(name)!r}, not {value!r})" if name not in ("tokenizer", "append") else ""
            return f"it was made with another {name}{values}"
    old, new = ([e for e in _inputs(job) if e.get("name") not in may_change] for job in (found, wanted))
    if ITERABLE in old + new:
        return "it was made from other inputs, or from an iterable. Only files and a datasets.Dataset are recognised"
    old_names, new_names = (collections.Counter(map(_name, entries)) for entries in (old, new))
    for names, how in ((new_names - old_names, "is new"), (old_names - new_names, "is gone")):
        if names:
            return f"of its inputs, {next(iter(names))} {how}"
    for before, now in zip(old, new, strict=True):
        for key, value in now.items():
            if before.get(key) != value:
                how = {
                    "name": "has another place in the order",
                    "bytes": f"has changed from {before.get(key)} to {value} bytes",
                    "column": f"has another text_column ({before.get(key)!r}, not {value!r})",
                    "modified_ns": "was modified, or copied without its time stamp",
                }.get(key, "has changed")
                return f"of its inputs, {_name(now)} {how}"
    return None


def _inputs(job: dict[str, Any]) -> list[dict[str, Any]]:
    entries = job.get("inputs")
    return [entry for entry in entries if isinstance(entry, dict)] if isinstance(entries, list) else []


def read(out: Path) -> Manifest:
    try:
        return manifest.read(str(out))
    except DataError:
        raise publish.exists(out, f"it has a {manifest.NAME} that this release cannot read") from None


def finished_difference(
    out: Path, found: Manifest, wanted: Manifest, files: Sequence[TextFile], skip: bool
) -> str | None:
    """How a job differs from the one that has made the dataset in `out`."""
    if change := difference(settings(found), settings(wanted)):
        return change
    if found.bad_rows and not skip:
        return f"it was made with on_error='skip', which left out {found.bad_rows:,} bad row(s)"
    return _modified(out, files)


def _modified(out: Path, files: Sequence[TextFile]) -> str | None:
    made_ns = File.at(str(out / manifest.NAME)).status.st_mtime_ns
    newer = (file.path for file in files if corpus.stamp(file) > made_ns)
    return next((f"{path} was modified after the dataset was made" for path in newer), None)


def to_append(out: Path, base: Manifest, wanted: Manifest, files: Sequence[TextFile]) -> list[TextFile]:
    """The files that the dataset does not have yet."""
    if change := chat.difference(base.job.get(chat.SETTINGS), wanted.job.get(chat.SETTINGS)):
        raise ArgumentError(
            f"cannot append to {out}: it was made {change}. Pass the same chat settings, or choose a new folder."
        )
    for name in _MARKERS:
        if settings(base)[name] != settings(wanted)[name]:
            was = "" if name == "tokenizer" else f" ({getattr(base, name)})"
            raise ArgumentError(
                f"cannot append to {out}: it was made with another {name}{was}. Pass that one, or choose a new folder."
            )

    def key(entry: dict[str, Any]) -> tuple[str, ...]:
        return tuple(str(entry.get(name)) for name in ("name", "bytes", "sample_xxh3"))

    recorded = {key(entry): entry for entry in _inputs(base.job)}
    keys = {file: key(entry(file)) for file in files}
    absent = {name for name, *_ in recorded.keys() - keys.values()}
    by_content = {known[1:]: known[0] for known in recorded}
    for file, known in keys.items():
        if known not in recorded and file.size and known[1:] in by_content:
            warnings.warn(
                printable(f"{file.path} looks like {by_content[known[1:]]}, which {out} has already. ")
                + "If it is the same file, stop the job: its documents would be there twice.",
                RuntimeWarning,
                stacklevel=1,
            )
        if known not in recorded and known[0] in absent:
            raise DataError(
                f"cannot append {file.path}: {out} has an input of that name with other content, so it may have "
                "changed, and its documents would be there twice. If it is a different file, rename it, pass the "
                "earlier one among the inputs too, or choose a new folder."
            )
        if known in recorded and (column := recorded[known].get("column")) != entry(file)["column"]:
            raise ArgumentError(f"cannot append {file.path}: {out} has it already, with the text_column {column!r}.")
    if change := _modified(out, [file for file in files if keys[file] in recorded]):
        raise DataError(f"cannot append to {out}: its input {change}. Leave that file out.")
    return [file for file in files if keys[file] not in recorded]


def appended(base: Manifest, added: Manifest) -> Manifest:
    """`added`, with the inputs and counts of both."""
    old, new = (_UNLESS_RECORDED | content.job for content in (base, added))
    job = {name: value if old.get(name) == value else "mixed" for name, value in new.items()}
    job = {name: value for name, value in job.items() if (name, value) not in _UNLESS_RECORDED.items()}
    if chat.COUNTS in job:
        job[chat.COUNTS] = counts.total(each.job.get(chat.COUNTS, {}) for each in (base, added))
    return dataclasses.replace(
        added,
        highest_id=max(base.highest_id, added.highest_id),
        job=job | {"inputs": _inputs(base.job) + _inputs(added.job)},
        empty_documents=base.empty_documents + added.empty_documents,
        bad_rows=base.bad_rows + added.bad_rows,
        boundaries=base.boundaries,
    )
