"""Writing a dataset in another format.

A format is a module here, listed in `job.FORMATS`. It has:

- `NAME`, and `DTYPES`: the narrowest first, each with its highest id.
- `writes(name)`: whether it gives a file that name.
- `MAX_DOCUMENT`: the most tokens in a document; and `WINDOW`, the length into which data without documents is cut.
- `write(draft, stretches, conversion)`, which writes one shard and returns what `finish` needs to know of it.
- `finish(work, shards, conversion)`, which gives each draft's name with its final name, in the order to install them.
"""

from .job import FORMATS, Summary, convert

__all__ = ["FORMATS", "Summary", "convert"]
