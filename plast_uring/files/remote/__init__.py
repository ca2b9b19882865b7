"""Files behind URLs. A store talks to one server, a tree knows its names, and an object is one version of a file.

A remote path is a URL without credentials. What it takes to reach it stays in its tree.
"""

from . import urls
from .objects import Object, Url
from .opening import Opener, StorageOptions, is_remote
from .tree import Tree, tree_of
from .urls import is_url

__all__ = ["Object", "Opener", "StorageOptions", "Tree", "Url", "is_remote", "is_url", "tree_of", "urls"]
