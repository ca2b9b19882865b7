"""From rows in a slot to the batch that the caller keeps."""

from ._fields import Writer
from ._tokens import settle
from .delivery import Delivery
from .gpu import GpuDelivery, try_gpu
from .host import Batches
from .output import IGNORED, Output
from .row_table import table_bytes
from .rows import IdCheck, Rows, Segments, loss_bits_in
from .target import Target, find_target

__all__ = [
    "IGNORED",
    "Batches",
    "Delivery",
    "GpuDelivery",
    "IdCheck",
    "Output",
    "Rows",
    "Segments",
    "Target",
    "Writer",
    "find_target",
    "loss_bits_in",
    "settle",
    "table_bytes",
    "try_gpu",
]
