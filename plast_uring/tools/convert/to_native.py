"""Our format, whose shards are also Megatron's and nanoGPT's."""

import dataclasses
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import xxhash

from ..._memory import mapped_file
from ...dataset import documents
from ...formats.native import manifest, megatron_index
from ...formats.native import reader as native
from .reading import Plan, Run

NAME = native.NAME
DTYPES = manifest.MAX_ID
FILES = re.compile(r"shard_[0-9]{5,}\.(bin|idx)|manifest\.json|bad_rows\.jsonl")
MAX_DOCUMENT = 2**31 - 1
WINDOW = 2**30
_NO_TOKENIZER = {"file": None, "sha256": None, "vocabulary_sha256": None}


def write(draft: Path, runs: Iterable[Run], plan: Plan) -> manifest.ShardEntry:
    digest, index_digest, count = xxhash.xxh3_64(), xxhash.xxh3_64(), 0
    # The lengths wait on disk, since one shard may hold a whole corpus.
    with open(draft, "wb") as file, tempfile.TemporaryFile(dir=draft.parent) as spool:
        for run in runs:
            spool.write(run.lengths.astype(np.int32).data)
            for tokens in run.tokens:
                file.write(tokens.data)
                digest.update(tokens.data)
                count += len(tokens)
        spool.flush()
        lengths = mapped_file(spool.fileno(), spool.tell()).view(np.int32)
        with open(f"{draft}-index", "wb") as index:
            for part in megatron_index.encode(lengths, plan.dtype.itemsize):
                index.write(part)
                index_digest.update(part)
    return manifest.ShardEntry(draft.name, count, len(lengths), digest.hexdigest(), index_digest.hexdigest())


def finish(work: Path, shards: list[manifest.ShardEntry], plan: Plan) -> dict[str, str]:
    layout, tokenizer, entries = plan.dataset.layout, plan.tokenizer, []
    names: dict[str, str] = {}
    for number, shard in enumerate(shards):
        name = native.shard_name(number)
        names |= {shard.name: f"{name}.bin", f"{shard.name}-index": f"{name}.idx"}
        entries.append(dataclasses.replace(shard, name=name))
    record = _NO_TOKENIZER | {"vocabulary_sha256": layout.vocabulary} if tokenizer is None else tokenizer.record
    if tokenizer and tokenizer.definition is not None:
        (work / "tokenizer").write_bytes(tokenizer.definition)
        names["tokenizer"], record = native.TOKENIZER_FILE, record | {"file": native.TOKENIZER_FILE}
    highest_id = max(plan.highest_seen, plan.highest_declared)
    job = {"converted_from": layout.format, "inputs": []}
    content = manifest.Manifest(plan.dtype.name, highest_id, layout.bos, layout.eos, record, job, 0, entries)
    (work / "manifest").write_bytes(dataclasses.replace(content, boundaries=documents.are_known(plan.dataset)).encode())
    return names | {"manifest": manifest.NAME}
