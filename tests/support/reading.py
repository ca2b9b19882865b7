"""The text readers, without a job around them."""

import contextlib
import itertools

from plast_uring.text import corpus, finding
from plast_uring.text.base import Piece


def batches(inputs, column=None, piece_bytes=2**20, **options):
    for path in finding.find(inputs, "/nowhere")[0]:
        file = corpus.examine(path, corpus.Reading(column, **options))
        pieces = corpus.pieces(file, piece_bytes)
        endless = (Piece(file, 0, start, start + piece_bytes, 0) for start in itertools.count(0, piece_bytes))
        with contextlib.closing(corpus.PieceReader()) as cursor:
            for piece in endless if pieces is None else pieces:
                yield from ((piece, batch) for batch in cursor.read(piece))
                if pieces is None and cursor.at_end:
                    break


def read(*args, **options):
    texts = []
    with contextlib.closing(batches(*args, **options)) as found:
        for piece, batch in found:
            if batch.bad_rows:
                raise corpus.refusal(piece, batch)
            texts += batch.texts
    return texts


def read_skipping(*args, **options):
    """The texts, and the numbers of the bad rows."""
    found = [batch for _, batch in batches(*args, **options)]
    return [text for batch in found for text in batch.texts], [bad.row for batch in found for bad in batch.bad_rows]
