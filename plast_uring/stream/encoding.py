"""The tokenizer of a stream."""

import os
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from ..errors import DataError
from ..prepare.options import stored_dtype
from ..tokenizer import encoders, tokenizer, tokenizer_files

# Two tokenizers with one vocabulary and other rules seldom agree on this. Saved states depend on it.
_PROBE = "The  quick brown Fox's 12,345.678 jumps;\n\n\tdef unbelievably(x): return x ** 2  # café ﬁn 東京 Привет 🙂 "


class Encoding:
    """All loaders of a stream in one process share its encoder, which takes long to make."""

    def __init__(self, source: Any, bos: int | str | None, eos: int | str | None) -> None:
        files = tokenizer_files.locate(source)
        self._definition = files.definition
        self.tokenizer, encoder = tokenizer.load_with_encoder(files, bos, eos)
        self._encoders = {os.getpid(): encoder}  # a forked child may inherit its locks while they are held
        self.dtype = stored_dtype(None, self.tokenizer.highest_id)
        # Not the definition's hash, which differs between two ways to save one tokenizer.
        digest = xxhash.xxh3_64(self.tokenizer.record["vocabulary_sha256"].encode())
        for text in (_PROBE, *_PROBE.split()):
            try:
                digest.update(self.encode(encoder, [text], "a test")[0].tobytes())
            except DataError:  # a small one may have no way to spell it
                continue
        self.fingerprint = digest.hexdigest()

    def encoder(self) -> encoders.Encoder:
        if os.getpid() not in self._encoders:
            self._encoders[os.getpid()] = encoders.make_encoder(self._definition)
        return self._encoders[os.getpid()]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_encoders": {}}

    def encode(self, encoder: encoders.Encoder, texts: list[str], place: str) -> tuple[NDArray[Any], NDArray[np.int64]]:
        """The tokens of all documents back to back, and a length for each text: 0 if it gives no ids."""
        tokens, lengths = self.tokenizer.documents(encoder, texts, self.dtype, place)
        if len(lengths) < len(texts):
            lengths = np.array([len(self.tokenizer.documents(encoder, [text], self.dtype, place)[0]) for text in texts])
        return tokens, lengths
