"""What becomes of a conversation that is longer than a row. Its second piece would be an answer without a question."""

import numpy as np

from ...dataset import Source, documents
from ...dataset.selection import Selection
from ...errors import ArgumentError

CHOICES = ("error", "drop", "truncate")


def tokens_left_out(source: Source, seq_len: int, too_long: str) -> Selection:
    """The tokens that `too_long` drops. There are none without masks, since such documents are cut into pieces."""
    if not source.layout.keeps_whole:
        return Selection([], [])
    found, done = [], 0
    for part in documents.lengths(source):
        ends = done + np.cumsum(part)
        found.append(np.stack([ends - part, part])[:, part > seq_len])
        done = int(ends[-1])
    starts, lengths = np.concatenate(found, axis=1)
    if too_long == "error" and len(starts):
        raise ArgumentError(
            f"{len(starts):,} document(s) of {source} are longer than seq_len, which is {seq_len}; the longest has "
            f"{lengths.max()} tokens. A document with a loss mask is never split. Raise seq_len, or pass "
            "too_long='drop' or too_long='truncate'. To ignore the masks, open the data with mask=None."
        )
    if too_long == "truncate":  # the first token is no target
        kept = seq_len * np.array([source.mask(start + 1, start + seq_len).any() for start in starts.tolist()], bool)
        starts, lengths = starts + kept, lengths - kept
    if lengths.sum() == source.num_tokens:
        raise ArgumentError(
            f"too_long={too_long!r} leaves nothing of {source} to train on at a seq_len of {seq_len}. Raise seq_len."
        )
    return Selection(starts, lengths)
