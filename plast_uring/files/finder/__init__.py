"""The one finder: from what the user names to the files that are the data, in order.

`sources` expands paths, globs, URLs and lists. Tokens then take each folder or run of files as a `Selection` (see
`subfolders` and `guards`), and text takes all that `walking` finds below them. The rules lie apart from both: `indexes`
for what a folder says of itself, `splits`, `roles`, `copies` and `numbering`. None of them touches a list of files, and
none reads a format: a caller passes in what it knows.
"""

from .decisions import PassedOver, some_of, warn
from .guards import shards
from .indexes import only_listed
from .roles import is_json, is_side_file
from .selection import Selection
from .sources import expand, expand_each, selections
from .splits import no_split, one_split, split_folder
from .subfolders import folders_below, of_one_split
from .walking import walk

__all__ = [
    "PassedOver",
    "Selection",
    "expand",
    "expand_each",
    "folders_below",
    "is_json",
    "is_side_file",
    "no_split",
    "of_one_split",
    "one_split",
    "only_listed",
    "selections",
    "shards",
    "some_of",
    "split_folder",
    "walk",
    "warn",
]
