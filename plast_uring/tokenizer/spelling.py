"""Noticing text that spells the tokenizer's special tokens. It is most often joined documents, or rendered chat."""

import collections
import re
from collections.abc import Iterable, Mapping

import orjson

from .encoders import BYTES_EOS

_SAMPLE_CHARACTERS = 2**17
_CHARACTERS_PER_MARKER = 2**14  # warn if a marker occurs at least once in so many characters
_MIN_COUNT = 3
_KEPT = 32
_LIKE_A_MARKER = re.compile(r"<[^\s<>]{1,40}>|\[/?[A-Z_]{3,30}\]")
_CHARACTERS = ""  # among the counts, the size of the sample


class Sample:
    """Counts what looks like a marker in the first texts that it is given."""

    def __init__(self) -> None:
        self._counts: collections.Counter[str] = collections.Counter()
        self._characters = 0

    def add(self, texts: Iterable[str]) -> bool:
        """Count the markers in these texts until the sample is full. Returns whether it grew."""
        before = self._characters
        for whole in texts:
            if self._characters >= _SAMPLE_CHARACTERS:
                break
            text = whole[: _SAMPLE_CHARACTERS - self._characters]
            self._characters += len(text)
            for match in _LIKE_A_MARKER.finditer(text):
                is_alone = text[match.start() - 1 : match.end() + 1] == f"\n{match[0]}\n"  # as a separator stands
                self._counts[match[0]] += 1 + is_alone
        return self._characters > before

    def counts(self) -> dict[str, int]:
        return dict(self._counts.most_common(_KEPT)) | {_CHARACTERS: self._characters}


def warning(definition: bytes | None, samples: Iterable[Mapping[str, int]]) -> str | None:
    """The warning to give if the samples of a corpus often contain a special token, or else None."""
    total: collections.Counter[str] = collections.Counter()
    for counts in samples:
        total.update(counts)
    enough = max(_MIN_COUNT, total.pop(_CHARACTERS, 0) / _CHARACTERS_PER_MARKER)
    often = [text for text, count in total.most_common() if count >= enough]
    special = {BYTES_EOS}
    if definition is not None and (often := [text for text in often if orjson.dumps(text) in definition]):
        added = orjson.loads(definition).get("added_tokens") or ()
        special = {token["content"] for token in added if token.get("special")}
    return next(map(_message, filter(special.__contains__, often)), None)


def _message(marker: str) -> str:
    return (
        f"the corpus often contains {marker!r}. That is a special token, but it was tokenized as ordinary text. If "
        f"it is a line between documents in plain text, pass separator={marker!r} (--separator). If the text is "
        "rendered chat or has its special tokens on purpose, pass special_tokens='parse' (--special-tokens parse)."
    )
