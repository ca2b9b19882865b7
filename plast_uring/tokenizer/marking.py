"""A document's text, cut so that a reader can see which tokens are trained on, and which are markers."""

import itertools
from collections.abc import Sequence
from typing import TypedDict

from .tokenizer import Tokenizer

LEGEND = "⟦trained on⟧, ⟪marker⟫"
_SPELLED_OUT = {ord(sign): sign.encode("unicode_escape").decode() for sign in "⟦⟧⟪⟫"}


class Span(TypedDict):
    text: str
    trained: bool
    marker: bool  # one added token, such as the end of a turn, and not text that is spelled like it


def spans(tokenizer: Tokenizer | None, ids: Sequence[int], trained: Sequence[bool]) -> list[Span]:
    """Split a document where its mask changes, and around each marker. Without a tokenizer, show the ids."""
    markers = tokenizer.marker_ids if tokenizer else frozenset()

    def decode(own: list[int]) -> str:
        return tokenizer.decode(own) if tokenizer else " ".join(map(str, own))

    found, before = list[Span](), list[int]()
    kinds = itertools.groupby(range(len(ids)), lambda i: (bool(trained[i]), i if ids[i] in markers else None))
    for (is_trained, marker), places in kinds:
        run = [ids[i] for i in places]
        context, together = decode(before), decode(before + run)  # alone, a run may lose the space before it
        text = together[len(context) :] if together.startswith(context) else decode(run)
        found.append(Span(text=text, trained=is_trained, marker=marker is not None))
        before = run
    return found


def bracketed(marked: Sequence[Span]) -> str:
    """Join the spans with the brackets of `LEGEND`. Such brackets in the text itself are escaped."""

    def shown(span: Span) -> str:
        text = span["text"].translate(_SPELLED_OUT)
        return f"⟪{text}⟫" if span["marker"] else text

    runs = itertools.groupby(marked, lambda span: span["trained"])
    return "".join(("⟦{}⟧" if trained else "{}").format("".join(map(shown, run))) for trained, run in runs)
