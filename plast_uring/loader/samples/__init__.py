"""What a sample is under each packing: which tokens it has, and where documents end among them."""

from collections.abc import Sequence

from ...config import Config
from ...dataset import Source
from ...deliver import Output
from .base import Samples, common_dtype
from .mixed import Mixed
from .packed import Packed
from .too_long import CHOICES as TOO_LONG
from .windows import Windows

PACKINGS = ("concat", "best_fit", "pad")
__all__ = ["PACKINGS", "TOO_LONG", "Samples", "common_dtype", "samples_of"]


def samples_of(
    sources: Sequence[Source],
    output: Output,
    packings: Sequence[str],
    too_long: str,
    config: Config,
    *,
    short_rows: bool,
) -> Samples:
    """`packings` has one for each source."""
    in_windows = [packing == "concat" for packing in packings]
    if not any(in_windows):
        return Packed(sources, output, packings, too_long, config.cache_dir)
    windows = Windows(sources, output, short_rows, bool(config.verify), in_windows)
    return windows if all(in_windows) else Mixed(Packed(sources, output, packings, too_long, config.cache_dir), windows)
