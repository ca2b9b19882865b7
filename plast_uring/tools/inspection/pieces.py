"""Tokens of a dataset, cut where a shard or a document ends, each piece with its origin and its text."""

import bisect
from collections.abc import Iterator
from typing import Any

from ...dataset import Source, documents
from ...errors import RangeError
from ...tokenizer import Tokenizer, marking


def describe(source: Source, tokenizer: Tokenizer | None, start: int, stop: int, number: Any) -> dict[str, Any]:
    """`number` is that of the document, or None."""
    ids, shards = source.read(start, stop).tolist(), source.layout.shards
    shard = shards[min(source.shard_at(start)[0], len(shards) - 1)]
    text = None if tokenizer is None else tokenizer.decode(ids)
    piece = {"shard": shard.path, "document": number, "start": start, "ids": ids, "text": text}
    if source.layout.masks or source.left_out.size:
        mask = source.mask(start, stop).tolist()
        piece |= {"mask": mask, "spans": marking.spans(tokenizer, ids, mask)}
    origin = None if number is None or source.num_documents is None else source.origin(number)
    return piece | ({"origin": origin} if origin else {})


def document_span(source: Source, number: int) -> tuple[int, int]:
    """A document's first token and its end. Without an index, we count the separators before it."""
    count = source.num_documents
    if count is None:
        count = done = 0
        for part in documents.lengths(source):
            if 0 <= (own := number - count) < len(part):
                start = done + int(part[:own].sum())
                return start, start + int(part[own])
            count, done = count + len(part), done + int(part.sum())
    elif 0 <= number < count:
        return source.span(number)
    raise RangeError(f"there is no document {number}: {source} has documents 0 to {count - 1}")


def cut(source: Source, start: int, stop: int) -> Iterator[tuple[int, int, int | None]]:
    """Each piece's first token, its end, and the number of its document where an index has that."""
    while start < stop:
        end = min(stop, int(source.tokens.count_before(source.shard_starts[source.shard_at(start)[0] + 1])))
        if (count := source.num_documents) is not None:
            number = bisect.bisect_right(range(count), start, key=lambda i: source.span(i)[1])
            while start < end:
                if (own_end := min(end, source.span(number)[1])) > start:
                    yield start, own_end, number
                start, number = own_end, number + 1
        else:
            inner = documents.ends_within(source, start, end - 1).tolist() if documents.are_known(source) else []
            for own_end in (*inner, end):
                yield start, own_end, None
                start = own_end
