"""Text to ids, behind one interface: `tokenizers` 1.0, its older API, and our own `bytes`."""

import warnings
from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np

BYTES_EOS = "<eos>"
LARGE_JOB_BYTES = 32 * 2**20  # a quarter of a minute on one core with the older API


class Encoder(Protocol):
    def encode(self, texts: list[str]) -> tuple[list[Any], int]:
        """A DLPack source of int64 ids for each text that has any, and the number of all ids.

        No special tokens are added, and there is no truncation or padding. Text that spells a special one stays text.
        """

    def with_own_markers(self, text: str) -> list[int]:
        """Ids as the tokenizer would give them to a model."""

    def vocabulary(self) -> dict[str, int]: ...

    def decode(self, ids: list[int]) -> str:
        """Special tokens are spelled out. Every id must be in the vocabulary."""


def make_encoder(definition: bytes | None) -> Encoder:
    """From the content of a `tokenizer.json`. None stands for the `bytes` tokenizer."""
    if definition is None:
        return _Bytes()
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str(definition.decode())
    return _Compiled(tokenizer) if hasattr(tokenizer, "compile") else _Legacy(tokenizer)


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
            "tokenizers 0.2x is up to 40 times slower than 1.0, which gives the same ids. As "
            "transformers pins the old one, run this job in an environment of its own. In the checkout of plast_uring: "
            "`python -m venv fast && fast/bin/pip install . 'tokenizers>=1'`, then `fast/bin/plast-uring pretokenize` "
            "with the same arguments, which goes on from the finished units.",
            stacklevel=1,
        )
    return True


def _arrays(rows: Iterable[Any]) -> tuple[list[Any], int]:
    arrays = [np.array(ids, np.int64) for ids in rows if len(ids)]
    return arrays, sum(map(len, arrays))


class _Bytes:
    def encode(self, texts: list[str]) -> tuple[list[Any], int]:
        return _arrays(np.frombuffer(text.encode(), np.uint8) for text in texts)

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

    def encode(self, texts: list[str]) -> tuple[list[Any], int]:
        encodings = self._tokenizer.encode_batch(texts, add_special_tokens=False, encode_special_tokens=True)
        return [encoding.ids_dlpack for encoding in encodings if len(encoding)], sum(map(len, encodings))

    def with_own_markers(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text).ids)

    def vocabulary(self) -> dict[str, int]:
        return dict(self._tokenizer.get_vocab())

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))


class _Legacy(_Compiled):
    def __init__(self, tokenizer: Any) -> None:
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = True
        self._tokenizer = tokenizer

    def encode(self, texts: list[str]) -> tuple[list[Any], int]:
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return _arrays(encoding.ids for encoding in encodings)
