"""Files behind URLs. A store talks to one server, a tree knows its names, and an object is one version of a file.

A remote path is a `Url`, without credentials. What it takes to reach it stays in its tree.
"""

from . import urls
from .objects import Object
from .opening import Opener, StorageOptions, is_remote
from .reader import ObjectReader
from .tree import Tree, Url
from .urls import is_url

__all__ = ["Object", "ObjectReader", "Opener", "StorageOptions", "Tree", "Url", "is_remote", "is_url", "urls"]
