"""`Tokenizer`, which turns texts into documents and ids into text."""

import contextlib
import functools
import itertools
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

from ..errors import ArgumentError, DataError
from ..formats.native import manifest
from .encoders import Documents, Encoder, Form, make_encoder

SPECIAL_TOKENS = ("text", "parse")

# Two tokenizers with one vocabulary and other rules seldom agree on this. Saved states depend on it.
_PROBE = "The  quick brown Fox's 12,345.678 jumps;\n\n\tdef unbelievably(x): return x ** 2  # café ﬁn 東京 Привет 🙂 "


@dataclass(eq=False, repr=False)
class Tokenizer:
    """A definition, and the markers around each document. A worker only encodes, so it leaves the other fields out."""

    definition: bytes | None  # the content of tokenizer.json; None for the `bytes` tokenizer
    record: dict[str, Any] = field(default_factory=dict)  # what a manifest says about it
    highest_id: int = 0
    bos: int | None = None
    eos: int | None = None
    special_tokens: str = "text"  # or "parse": text that spells one becomes its id
    _encoders: dict[int, Encoder] = field(default_factory=dict)  # by process: a fork may inherit locks that are held

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_encoders": {}}

    def encoder(self) -> Encoder:
        """It takes long to make, so it is kept."""
        if os.getpid() not in self._encoders:
            self._encoders[os.getpid()] = make_encoder(self.definition)
        return self._encoders[os.getpid()]

    def free_encoder(self) -> None:
        self._encoders.clear()

    def dtype(self, wanted: str | None = None) -> np.dtype[Any]:
        """In which its ids are stored: by default the narrowest."""
        highest = self.highest_id
        fitting = [name for name, largest in manifest.MAX_ID.items() if highest <= largest]
        if not fitting:
            raise ArgumentError(f"the tokenizer's highest id, {highest}, does not fit 31 bits. Use another tokenizer.")
        if wanted not in (None, *fitting):
            raise ArgumentError(f"dtype {wanted} cannot hold the tokenizer's highest id, {highest}. Leave dtype out.")
        return np.dtype(wanted or fitting[0])

    def encode(self, texts: list[str], place: str = "the corpus", dtype: np.dtype[Any] | None = None) -> Documents:
        """A document for each text, with the markers. One that gives no ids has no markers either: its length is 0."""
        form = Form(self.dtype() if dtype is None else dtype, self.bos, self.eos, self.special_tokens == "parse")
        encoder = self.encoder()
        try:
            return encoder.encode(texts, form)
        except MemoryError:
            raise
        except Exception as error:  # the older API raises plain Exception
            raise DataError(
                f"the tokenizer failed on a document in {place}: {error}. Use one that can encode any text."
            ) from None

    def documents(self, texts: list[str], dtype: np.dtype[Any], place: str = "the corpus") -> Documents:
        """Like `encode`, but a text that gives no ids is left out."""
        tokens, lengths = self.encode(texts, place, dtype)
        return tokens, lengths[lengths > 0]

    @functools.cached_property
    def fingerprint(self) -> str:
        """Of how it encodes. The definition's hash would differ between two ways to save one tokenizer."""
        digest = xxhash.xxh3_64(self.record["vocabulary_sha256"].encode())
        for text in (_PROBE, *_PROBE.split()):
            with contextlib.suppress(DataError):  # a small one may have no way to spell it
                digest.update(self.documents([text], self.dtype())[0].tobytes())
        return digest.hexdigest()

    def decode(self, ids: Iterable[int]) -> str:
        """An id that the tokenizer lacks is shown as `<id N>`. The library would drop it."""
        return "".join(
            self.encoder().decode(list(run)) if known else "".join(f"<id {i}>" for i in run)
            for known, run in itertools.groupby(ids, self._ids.__contains__)
        )

    def spelling(self, token: int) -> str:
        """As the vocabulary has it, where `decode` may change it."""
        return next((spelling for spelling, i in self.encoder().vocabulary().items() if i == token), "")

    @functools.cached_property
    def _ids(self) -> frozenset[int]:
        return frozenset(self.encoder().vocabulary().values())
