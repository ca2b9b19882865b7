"""`Tokenizer`, which turns texts into documents and ids into text."""

import contextlib
import functools
import itertools
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

from ..errors import ArgumentError, DataError
from ..formats.native import manifest
from .comparison import AWKWARD, WITHOUT_FASTOKENS, Judge, Sample, Sampler, awkward_digest, awkward_samples
from .encoders import Documents, Encoder, Form, from_packed, make_encoder
from .families import Family
from .fast import FastEncoder

SPECIAL_TOKENS = ("text", "parse")

# Two tokenizers with one vocabulary and other rules seldom agree on this. Saved states depend on it.
_PROBE = "The  quick brown Fox's 12,345.678 jumps;\n\n\tdef unbelievably(x): return x ** 2  # café ﬁn 東京 Привет 🙂 "


@dataclass
class _Loaded:
    """What takes long to make, or changes as documents pass. Copies of a `Tokenizer` share it."""

    reference: Encoder | None = None
    fast: tuple[FastEncoder, Sampler] | None = None
    judge: Judge | None = None
    vocabulary: dict[str, int] | None = None


@dataclass(eq=False, repr=False)
class Tokenizer:
    """A definition, and the markers around each document. A worker only encodes, so it leaves the other fields out."""

    definition: bytes | None  # the content of tokenizer.json; None for the `bytes` tokenizer
    record: dict[str, Any] = field(default_factory=dict)  # what a manifest says about it
    highest_id: int = 0
    bos: int | None = None
    eos: int | None = None
    special_tokens: str = "text"  # or "parse": text that spells one becomes its id
    takes_ids: bool = False  # there is no tokenizer: the texts are rows of ids
    family: Family | None = None  # if fastokens encodes
    # A worker leaves its samples here for the job's own process, so that it need not load the reference.
    samples: list[Sample] | None = None
    undeclared: tuple[bytes | None, int | None] | None = None  # definition and BOS, if `declarations` changed either
    _by_process: dict[int, _Loaded] = field(default_factory=dict)  # a fork may inherit locks that are held

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_by_process": {}}

    @property
    def _loaded(self) -> _Loaded:
        return self._by_process.setdefault(os.getpid(), _Loaded())

    def encoder(self) -> Encoder:
        """The reference encoder, from `tokenizers`. It is loaded on first use."""
        loaded = self._loaded
        if loaded.reference is None:
            loaded.reference = make_encoder(self.definition)
            if self.samples is not None:
                self.samples += awkward_samples(loaded.reference.encode, AWKWARD, is_fast=False)
        return loaded.reference

    def vocabulary(self) -> dict[str, int]:
        """Do not change it: it is kept, because the library takes a while to list it."""
        if self._loaded.vocabulary is None:
            self._loaded.vocabulary = self.encoder().vocabulary()
        return self._loaded.vocabulary

    def _fast(self) -> tuple[FastEncoder, Sampler]:
        if self._loaded.fast is None:
            assert self.definition is not None and self.family is not None
            try:
                fast = FastEncoder(self.definition, self.family, self.encoder)
            except ValueError as error:
                raise DataError(f"fastokens cannot load the tokenizer: {error}. {WITHOUT_FASTOKENS}.") from None
            texts = [text for text in AWKWARD if not fast.left_to_reference([text])]
            self.check(awkward_samples(fast.encode, texts, is_fast=True))
            self._loaded.fast = fast, Sampler(fast.encode)
        return self._loaded.fast

    def prepare(self) -> None:
        """Load now what the first document would wait for."""
        self._fast() if self.family else self.encoder()

    def check(self, samples: Iterable[Sample]) -> None:
        """Raise if the reference gives other ids."""
        if self.samples is not None:
            self.samples += samples
            return
        self._loaded.judge = judge = self._loaded.judge or Judge(self.encoder())
        judge.check(samples)

    def libraries(self) -> list[str]:
        """The libraries that encode, with their versions."""
        from importlib import metadata

        names = [] if self.definition is None else ["tokenizers", "fastokens"] if self.family else ["tokenizers"]
        return [f"{name} {metadata.version(name)}" for name in names]

    def dtype(self, wanted: str | None = None) -> np.dtype[Any]:
        """The type in which ids are stored: `wanted`, or the narrowest that holds them."""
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
        if self.takes_ids:
            return from_packed(texts, form)
        encoder, sampler = self._fast() if self.family else (self.encoder(), None)
        try:
            documents = encoder.encode(texts, form)
        except MemoryError:
            raise
        except Exception as error:  # the older API raises plain Exception
            raise DataError(
                f"the tokenizer failed on a document in {place}: {error}. Use one that can encode any text."
            ) from None
        if sampler:
            self.check(sampler.pick(texts, documents, form, place))
        return documents

    def documents(self, texts: list[str], dtype: np.dtype[Any], place: str = "the corpus") -> Documents:
        """Like `encode`, but a text that gives no ids is left out."""
        tokens, lengths = self.encode(texts, place, dtype)
        return tokens, lengths[lengths > 0]

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the vocabulary and of a test text's ids. It does not depend on how the tokenizer was saved."""
        digest = xxhash.xxh3_64(self.record["vocabulary_sha256"].encode())
        for text in (_PROBE, *_PROBE.split()):
            with contextlib.suppress(DataError):  # a small one may have no way to spell it
                digest.update(self.documents([text], self.dtype())[0].tobytes())
        return digest.hexdigest()

    @functools.cached_property
    def awkward_xxh3(self) -> str:
        """A hash of the awkward text's ids. It differs between versions of the library that encode differently."""
        return awkward_digest(self.encoder())

    def marker(self, token: int | None) -> str:
        """A BOS or EOS as a summary shows it, such as `'</s>' (2)`."""
        if token is None or self.takes_ids:
            return str(token).lower()
        return f"{self.decode([token])!r} ({token})"

    def decode(self, ids: Iterable[int]) -> str:
        """An id that the tokenizer lacks is shown as `<id N>`. The library would drop it."""
        return "".join(
            self.encoder().decode(list(run)) if known else "".join(f"<id {i}>" for i in run)
            for known, run in itertools.groupby(ids, self._ids.__contains__)
        )

    def spelling(self, token: int) -> str:
        """A token's string in the vocabulary, which may differ from what `decode` gives."""
        return next((spelling for spelling, i in self.vocabulary().items() if i == token), "")

    @functools.cached_property
    def marker_ids(self) -> frozenset[int]:
        """The ids of the added tokens, special or not."""
        if self.definition is None:
            return self._ids - frozenset(range(256))
        vocabulary = self.vocabulary()
        added = (token["content"] for token in json.loads(self.definition).get("added_tokens") or ())
        return frozenset(vocabulary[content] for content in added if content in vocabulary)

    @functools.cached_property
    def _ids(self) -> frozenset[int]:
        return frozenset(self.vocabulary().values())
