"""Our format, whose shards are also Megatron's and nanoGPT's."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path

from ...dataset import documents
from ...formats import native
from ...formats.native import manifest
from .reading import Plan, Run

NAME = native.NAME
DTYPES = manifest.MAX_ID
MAX_DOCUMENT = 2**31 - 1
WINDOW = 2**30
_NO_TOKENIZER = {"file": None, "sha256": None, "vocabulary_sha256": None}


def writes(name: str) -> bool:
    return native.is_own_file(name) and name != native.TOKENIZER_FILE


def write(draft: Path, runs: Iterable[Run], plan: Plan) -> native.ShardEntry:
    with native.ShardWriter(str(draft.parent), draft.name, plan.dtype) as writer:
        for run in runs:
            writer.write(run.tokens, run.lengths)
        return writer.finish()[0]


def finish(work: Path, shards: list[native.ShardEntry], plan: Plan) -> dict[str, str]:
    layout, tokenizer = plan.dataset.layout, plan.tokenizer
    record = _NO_TOKENIZER | {"vocabulary_sha256": layout.vocabulary} if tokenizer is None else tokenizer.record
    definition = tokenizer.definition if tokenizer else None
    if definition is not None:
        record = record | {"file": native.TOKENIZER_FILE}
    highest_id = max(plan.highest_seen, plan.highest_declared)
    job = {"converted_from": layout.format, "inputs": []}
    content = native.Manifest(plan.dtype.name, highest_id, layout.bos, layout.eos, record, job, 0, shards)
    return native.stage(work, dataclasses.replace(content, boundaries=documents.are_known(plan.dataset)), definition)
