"""Files behind URLs.

- A `Store` talks to one origin: a bucket, a Hub repository or a web server. It holds the credentials.
- A `Tree` remembers which files and folders that store has.
- An `Object` is one version of one file.
- A `Url` is a remote path. It is a string without credentials, and keeps a reference to its tree.
"""

from . import urls
from .objects import Object
from .opening import Opener, StorageOptions, is_remote
from .reader import ObjectReader
from .tree import Tree, Url
from .urls import is_url

__all__ = ["Object", "ObjectReader", "Opener", "StorageOptions", "Tree", "Url", "is_remote", "is_url", "urls"]
