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
from numpy.typing import NDArray

from ..errors import ArgumentError, DataError
from ..formats.native import manifest
from ._join import join
from .encoders import Encoder, make_encoder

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

    def documents(
        self, texts: list[str], dtype: np.dtype[Any], place: str = "the corpus"
    ) -> tuple[NDArray[Any], NDArray[np.int64]]:
        """The tokens of all documents back to back, and their lengths. A text that gives no ids is left out."""
        encoder = self.encoder()
        try:
            sources, count = encoder.encode([text for text in texts if text])
        except MemoryError:
            raise
        except Exception as error:  # the older API raises plain Exception
            raise DataError(
                f"the tokenizer failed on a document in {place}: {error}. Use one that can encode any text."
            ) from None
        markers = [-1 if marker is None else marker for marker in (self.bos, self.eos)]
        tokens = np.empty(count + len(sources) * (2 - markers.count(-1)), dtype)
        lengths = np.empty(len(sources), np.int64)
        join(sources, markers[0], markers[1], tokens, lengths)
        return tokens, lengths

    def encode(self, texts: list[str], place: str) -> tuple[NDArray[Any], NDArray[np.int64]]:
        """Like `documents` in the narrowest dtype, but with a length for each text: 0 if it gives no ids."""
        dtype = self.dtype()
        tokens, lengths = self.documents(texts, dtype, place)
        if len(lengths) < len(texts):
            lengths = np.array([len(self.documents([text], dtype, place)[0]) for text in texts])
        return tokens, lengths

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

    @functools.cached_property
    def _ids(self) -> frozenset[int]:
        return frozenset(self.encoder().vocabulary().values())
