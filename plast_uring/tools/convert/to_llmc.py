"""The shards of llm.c and modded-nanogpt."""

import re
from collections.abc import Iterable
from pathlib import Path

from ...errors import ArgumentError
from ...formats import llmc
from .reading import Plan, Run

NAME = llmc.NAME
DTYPES = {"uint16": 2**16 - 1, "uint32": 2**32 - 1}
writes = re.compile(r"data_[0-9]{6,}\.bin").fullmatch
MAX_DOCUMENT = WINDOW = MAX_SHARD = 2**31 - 1  # the header counts tokens in an int32


def write(draft: Path, runs: Iterable[Run], plan: Plan) -> str:
    if min(plan.shard_tokens, plan.dataset.num_tokens) > MAX_SHARD:
        raise ArgumentError(
            f"a file of llm.c holds at most {MAX_SHARD:,} tokens. Lower --shard-size, and leave --one-file out."
        )
    with open(draft, "wb") as file:
        start = file.write(llmc.header(plan.dtype, 0))
        file.writelines(tokens.data for run in runs for tokens in run.tokens)
        count = (file.tell() - start) // plan.dtype.itemsize
        file.seek(0)
        file.write(llmc.header(plan.dtype, count))
    return draft.name


def finish(work: Path, shards: list[str], plan: Plan) -> dict[str, str]:
    return {draft: f"data_{number:06d}.bin" for number, draft in enumerate(shards)}
