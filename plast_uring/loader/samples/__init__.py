"""What a sample is under each packing: which tokens it has, and where documents end among them."""

from collections.abc import Sequence

from ...dataset.dataset import Dataset
from ...deliver import Output
from .base import Samples, common_dtype
from .packed import Packed
from .windows import Windows

PACKINGS = ("concat", "best_fit", "pad")
__all__ = ["PACKINGS", "Samples", "common_dtype", "samples_of"]


def samples_of(datasets: Sequence[Dataset], output: Output, packing: str, cache_dir: str) -> Samples:
    return Windows(datasets, output) if packing == "concat" else Packed(datasets, output, packing, cache_dir)
