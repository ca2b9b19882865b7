"""Reads bytes from files, by io_uring or mmap. An engine knows files and offsets, and nothing of samples.

Its work comes as extents. An extent is a file, an offset and a length, and the place in a slot where those bytes go.
"""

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
