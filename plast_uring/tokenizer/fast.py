"""Encoding with fastokens, for the tokenizers of `families.py`."""

from collections.abc import Callable

import numpy as np
import orjson

from ._join import join_flat, with_any_of
from .encoders import Documents, Encoder, Form, from_rows, joined
from .families import REPLACE_SPACES, SPACE, Family


class FastEncoder:
    def __init__(self, definition: bytes, family: Family, reference: Callable[[], Encoder]) -> None:
        """`reference` is called only once a document needs it."""
        import fastokens

        self._reference = reference
        self._overlapped = family.overlapped
        self._differing = np.zeros(0x110000, np.uint8) if family.differing else None
        for span in family.differing:
            self._differing[span.start : span.stop] = 1  # type: ignore[index]
        # Metaspace replaces the spaces, and puts one before a text unless that begins with one or with an added token.
        self._needs_no_space: dict[bool, tuple[str, ...]] = {}  # by whether special tokens are parsed
        if family.has_metaspace:
            content = orjson.loads(definition)
            definition = orjson.dumps(content | {"normalizer": REPLACE_SPACES, "pre_tokenizer": None})
            for parse in (False, True):
                added = (t["content"] for t in content.get("added_tokens") or () if parse or not t["special"])
                self._needs_no_space[parse] = (" ", SPACE, *added)
        self._tokenizer = fastokens.Tokenizer.from_json_str(definition.decode())
        self._tokenizer.no_truncation()

    def left_to_reference(self, texts: list[str]) -> list[int]:
        """The numbers of the texts with a character or an added token on which the two libraries differ."""
        found = [] if self._differing is None else with_any_of(texts, self._differing)
        found += (number for token in self._overlapped for number, text in enumerate(texts) if token in text)
        return sorted(set(found))

    def encode(self, texts: list[str], form: Form) -> Documents:
        if not (others := self.left_to_reference(texts)):
            return self._encode(texts, form)
        own, plain = list(texts), Form(parse=form.parse)
        for number in others:
            own[number] = ""
        rows = _rows(self._encode(own, plain))
        theirs = _rows(self._reference().encode([texts[number] for number in others], plain))
        for number, row in zip(others, theirs, strict=True):
            rows[number] = row
        return from_rows(rows, form)

    def _encode(self, texts: list[str], form: Form) -> Documents:
        if beginnings := self._needs_no_space.get(form.parse):
            texts = [text if not text or text.startswith(beginnings) else " " + text for text in texts]
        ids, offsets = self._tokenizer.encode_batch_flat(texts, False, not form.parse)
        ends = np.frombuffer(offsets, np.int64)
        return joined(join_flat, np.frombuffer(ids, np.uint32), ends[1:] - ends[:-1], form)


def _rows(documents: Documents) -> list[np.ndarray]:
    tokens, lengths = documents
    return np.split(tokens, np.cumsum(lengths)[:-1])
