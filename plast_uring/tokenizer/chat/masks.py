"""Turning the character spans of the answers into a loss mask over tokens.

Not every encoder gives character offsets, and encoding the spans one by one would give other ids. So the text is
encoded whole, and markers serve as anchors: the k-th marker in the text is the k-th marker among the ids. To find the
token at a span's edge, we encode the text from the last marker up to that edge, and count the ids that agree with
those of the whole. So a token that straddles the start of a span is trained on.
"""

import bisect
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .conversations import Refused
from .markers import Markers
from .sandbox import Span

_LONGEST_HEADER = 100  # in characters. Shorter texts, such as "assistant\n", recur and are cached


def agreeing(ids: NDArray[Any], first_ids: list[int]) -> int:
    own = ids[: len(first_ids)].tolist()
    return len(own) if own == first_ids[: len(own)] else next(i for i, one in enumerate(own) if one != first_ids[i])


class Masker:
    def __init__(self, markers: Markers, encode: Callable[[str], list[int]], highest_id: int) -> None:
        self._markers, self._encode = markers, encode
        self._encode_header = functools.lru_cache(1024)(encode)
        self._is_marker = np.zeros(highest_id + 1, np.bool_)
        self._is_marker[[number for number in markers.ids.values() if number != markers.unknown]] = True

    def mask(self, text: str, spans: list[Span], ids: NDArray[Any]) -> NDArray[np.bool_]:
        markers = self._markers
        found = [match for match in markers.pattern.finditer(text) if markers.ids[match[0]] != markers.unknown]
        places = self._is_marker[ids].nonzero()[0]
        if ids[places].tolist() != [markers.ids[match[0]] for match in found]:
            raise Refused(
                f"its rendered text has {len(found)} special token(s), which do not match the {len(places)} among its "
                "ids",
                "Remove text that looks like a special token, or check that the tokenizer's added tokens are not "
                "`normalized`",
            )
        starts, anchors = [match.start() for match in found], places.tolist()

        def token_at(edge: int) -> int:
            if edge == len(text):
                return len(ids)
            last = bisect.bisect(starts, edge) - 1
            start, anchor = (starts[last], anchors[last]) if last >= 0 else (0, 0)
            if edge == start or (last >= 0 and edge == found[last].end()):
                return int(anchor + (edge > start))
            encode = self._encode_header if edge - start <= _LONGEST_HEADER else self._encode
            return int(anchor + agreeing(ids[anchor:], encode(text[start:edge])))

        mask = np.zeros(len(ids), np.bool_)
        for start, end in spans:
            mask[token_at(start) : token_at(end)] = True
        return mask
