"""From extents to bytes. An engine knows files and offsets, and nothing of samples."""

from ._base import Engine
from ._descriptors import open_files_allowed
from ._mmap import MmapEngine
from .backend import Backend, Counters
from .files import BlockRoom, Checks, Files, Series
from .ring import PAGE, Ring

__all__ = [
    "PAGE",
    "Backend",
    "BlockRoom",
    "Checks",
    "Counters",
    "Engine",
    "Files",
    "MmapEngine",
    "Ring",
    "Series",
    "open_files_allowed",
]
