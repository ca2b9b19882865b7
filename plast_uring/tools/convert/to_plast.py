"""Plast's shards: bare uint32."""

import re
from collections.abc import Iterable
from pathlib import Path

from ...formats import plast
from .reading import Conversion, Stretch

NAME = plast.NAME
DTYPES = {"uint32": 2**32 - 1}
writes = re.compile(r"pretokenized_shard_[0-9]+\.bin").fullmatch
MAX_DOCUMENT = 2**62
WINDOW = 2**40


def write(draft: Path, stretches: Iterable[Stretch], conversion: Conversion) -> str:
    with open(draft, "wb") as file:
        file.writelines(tokens.data for stretch in stretches for tokens in stretch.tokens)
    return draft.name


def finish(work: Path, shards: list[str], conversion: Conversion) -> dict[str, str]:
    """Shard 0 is moved last. If we are killed, a reader notices that it is missing; it would not miss the highest."""
    return {draft: f"pretokenized_shard_{number}.bin" for number, draft in reversed(list(enumerate(shards)))}
