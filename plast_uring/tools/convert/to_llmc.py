"""The shards of llm.c and modded-nanogpt."""

import re
from collections.abc import Iterable
from pathlib import Path

from ...errors import ArgumentError
from ...formats import llmc
from .reading import Conversion, Stretch

NAME = llmc.NAME
DTYPES = {"uint16": 2**16 - 1, "uint32": 2**32 - 1}
writes = re.compile(r"data_[0-9]{6,}\.bin").fullmatch
MAX_DOCUMENT = WINDOW = MAX_SHARD = 2**31 - 1  # the header counts tokens in an int32


def write(draft: Path, stretches: Iterable[Stretch], conversion: Conversion) -> str:
    if min(conversion.shard_tokens, conversion.dataset.num_tokens) > MAX_SHARD:
        raise ArgumentError(
            f"a file of llm.c holds at most {MAX_SHARD:,} tokens. Lower --shard-size, and leave --one-file out."
        )
    with open(draft, "wb") as file:
        start = file.write(llmc.header(conversion.dtype, 0))
        file.writelines(tokens.data for stretch in stretches for tokens in stretch.tokens)
        count = (file.tell() - start) // conversion.dtype.itemsize
        file.seek(0)
        file.write(llmc.header(conversion.dtype, count))
    return draft.name


def finish(work: Path, shards: list[str], conversion: Conversion) -> dict[str, str]:
    return {draft: f"data_{number:06d}.bin" for number, draft in enumerate(shards)}
