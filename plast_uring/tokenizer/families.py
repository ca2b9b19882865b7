"""Which tokenizers fastokens may encode: those whose pipeline the tests have shown to give the reference's ids.

The reference is the installed `tokenizers`. To add a family, give it a line in tests/support/families.py first.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from . import byte_level

SPACE = "\u2581"  # as SentencePiece spells it
OLDEST_REFERENCE = (0, 21, 4)  # in older versions, \p{L} does not match thousands of newer letters

_MAX_OVERLAPPED = 4  # every document is searched for each
_BYTES_OF_UTF_8 = frozenset(byte_level.spelled(bytes([*range(0xC0), *range(0xC2, 0xF5)])))  # GPT-NeoX has no others
_ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LLAMA_3 = _ENDING + "|" + _LEAD + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _BLANKS
_QWEN = _ENDING + "|" + _LEAD + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _BLANKS
_QWEN_3_5 = _ENDING + "|" + _LEAD + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + _BLANKS
_CASED = f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"
_O200K = "".join(f"{word}{_ENDING}?|" for word in _CASED) + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _BLANKS
_TEKKEN = "|".join(_CASED) + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _BLANKS
_DEEPSEEK = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
)
_SPLITS = {(GPT_2,), (LLAMA_3,), (_QWEN,), (_QWEN_3_5,), (_O200K,), (_TEKKEN,), _DEEPSEEK}
_PREPEND = {"type": "Prepend", "prepend": SPACE}
REPLACE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
_METASPACE = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": "first", "split": False}

# Code points in hexadecimal. To the reference, a long s after an apostrophe is the ending 's.
_LONG_S = "17F"
# fastokens and tokenizers 0.2x normalize by Unicode 9, and tokenizers 1.0 by 17. These combine only in the latter.
_NEWER_THAN_UNICODE_9 = """
7FD 897-89F 8CA-8D3 9FE C3C D3B-D3C EBA 1715 1ABF-1AEB 1DF6-1DFA A82C 105C0-105F3 10D24-10D27 10D69-10D6D 10EAB-10EAC
10EFA-10EFF 10F46-10F50 10F82-10F85 11070 1133B 11380-113E2 1145E 11839-1183A 11930-11943 119E0 11A34 11A47 11A99
11D42-11D45 11D97 11F41-11F42 1611E-1612F 16D63-16D6A 16FF0-16FF1 1E08F 1E130-1E136 1E2AE 1E2EC-1E2EF 1E4EC-1E4EF
1E5EE-1E5EF 1E6E3-1E6F5
"""


class Family(NamedTuple):
    differing: tuple[range, ...] = ()  # a document with one of these code points goes to the reference
    has_metaspace: bool = False  # a step that fastokens lacks
    overlapped: tuple[str, ...] = ()  # a document that spells one of these added tokens goes to the reference too


def family_of(content: Mapping[str, Any], reference: tuple[int, ...]) -> Family | None:
    """The family of a parsed `tokenizer.json`, given the reference's version. None if fastokens must not encode."""
    if reference < OLDEST_REFERENCE:
        return None
    try:
        model, added = content["model"], content.get("added_tokens") or []
        if not _is_plain_bpe(model) or not _are_plain(added, model["vocab"]):
            return None
        normalizers = _steps(content.get("normalizer"), "normalizers")
        splitters = _steps(content.get("pre_tokenizer"), "pretokenizers")
        if model.get("byte_fallback"):
            return _sentence_piece(normalizers, splitters, model["vocab"], added)
        patterns = _patterns(splitters)
        is_known = patterns in _SPLITS and normalizers in ([], [{"type": "NFC"}])
        overlapped = tuple(_overlapped(added))
        if not is_known or not model["vocab"].keys() >= _BYTES_OF_UTF_8 or len(overlapped) > _MAX_OVERLAPPED:
            return None
    except (LookupError, TypeError, AttributeError):  # the reference says what is wrong with it, if anything
        return None
    differing = _LONG_S * (_ENDING in patterns[0]) + _NEWER_THAN_UNICODE_9 * bool(normalizers and reference >= (1,))
    spans = (span.split("-") for span in differing.split())
    return Family(tuple(range(int(span[0], 16), int(span[-1], 16) + 1) for span in spans), overlapped=overlapped)


def _steps(step: Mapping[str, Any] | None, key: str) -> list[Mapping[str, Any]]:
    return [] if step is None else step[key] if step["type"] == "Sequence" else [step]


def _is_plain_bpe(model: Mapping[str, Any]) -> bool:
    """fastokens also wants ids without a gap."""
    unusual = any(model.get(key) for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"))
    is_bpe = model.get("type", "BPE") == "BPE" and "merges" in model
    return is_bpe and not unusual and sorted(model["vocab"].values()) == list(range(len(model["vocab"])))


def _are_plain(added: Sequence[Mapping[str, Any]], vocabulary: Mapping[str, int]) -> bool:
    """Whether both libraries number the added tokens alike, as the reference ignores the file's numbers."""
    new_ids = itertools.count(len(vocabulary))
    for token in added:
        if token["single_word"]:  # the two see the ends of words in different places
            return False
        if token["id"] != (vocabulary[token["content"]] if token["content"] in vocabulary else next(new_ids)):
            return False
    return True


def _overlapped(added: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """The added tokens within which one of the other kind may start.

    The reference looks for those that are `normalized` in a second pass, and fastokens for all at once.
    """
    kinds = [[token["content"] for token in added if token["normalized"] == kind] for kind in (False, True)]
    for outer, inner in (kinds, kinds[::-1]):
        beginnings = {token[:stop] for token in inner for stop in range(1, len(token) + 1)}
        whole = "\0".join(outer)
        enclosed = [token for token in inner if token in whole]
        for token in outer:
            if any(token[at:] in beginnings for at in range(len(token))) or any(map(token.__contains__, enclosed)):
                yield token


def _patterns(splitters: Sequence[Mapping[str, Any]]) -> tuple[str, ...]:
    """The regular expressions that split the text of a byte-level BPE. Empty if it does anything else."""
    *splits, last = splitters
    if last["type"] != "ByteLevel" or last["add_prefix_space"]:
        return ()
    if last.get("use_regex", True):
        return () if splits else (GPT_2,)
    patterns = tuple(split["pattern"]["Regex"] for split in splits)
    ways = {(split["type"], split["behavior"], split["invert"]) for split in splits}
    is_olmo_2 = patterns == (LLAMA_3,) and ways == {("Split", "Removed", True)}
    return patterns if is_olmo_2 or ways == {("Split", "Isolated", False)} else ()


def _sentence_piece(
    normalizers: Sequence[Mapping[str, Any]],
    splitters: Sequence[Mapping[str, Any]],
    vocabulary: Mapping[str, int],
    added: Sequence[Mapping[str, Any]],
) -> Family | None:
    # fastokens gives a token such as <unk> for its spelling, if the characters of that are no tokens themselves.
    needed = {*"".join(vocabulary), *(f"<0x{byte:02X}>" for byte in range(256))}
    if not vocabulary.keys() >= needed or any(token["normalized"] for token in added):
        return None
    if (normalizers, splitters) == ([_PREPEND, REPLACE_SPACES], []):
        return Family()
    minds_spaces = any(t["lstrip"] or t["content"][0] in (" ", SPACE) for t in added)
    if (normalizers, splitters) == ([], [_METASPACE]) and not minds_spaces:
        return Family(has_metaspace=True)
    return None
