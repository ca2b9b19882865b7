"""A whole conversion, from its arguments to its summary."""

import contextlib
import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from ... import arguments, formats, progress
from ...dataset import Dataset, documents, source_of
from ...errors import ArgumentError, trying_to
from ...files import durable, publish, remote
from ...formats.tables import columns
from ...tokenizer import load, of_dataset
from . import folder, to_llmc, to_native, to_parquet, to_plast
from .reading import STEP, Conversion, SourcePass

FORMATS: dict[str, Any] = {module.NAME: module for module in (to_native, to_plast, to_llmc, to_parquet)}


@dataclass(frozen=True)
class Summary:
    out: str
    format: str
    dtype: str
    tokens: int
    documents: int | None
    shards: int
    files: list[str]  # in the order in which to copy them: a manifest is last
    notes: list[str]  # on what the output lacks


def convert(
    data: Dataset,
    out: arguments.PathLike,
    to: str,
    *,
    out_dtype: str | None = None,
    shard_size: int | str | None = "2GiB",
    tokenizer: Any = None,
    overwrite: bool = False,
    storage_options: remote.StorageOptions | None = None,
) -> Summary:
    """Write the same tokens into a folder or URL. `shard_size` counts them uncompressed; None gives one shard."""
    dataset = source_of(data)
    module = FORMATS[arguments.choice("to", to, FORMATS)]
    if dataset.layout.keeps_whole and module is not to_native:
        raise ArgumentError(
            f"{dataset} has loss masks, which the {to} format cannot hold, so a model would be trained on the prompts "
            f"too. Convert to {to_native.NAME}, or pass mask=None to leave the masks out."
        )
    shard_bytes = arguments.MAX_INT if shard_size is None else arguments.size("shard_size", shard_size, 4)
    known = of_dataset(dataset.layout, None if tokenizer is None else load(tokenizer))
    definition = known.definition if known and module is to_native else None
    destination = publish.destination(out, storage_options)
    place, writers = str(destination.place), [other.writes for other in FORMATS.values()]
    for path in filter(destination.holds, dataset.layout.shards.files.paths):
        raise ArgumentError(f"{place} holds the source ({path}). Choose another folder for the output.")
    with destination.claim() as work:
        folder.replaced(destination, writers, definition, overwrite)
        conversion = Conversion(dataset, np.dtype("uint8"), known)
        conversion.dtype = _dtype(conversion, module, out_dtype)
        conversion.shard_tokens = shard_bytes // conversion.dtype.itemsize
        publish.clear(work, keep=[publish.JOB_FILE])
        try:
            with progress.bar("Converting", dataset.num_tokens) as bar, trying_to(f"write to {place}"):
                reading = SourcePass(conversion, module.DTYPES[conversion.dtype.name], bar.update)
                stretches = reading.stretches(module.WINDOW, module.MAX_DOCUMENT)
                by_shard = itertools.groupby(stretches, lambda stretch: stretch.shard)
                shards = [module.write(work / f"draft-{number}", own, conversion) for number, own in by_shard]
                names = module.finish(work, shards, conversion)
            for draft in names:
                durable.sync(work / draft)
            destination.install(names, folder.replaced(destination, writers, definition, overwrite))
        finally:
            with contextlib.suppress(OSError):
                if not destination.is_installing():
                    publish.clear(work, keep=[publish.JOB_FILE])
    count = reading.documents if documents.are_known(dataset) else None
    files = list(names.values())
    return Summary(
        place, to, conversion.dtype.name, dataset.num_tokens, count, len(shards), files, _notes(conversion, module)
    )


def _dtype(conversion: Conversion, module: Any, wanted: str | None) -> np.dtype[Any]:
    """The narrowest that holds the ids. Where nothing declares the highest, that may take a pass over the tokens."""
    dataset, highest, limits = conversion.dataset, conversion.highest_declared, module.DTYPES
    names = list(limits) if wanted is None else [arguments.choice(f"out_dtype for {module.NAME}", wanted, limits)]
    narrow = limits[names[0]]
    if (
        len(names) > 1
        and not conversion.tokenizer
        and dataset.highest_id > narrow
        and dataset.layout.highest_id is None
    ):
        with progress.bar("Finding the highest id", dataset.num_tokens) as bar:
            for start in range(0, dataset.num_tokens, STEP):
                tokens = dataset.read(start, min(start + STEP, dataset.num_tokens))
                if (highest := max(highest, int(tokens.max()))) > narrow:
                    break
                bar.update(len(tokens))
    name = names[0] if highest <= narrow else names[-1]
    if conversion.highest_declared > limits[name]:
        raise ArgumentError(f"the ids of {dataset} go up to {highest}, which {name} cannot hold. Check --out-dtype.")
    return np.dtype(name)


def _notes(conversion: Conversion, module: Any) -> list[str]:
    dataset, layout, notes = conversion.dataset, conversion.dataset.layout, []
    masks = (columns.PADDING, *columns.LOSS_COLUMNS, layout.masks.name) if layout.masks else ()
    written = {layout.column, layout.padding, *masks}
    if (table := formats.table_of(layout, layout.shards[0])) and (others := set(table.columns()) - written):
        notes.append(f"Only the column {layout.column!r} was written, and not {', '.join(map(repr, sorted(others)))}.")
    if layout.masks and not layout.keeps_whole:
        notes.append("The source's loss masks were not written, so all tokens will be trained on.")
    if module in (to_native, to_parquet) and not documents.are_known(dataset):
        result = f"a row is up to {module.WINDOW:,} tokens" if module is to_parquet else "the output records none"
        notes.append(f"The source does not record documents, so {result}. Pass --eos to end a document at that id.")
    if module in (to_plast, to_llmc) and dataset.num_documents is not None:
        notes.append("This format has no index: only a separator among the tokens shows where a document ends.")
    if module is to_llmc and conversion.dtype.itemsize > 2:
        notes.append("The shards are llm.c's uint32 variant, which its C loader does not read.")
    return notes
