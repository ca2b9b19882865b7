"""From a position to extents. Everything here is a pure function, and opens no file of a dataset.

The words of this package:

- A window is what the shuffle moves: one sample or, with `max_seq_len`, a run of `parts` samples.
- A block is a run of windows that block shuffle keeps together. docs/loading.md has a drawing.
- A lane goes through its blocks one after another. Position p belongs to lane `p % lanes`.
- A turn is the steps in which every lane goes through one block.
- An edition is a source at one of its sizes. Each append makes a new one.
- A span is a range of tokens, and an extent is a range of a file's bytes. Both say where in a slot they go.
"""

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
