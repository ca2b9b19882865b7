"""From what the user names to the files that hold the data, in order. docs/finding-files.md lists the rules.

`sources` expands paths, globs, URLs and lists. What follows depends on the kind of data:

- For text, `walking` collects all files below those, and applies the rules.
- For tokens, each folder or run of files becomes a `Selection`. `subfolders` and `guards` apply the rules to it.

The rules are in `indexes`, `splits`, `roles`, `copies` and `numbering`. They never drop a file that the user named
explicitly. They know no file format, so a caller passes in functions that look at content.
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
