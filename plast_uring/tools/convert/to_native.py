"""Our format, whose shards are also Megatron's and nanoGPT's."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path

from ...dataset import documents
from ...formats import native
from ...formats.native import manifest
from .reading import Conversion, Stretch

NAME = native.NAME
DTYPES = manifest.MAX_ID
MAX_DOCUMENT = 2**31 - 1
WINDOW = 2**30


def writes(name: str) -> bool:
    return native.is_own_file(name) and name != native.TOKENIZER_FILE


def write(draft: Path, stretches: Iterable[Stretch], conversion: Conversion) -> native.ShardEntry:
    with native.ShardWriter(str(draft.parent), draft.name, conversion.dtype) as writer:
        for stretch in stretches:
            masks = stretch.masks if conversion.dataset.layout.keeps_whole else None
            writer.write(stretch.tokens, stretch.lengths, masks)
        return writer.finish()[0]


def finish(work: Path, shards: list[native.ShardEntry], conversion: Conversion) -> dict[str, str]:
    layout, tokenizer = conversion.dataset.layout, conversion.tokenizer
    record = (
        native.manifest.NO_TOKENIZER | {"vocabulary_sha256": layout.vocabulary}
        if tokenizer is None
        else tokenizer.record
    )
    definition = tokenizer.definition if tokenizer else None
    if definition is not None:
        record = record | {"file": native.TOKENIZER_FILE}
    highest_id = max(conversion.highest_seen, conversion.highest_declared)
    job = {"converted_from": layout.format, "inputs": []}
    content = native.Manifest(conversion.dtype.name, highest_id, layout.bos, layout.eos, record, job, 0, shards)
    return native.stage(
        work, dataclasses.replace(content, boundaries=documents.are_known(conversion.dataset)), definition
    )
