"""The one finder: from what the user names to the files that are the data, in order.

`sources` expands paths, globs, URLs and lists. Tokens then take each folder or run of files as a `Selection`, and text
takes all that `walking` finds below them. The rules lie apart from both: in `indexes` for what a folder says of itself,
in `splits`, and in `guards` for side files and missing parts. They know no format; a caller passes in what it knows.
"""

from .guards import is_side_file, shards
from .selection import Selection
from .sources import expand, selections
from .splits import is_split, no_split, one_split, split_folder
from .walking import walk

__all__ = [
    "Selection",
    "expand",
    "is_side_file",
    "is_split",
    "no_split",
    "one_split",
    "selections",
    "shards",
    "split_folder",
    "walk",
]
