"""The reference encoders, behind one interface: `tokenizers` 1.0, its older API, and our own `bytes`."""

import re
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import orjson
from numpy.typing import NDArray

from . import byte_level
from ._join import join_exported, join_flat

Documents = tuple[NDArray[Any], NDArray[np.int64]]  # the tokens of all back to back, and the length of each

BYTES_EOS = "<eos>"
LARGE_JOB_BYTES = 32 * 2**20  # a quarter of a minute on one core with the older API


class Form(NamedTuple):
    """How texts become documents."""

    dtype: np.dtype[Any] = np.dtype(np.uint32)
    bos: int | None = None
    eos: int | None = None
    parse: bool = False  # whether text that spells a special token becomes its id


class Encoder(Protocol):
    def encode(self, texts: list[str], form: Form) -> Documents:
        """A text that gives no ids gets no markers, and the length 0. There is no truncation or padding."""

    def with_own_markers(self, text: str) -> list[int]:
        """Ids as the tokenizer would give them to a model."""

    def vocabulary(self) -> dict[str, int]: ...

    def decode(self, ids: list[int]) -> str:
        """Special tokens are spelled out. Every id must be in the vocabulary."""


def make_encoder(definition: bytes | None) -> Encoder:
    """Load the reference encoder from the content of a `tokenizer.json`. None stands for `bytes`."""
    if definition is None:
        return _Bytes()
    from tokenizers import Tokenizer

    if is_slow():
        return _Legacy(Tokenizer.from_str(definition.decode()))
    content = orjson.loads(definition)
    is_byte_level = b'"ByteLevel"' in orjson.dumps(content.get("pre_tokenizer"))
    if is_byte_level and (twice := byte_level.listed_twice(content["model"]["vocab"])):
        return _Unambiguous(content, twice)
    del content
    return _Compiled(Tokenizer.from_str(definition.decode()))


def library_version() -> tuple[int, ...]:
    import tokenizers

    return tuple(map(int, re.findall("[0-9]+", tokenizers.__version__)[:3]))


def use_one_thread() -> None:
    """For a worker process. The older API reads only TOKENIZERS_PARALLELISM, from the environment."""
    import tokenizers

    if hasattr(tokenizers, "set_max_threads"):
        tokenizers.set_max_threads(1)


def is_slow() -> bool:
    """Whether the installed library has the older API."""
    import tokenizers

    return not hasattr(tokenizers.Tokenizer, "compile")


def warn_if_slow(text_bytes: int) -> bool:
    """Whether the job is large. If so, and it runs on the older API, a warning gives the way out."""
    if text_bytes < LARGE_JOB_BYTES:
        return False
    if is_slow():
        warnings.warn(
            "tokenizers 0.2x is up to 40 times slower than 1.0, and this job cannot use fastokens (docs/tokenizers.md "
            "says why). transformers needs the old version, so for speed run the job in a separate environment. In "
            "the checkout of plast_uring: `python -m venv fast && fast/bin/pip install . 'tokenizers>=1'`, then "
            "`fast/bin/plast-uring pretokenize` with the same arguments.",
            stacklevel=1,
        )
    return True


def joined(write: Callable[..., None], ids: Any, counts: NDArray[np.int64], form: Form) -> Documents:
    """Documents from the ids of some texts, in the shape that `write` takes, and the number that each text has."""
    bos, eos = (-1 if marker is None else marker for marker in (form.bos, form.eos))
    lengths = counts + (counts > 0) * ((bos >= 0) + (eos >= 0))
    tokens = np.empty(lengths.sum(), form.dtype)
    write(ids, counts, bos, eos, tokens)
    return tokens, lengths


def from_rows(rows: Sequence[Any], form: Form) -> Documents:
    """Make documents from a list or an array of ids for each text."""
    ids = np.concatenate([np.empty(0, np.uint32), *(np.asarray(row, np.uint32) for row in rows)])
    return joined(join_flat, ids, _counts(rows), form)


def from_packed(texts: list[str], form: Form) -> Documents:
    """Make documents from rows of ids that `text/id_rows.py` has packed into strings."""
    return joined(join_flat, np.frombuffer("".join(texts).encode("latin-1"), np.uint32), _counts(texts) // 4, form)


def _counts(rows: Sequence[Any]) -> NDArray[np.int64]:
    return np.fromiter(map(len, rows), np.int64, len(rows))


class _Bytes:
    def encode(self, texts: list[str], form: Form) -> Documents:
        rows = [text.encode() for text in texts]
        if form.parse:  # UTF-8 never has the byte 255
            rows = [row.replace(BYTES_EOS.encode(), b"\xff") for row in rows]
        ids = np.frombuffer(b"".join(rows), np.uint8).astype(np.uint32)
        if form.parse:
            ids[ids == 255] = 256
        return joined(join_flat, ids, _counts(rows), form)

    def with_own_markers(self, text: str) -> list[int]:
        return list(text.encode())

    def vocabulary(self) -> dict[str, int]:
        return {f"<0x{byte:02X}>": byte for byte in range(256)} | {BYTES_EOS: 256}

    def decode(self, ids: list[int]) -> str:
        return b"".join(bytes([i]) if i < 256 else BYTES_EOS.encode() for i in ids).decode(errors="replace")


class _Compiled:
    def __init__(self, tokenizer: Any) -> None:
        tokenizer.padding = tokenizer.truncation = None
        self._tokenizer = tokenizer.compile()

    def encode(self, texts: list[str], form: Form) -> Documents:
        encodings = self._tokenizer.encode_batch(texts, add_special_tokens=False, encode_special_tokens=not form.parse)
        sources = [encoding.ids_dlpack if len(encoding) else None for encoding in encodings]
        return joined(join_exported, sources, _counts(encodings), form)

    def with_own_markers(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text).ids)

    def vocabulary(self) -> dict[str, int]:
        return dict(self._tokenizer.get_vocab())

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))


class _Unambiguous(_Compiled):
    """For a vocabulary with tokens that are `listed_twice`. Of the two ids, 1.0 picks one at random as it loads.

    0.2x always takes that of the byte-level spelling. So the model gets another name for the plain one.
    """

    def __init__(self, content: dict[str, Any], twice: list[str]) -> None:
        from tokenizers import Tokenizer

        model = content["model"]["vocab"]
        self._plain = {token: model.pop(token) for token in twice}
        self._spelled = {number: model[byte_level.spelled(token.encode())] for token, number in self._plain.items()}
        self._stand_ins = {f"<|plain_{number}|>": number for number in self._plain.values()}
        model |= self._stand_ins
        # An added token that the model now lacks gets a new id. Those come last, so that all others keep theirs.
        content["added_tokens"] = sorted(content.get("added_tokens") or (), key=lambda t: t["content"] in self._plain)
        super().__init__(Tokenizer.from_str(orjson.dumps(content).decode()))
        new_ids = super().vocabulary()
        self._real_ids = {new_ids[token]: number for token, number in self._plain.items() if token in new_ids}

    def encode(self, texts: list[str], form: Form) -> Documents:
        ids, counts = super().encode(texts, Form(parse=form.parse))
        for new, real in self._real_ids.items():
            ids[ids == new] = real
        return joined(join_flat, ids, counts, form)

    def with_own_markers(self, text: str) -> list[int]:
        return [self._real_ids.get(i, i) for i in super().with_own_markers(text)]

    def vocabulary(self) -> dict[str, int]:
        return {token: i for token, i in super().vocabulary().items() if token not in self._stand_ins} | self._plain

    def decode(self, ids: list[int]) -> str:
        return super().decode([self._spelled.get(i, i) for i in ids])


class _Legacy(_Compiled):
    def __init__(self, tokenizer: Any) -> None:
        tokenizer.no_padding()
        tokenizer.no_truncation()
        self._tokenizer = tokenizer
        self._lock = threading.Lock()  # whether special tokens are parsed is a setting of the whole object

    def encode(self, texts: list[str], form: Form) -> Documents:
        with self._lock:
            self._tokenizer.encode_special_tokens = not form.parse
            encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return from_rows([encoding.ids for encoding in encodings], form)
