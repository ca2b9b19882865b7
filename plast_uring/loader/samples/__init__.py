"""What a sample is under each packing: which tokens it has, and where documents end among them."""

from collections.abc import Sequence

from ...config import Config
from ...dataset import Source
from ...deliver import Output
from .base import Samples, common_dtype
from .packed import Packed
from .windows import Windows

PACKINGS = ("concat", "best_fit", "pad")
__all__ = ["PACKINGS", "Samples", "common_dtype", "samples_of"]


def samples_of(sources: Sequence[Source], output: Output, packing: str, config: Config, *, short_rows: bool) -> Samples:
    if packing == "concat":
        return Windows(sources, output, short_rows, bool(config.verify))
    return Packed(sources, output, packing, config.cache_dir)
