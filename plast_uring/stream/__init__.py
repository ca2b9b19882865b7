"""Training from text that is tokenized as it is read.

The words of this package, from large to small:

- A lane reads its own share of the corpus, and cuts the tokens into rows. Batches take rows from the lanes in rotation.
- A stretch is a range of something, as fractions of the whole. A lane's share of an epoch is one.
- A part is a file or, of a large file, every n-th piece. Parts are what an epoch shuffles first.
- A piece is a run of documents at which reading can begin, such as a Parquet row group.
- A window is about 1 MiB of a piece's documents, which are shuffled together.
- A portion is the documents of one window that belong to one lane.

files.py cuts files into pieces and windows, and dealing.py assigns them to lanes. walk.py yields a lane's portions,
lane.py holds its tokens, and rows.py is the thread that tokenizes and writes rows.
"""

from .api import TextStream

__all__ = ["TextStream"]
