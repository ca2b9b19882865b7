"""What a dataset's ids mean: by its own tokenizer, or by one that the user names."""

import functools
import hashlib
import itertools
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ..errors import ArgumentError
from ..files import access
from ..formats import Layout
from ..formats.native import manifest
from ..formats.native import reader as native
from . import tokenizer as tokenizers
from . import tokenizer_files
from .encoders import Encoder, make_encoder

_BYTES_SHA256 = hashlib.sha256(b"bytes").hexdigest()


@dataclass
class Vocabulary:
    record: dict[str, Any]  # what a manifest says about the tokenizer
    definition: bytes | None
    highest_id: int

    def decode(self, ids: Iterable[int]) -> str:
        """An id that the tokenizer lacks is shown as `<id N>`. The library would drop it."""
        return "".join(
            self._encoder.decode(list(run)) if known else "".join(f"<id {i}>" for i in run)
            for known, run in itertools.groupby(ids, self._ids.__contains__)
        )

    @functools.cached_property
    def _encoder(self) -> Encoder:
        return make_encoder(self.definition)

    @functools.cached_property
    def _ids(self) -> frozenset[int]:
        return frozenset(self._encoder.vocabulary().values())


def named(tokenizer: Any) -> Vocabulary:
    """From whatever `pretokenize` takes."""
    files = tokenizer_files.locate(tokenizer)
    loaded = tokenizers.load(files, None, None)
    return Vocabulary(loaded.record, files.definition, loaded.highest_id)


def of(layout: Layout, given: Vocabulary | None = None) -> Vocabulary | None:
    """`given`, unless the dataset is known to have another. Without it, the dataset's own, if it has one."""
    folder = os.path.dirname(layout.shards[0].path)
    access.return_to(layout.shards[0].path)
    if given is None:
        return stored_in(folder, manifest.read(folder)) if layout.format == native.NAME else None
    if layout.vocabulary not in (None, given.record["vocabulary_sha256"]):
        raise ArgumentError(f"{folder} was made with another tokenizer. Leave tokenizer out: its own is used.")
    return given


def stored_in(folder: str, content: manifest.Manifest) -> Vocabulary | None:
    record = content.tokenizer
    if record["file"] is None:
        return Vocabulary(record, None, content.highest_id) if record.get("sha256") == _BYTES_SHA256 else None
    file = access.find(os.path.join(folder, record["file"]))
    definition = file.read(0, file.size)
    if hashlib.sha256(definition).hexdigest() != record.get("sha256"):
        raise access.damaged(file.path, f"its SHA-256 is not the one in {manifest.NAME}")
    return Vocabulary(record, definition, content.highest_id)
