"""A tokenizer with its markers settled, which turns texts into documents."""

import hashlib
import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from .. import arguments
from ..errors import ArgumentError, DataError
from ..formats.native import reader as native
from ..text import _loops
from .encoders import Encoder, make_encoder
from .tokenizer_files import TokenizerFiles


@dataclass(frozen=True)
class Tokenizer:
    """Small plain data, which goes to a worker with each unit. An `Encoder` does the encoding itself."""

    record: dict[str, Any]  # what a manifest says about it
    highest_id: int
    bos: int | None
    eos: int | None

    def documents(
        self, encoder: Encoder, texts: list[str], dtype: np.dtype[Any], place: str = "the corpus"
    ) -> tuple[NDArray[Any], NDArray[np.int64]]:
        """The tokens of all documents back to back, and their lengths. A text that gives no ids is left out."""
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
        _loops.join(sources, markers[0], markers[1], tokens, lengths)
        return tokens, lengths


def load(files: TokenizerFiles, bos: int | str | None, eos: int | str | None) -> Tokenizer:
    return load_with_encoder(files, bos, eos)[0]


def load_with_encoder(files: TokenizerFiles, bos: int | str | None, eos: int | str | None) -> tuple[Tokenizer, Encoder]:
    try:
        encoder = make_encoder(files.definition)
        vocabulary = encoder.vocabulary()
        highest_id = max(vocabulary.values())
    except Exception as error:  # the older API raises plain Exception
        raise DataError(
            f"cannot load {files.name}: {str(error).rstrip('.')}. It must be a tokenizer.json, and one that "
            "tokenizers 1.0 has saved needs that version."
        ) from error
    if files.definition and orjson.loads(files.definition)["model"].get("dropout"):
        raise ArgumentError(f"{files.name} has BPE dropout, so its ids would be random. Set dropout to null in it.")

    def marker(name: str, value: Any) -> int | None:
        if isinstance(value, str) and value not in vocabulary:
            raise ArgumentError(f"{files.name} has no token {value!r}. Pass one of its tokens, or an id, as {name}.")
        if isinstance(value, str):
            return vocabulary[value]
        return None if value is None else arguments.integer(f"{name} for {files.name}", value, 0, highest_id)

    if eos == "auto" and (eos := files.declared_eos()) is None:
        raise ArgumentError(
            f"{files.name} does not declare an EOS token. Pass the token or its id as eos (--eos), "
            "or eos=None (--eos none) for documents with no end marker."
        )
    if bos == "auto":
        bos = _own_bos(encoder, vocabulary, files.name)
    record = {
        "file": None if files.definition is None else native.TOKENIZER_FILE,
        "sha256": hashlib.sha256(files.definition or b"bytes").hexdigest(),
        # The same for every version of the library, and for every way to save the tokenizer.
        "vocabulary_sha256": hashlib.sha256(orjson.dumps(vocabulary, option=orjson.OPT_SORT_KEYS)).hexdigest(),
    }
    return Tokenizer(record, highest_id, marker("bos", bos), marker("eos", eos)), encoder


def _own_bos(encoder: Encoder, vocabulary: dict[str, int], name: str) -> int | None:
    """The id that the tokenizer itself puts before a text, if any."""
    for text in itertools.chain("a", itertools.islice(vocabulary, 100)):  # a small one may have no way to spell "a"
        try:
            plain, marked = np.from_dlpack(encoder.encode([text])[0][0]).tolist(), encoder.with_own_markers(text)
        except Exception:
            continue
        starts = [i for i in range(len(marked)) if plain and marked[i : i + len(plain)] == plain]
        if starts in ([0], [1]):
            return marked[0] if starts == [1] else None
    raise ArgumentError(f"cannot tell which BOS {name} adds. Pass the token or its id as bos, or bos=None for none.")
