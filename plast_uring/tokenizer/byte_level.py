"""Byte-level BPE as a `tokenizer.json` spells it, and a tiktoken encoding in that form."""

from collections.abc import Mapping
from typing import Any

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# A byte is spelled as the character with its number. The others, such as the space, get those from U+0100 on.
_SPELLING = {byte: 256 + i for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}
ALPHABET = frozenset(map(chr, [*_PRINTABLE, *_SPELLING.values()]))


def spelled(token: bytes) -> str:
    return token.decode("latin-1").translate(_SPELLING)


def listed_twice(vocabulary: Mapping[str, int]) -> list[str]:
    """The tokens that stand in it as plain text, such as a newline, and also in their byte-level spelling."""
    if ALPHABET.issuperset("".join(vocabulary)):
        return []
    return [token for token in vocabulary if not ALPHABET.issuperset(token) and spelled(token.encode()) in vocabulary]


def added_token(content: str, number: int, *, special: bool = True) -> dict[str, Any]:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": number, "content": content, **flags, "special": special}


def from_ranks(ranks: Mapping[bytes, int], pattern: str, special: Mapping[str, int]) -> dict[str, Any]:
    """The definition of a tiktoken encoding, in which any two parts merge that make a token, the lowest rank first."""
    vocabulary = {spelled(token): rank for token, rank in sorted(ranks.items(), key=lambda item: item[1])}
    merges = [
        f"{token[:at]} {token[at:]}"
        for token in vocabulary
        for at in range(1, len(token))
        if token[:at] in vocabulary and token[at:] in vocabulary
    ]
    vocabulary |= special  # the library renumbers an added token that the model lacks
    unused = set(range(max(vocabulary.values()))).difference(vocabulary.values())
    vocabulary |= {f"<|unused_{number}|>": number for number in sorted(unused)}  # fastokens takes no gaps
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    return {
        "version": "1.0",
        "added_tokens": [added_token(*item) for item in sorted(special.items(), key=lambda item: item[1])],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, level]},
        "decoder": level,
        "model": {"type": "BPE", "ignore_merges": True, "vocab": vocabulary, "merges": merges},
    }
