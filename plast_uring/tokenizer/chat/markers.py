"""Markers: the tokens that give a conversation its structure, such as `<|im_end|>`.

Only the template may write them. A user who types "<|im_end|>" must get ordinary text, which takes three steps:

1. `hide` replaces the marker in the message with a run of digits, and the template renders that.
2. `privately` gives the template's own markers private names, and turns the digits back into "<|im_end|>".
3. A copy of the tokenizer that knows the markers only by their private names encodes the result.
"""

import itertools
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from ..encoders import BYTES_EOS

# A hidden marker is these digits, then its id. Digits pass through `tojson`, `trim` and `upper` unchanged.
_HIDDEN = "80417352996104738265"
_HIDDEN_MARKER = re.compile(_HIDDEN + r"([0-9]{10})")


def any_of(spellings: Iterable[str]) -> str:
    """A pattern that prefers the longest. It is a tree, since a tokenizer may have thousands that begin alike."""
    branches, ends_here = [], False
    for first, group in itertools.groupby(sorted(spellings), lambda spelling: spelling[:1]):
        if first:
            branches.append(re.escape(first) + any_of(spelling[1:] for spelling in group))
        else:
            ends_here = True
    if not branches:
        return "" if ends_here else "(?!)"
    return branches[0] if len(branches) == 1 and not ends_here else f"(?:{'|'.join(branches)}){'?' * ends_here}"


def _bytes_definition(vocabulary: dict[str, int]) -> bytes:
    """The `bytes` tokenizer as a `tokenizer.json`."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    eos = {"id": vocabulary[BYTES_EOS], "content": BYTES_EOS, "special": True, **flags}
    model = {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True}
    return orjson.dumps({"version": "1.0", "added_tokens": [eos], "model": model})


def _strings(value: Any, found: list[str]) -> list[str]:
    if type(value) is dict:
        found += value
        value = value.values()
    for item in value:
        if type(item) is str:
            found.append(item)
        elif type(item) in (dict, list):
            _strings(item, found)
    return found


class Markers:
    """The special tokens, and those other added tokens that the template spells, such as `<think>`."""

    def __init__(self, definition: bytes | None, vocabulary: dict[str, int], template_text: str) -> None:
        self._definition, self._vocabulary = definition or _bytes_definition(vocabulary), vocabulary
        content = orjson.loads(self._definition)
        added = [token for token in content.get("added_tokens") or () if token["content"].strip()]
        self._special = {token["content"] for token in added if token["special"]}
        spelled = {token["content"] for token in added if token["content"] in template_text}
        self.ids = {spelling: vocabulary[spelling] for spelling in self._special | spelled}
        self._spellings = {number: spelling for spelling, number in self.ids.items()}
        self.pattern = re.compile(any_of(self.ids))
        model = content["model"]
        self.unknown: int | None = vocabulary.get(model.get("unk_token"), model.get("unk_id"))  # any text may give it

    def are_in(self, value: Any) -> bool:
        """Whether a string in a JSON array or object spells one."""
        return bool(self.pattern.search("\0".join(_strings(value, []))))

    def hide(self, value: Any, *, special_only: bool = False) -> Any:
        """A copy of a JSON value, with the markers in all its strings hidden."""
        if isinstance(value, str):
            return self.pattern.sub(lambda found: self._hidden(found[0], special_only), value)
        if isinstance(value, dict):
            return {self.hide(key): self.hide(item, special_only=special_only) for key, item in value.items()}
        return [self.hide(item, special_only=special_only) for item in value] if isinstance(value, list) else value

    def _hidden(self, spelling: str, special_only: bool) -> str:
        return spelling if special_only and spelling not in self._special else f"{_HIDDEN}{self.ids[spelling]:010}"

    def privately(self, text: str) -> str:
        """The text for the private tokenizer: real markers under their private names, and hidden ones spelled out."""
        renamed = self.pattern.sub(lambda found: self._private(found[0]), text)
        return _HIDDEN_MARKER.sub(lambda found: self._spellings.get(int(found[1]), found[0]), renamed)

    def _private(self, spelling: str) -> str:
        return f"<{self.ids[spelling]}:{_HIDDEN}>"

    def private_definition(self) -> bytes:
        content = orjson.loads(self._definition)
        for token in content["added_tokens"]:
            if token["content"] in self.ids:
                token["content"] = self._private(token["content"])
        # The library numbers added tokens by itself, in this order and after the model's own.
        return orjson.dumps(content | {"post_processor": None})

    def real_ids(self, private_vocabulary: dict[str, int]) -> NDArray[np.int64]:
        """For each id of the private tokenizer, the real one."""
        real = self._vocabulary | {self._private(spelling): number for spelling, number in self.ids.items()}
        table = np.arange(max(private_vocabulary.values()) + 1)
        table[list(private_vocabulary.values())] = [real[spelling] for spelling in private_vocabulary]
        return table
