"""From a position to extents. Everything here is a pure function, and opens no file of a dataset."""

from ._extents import locate
from ._packing import unpack
from ._windows import segments, unmapped, windows
from .epochs import Cursor, Edition
from .history import History, Leg
from .mixing import Blend, MixedSchedule, Recipe
from .packing import Packer
from .schedule import Schedule

__all__ = [
    "Blend",
    "Cursor",
    "Edition",
    "History",
    "Leg",
    "MixedSchedule",
    "Packer",
    "Recipe",
    "Schedule",
    "locate",
    "segments",
    "unmapped",
    "unpack",
    "windows",
]
