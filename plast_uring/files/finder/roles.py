"""Recognising files that lie beside the data but are not data: READMEs, scripts, statistics, masks and labels."""

import os
import re
from collections.abc import Sequence
from typing import Protocol

from ...errors import ArgumentError
from . import names
from .decisions import PassedOver, warn

_SIDE_FILE = re.compile(
    r"\..*|_success|_(common_)?metadata|(md5|sha[0-9]+)sums(\.txt)?|.*\.(idx|index|crc|md5|sha[0-9]+)"
    r"|(readme([._-][a-z]{2}([_-][a-z]{2})?)?|licen[cs]e(-[a-z]+)?|notice|copying)(\.(md|txt|rst))?"
    r"|(_?index|dataset_infos?|dataset_dict|state|manifest|metadata)\.json|(?-i:README|LICEN[CS]E)[._-].*\.(md|txt|rst)",
    re.IGNORECASE | re.DOTALL,
)


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


PROSE = _set(".txt .text .md .markdown .rst")
_RECORDS = _set(".json .jsonl .ndjson .csv .tsv .tab .parquet .arrow .feather .vortex .tar .tgz .wet")
_SCRIPTS = _set(".py .sh .slurm .ipynb .yaml .yml .toml .cfg .ini .bib .cff .js .css")
_NO_TEXT = _set(".png .jpg .jpeg .gif .svg .webp .ico .pdf .mp0 .wav .flac .pyc .pkl .model .db")  # as in a shape
# Words for what describes a corpus. One makes a file a suspect, and its content decides.
_ABOUT_TEXT = _set(
    "url link checksum sum hash md sha file filelist list path index manifest meta metadata attribute signal stat "
    "statistic count summary report log config schema info vocab merge tokenizer requirement download completion "
    "changelog citation card datasheet contributing"
)
_FEW_SHAPES = 16

NO_TOKENS = "masks, labels or the like, not tokens"
_NEVER_TOKENS = _set("mask masks labels offsets lengths")
_ABOUT_TOKENS = _NEVER_TOKENS | _set(
    "label loss attention offset length lens sizes position positions segment type weights scores boundaries idx index"
)
_TOKENS = _set("token tokens input inputs id ids text data doc")
_MEGATRON_KEY = re.compile(r"(.*)_([^_/]+_(?:document|sentence))\.(?:bin|idx)")


class Texts(Protocol):
    """What the rules have to ask about a file's content."""

    @property
    def takes_any_suffix(self) -> bool:
        """Whether the user has said that the files are plain text, as for a corpus of code."""

    def is_listing(self, path: str) -> bool:
        """Whether each line gives a URL, a checksum or a file's name."""

    def is_settings(self, path: str) -> bool:
        """Whether it is one JSON object."""

    def has_documents(self, path: str, like: str | None) -> bool | None:
        """Whether it has a column that is named as text, or that the file `like` has too. None if it cannot be read."""


def is_side_file(path: str) -> bool:
    """Whether it is hidden, or is named like a card, a licence, a checksum or an index."""
    return _SIDE_FILE.fullmatch(os.path.basename(path)) is not None


def is_json(path: str) -> bool:
    """Whether it is named like rows of JSON, compressed or not."""
    return names.stem_and_suffix(path)[1] in (".json", ".jsonl", ".ndjson") and not is_side_file(path)


def only_text(files: Sequence[str], texts: Texts, passed_over: PassedOver) -> list[str]:
    """Drop the files that only describe the corpus. If there are no other files, keep them as the corpus."""
    groups = names.by_shape(files)
    suffixes = {shape: names.stem_and_suffix(shape)[1] for shape in groups}
    suspects = set(filter(_names_a_role, groups))
    records = [shape for shape in groups if suffixes[shape] in _RECORDS and shape not in suspects]
    main = max(records, key=lambda shape: (len(groups[shape]), suffixes[shape] != ".json"), default=None)
    like = groups[main][0] if main else None
    is_few = len(groups) - len(records) <= _FEW_SHAPES
    few_objects = sum(suffixes[shape] == ".json" for shape in records) <= _FEW_SHAPES

    def is_about(shape: str, path: str) -> bool:
        suffix, is_lone = suffixes[shape], len(groups[shape]) == 1
        if suffix in _NO_TEXT or suffix in _SCRIPTS:
            return suffix in _NO_TEXT or bool(main) or not texts.takes_any_suffix
        if suffix in _RECORDS:
            is_stray = is_lone and suffix == ".json" and few_objects and shape != main
            is_doubtful = shape in suspects or (is_stray and texts.is_settings(path))
            if not is_doubtful or (answer := texts.has_documents(path, like)):
                return False
            return answer is False or (suffix == ".json" and is_lone)  # else damage would pass for a role
        if shape in suspects and main and (suffix not in PROSE or _is_only_a_role(shape)):
            return not texts.has_documents(path, like)
        return bool(shape in suspects or (main and is_lone and is_few)) and texts.is_listing(path)

    if len(groups) < 2:
        return list(files)
    about = {shape for shape, group in groups.items() if is_about(shape, group[0]) and is_about(shape, group[-1])}
    if len(about) == len(groups):
        about -= suspects
    strays = [shape for shape in groups if suffixes[shape] in PROSE and shape not in about]
    if main and len(groups[main]) > 1 and is_few and strays and not any("0" in shape for shape in strays):
        warn(
            f"{groups[strays[0]][0]} lies beside numbered data files such as {like}, and is read as a document too. "
            "If it is not one, leave it out with a glob. If it is, pass the files in a list to silence this warning."
        )
    return passed_over.without(files, [path for shape in about for path in groups[shape]], "not part of the corpus")


def _names_a_role(shape: str) -> bool:
    return any(word.removesuffix("s") in _ABOUT_TEXT for word in names.words_in(_without_suffix(shape)))


def _is_only_a_role(shape: str) -> bool:
    """Whether a name has only words for metadata: `requirements.txt`, but not `field_report.txt` or `file_0.txt`."""
    stem = names.stem_and_suffix(shape)[0]
    words = [word.removesuffix("s") for word in names.words_in(stem)]
    return "0" not in stem and bool(words) and _ABOUT_TEXT.issuperset(words)


def _without_suffix(shape: str) -> str:
    return f"{shape.rpartition('/')[0]}/{names.stem_and_suffix(shape)[0]}"


def only_tokens(files: Sequence[str], passed_over: PassedOver) -> list[str]:
    """Masks, labels and offsets are arrays of integers too, and are often saved beside the tokens.

    `labels_0.npy` is skipped if there is a matching file such as `tokens_0.npy`. Without one, we cannot be sure.
    """
    if len(names.by_shape(files)) == 1:
        return list(files)
    files = passed_over.without(files, in_folders_without_tokens(files), NO_TOKENS)
    groups = names.by_shape(files)
    words = {shape: names.words_in(names.stem_and_suffix(shape)[0]) for shape in groups}
    marks = {shape: _ABOUT_TOKENS.intersection(own) for shape, own in words.items()}
    shared = frozenset.intersection(*marks.values())
    marked = [path for shape, group in groups.items() if marks[shape] - shared for path in group]
    if marked:
        tokens = {_but_for_role(path) for shape, group in groups.items() if marks[shape] == shared for path in group}
        lone = [path for path in marked if _but_for_role(path) not in tokens]
        for path in lone:
            if (_NEVER_TOKENS - shared).intersection(names.words_in(os.path.basename(path))):
                raise ArgumentError(
                    f"{path} is named like masks, labels or offsets, and not like tokens. Leave it out with a glob, or "
                    "name all files in a list."
                )
        paired = set(marked).difference(lone)
        files = passed_over.without(files, [path for path in paired if "labels_mask" in path])  # OLMo's sidecar
        files = passed_over.without(files, paired, NO_TOKENS)
    refuse_other_stages(names.by_shape(files))
    return list(files)


def in_folders_without_tokens(files: Sequence[str]) -> list[str]:
    """The files in folders that are named for something other than tokens, such as `masks/` beside `tokens/`."""

    def is_role(name: str) -> bool:
        return bool(words := set(names.words_in(name)) - _TOKENS) and words <= _ABOUT_TOKENS

    groups = names.by_shape(files).items()
    found = [path for shape, group in groups if any(map(is_role, shape.split("/")[:-1])) for path in group]
    return found if len(found) < len(files) else []


def _but_for_role(path: str) -> tuple[str, ...]:
    folder, name = os.path.split(path)
    pieces = re.findall("[a-z]+|[0-9]+", name.lower())
    return folder, *(piece for piece in pieces if piece not in _ABOUT_TOKENS and piece not in _TOKENS)


def refuse_other_stages(groups: dict[str, list[str]]) -> None:
    """A pipeline may leave the same documents before and after its shuffle, or once for each field of their rows."""
    pairs = []
    before = [group[0] for shape, group in groups.items() if "unshuffled" in shape]
    after = [group[0] for shape, group in groups.items() if re.search("(?<!un)shuffled|merged", shape)]
    if before and after and before[0] != after[0]:
        pairs.append((before[0], after[0]))
    keyed = [match for group in groups.values() if (match := _MEGATRON_KEY.fullmatch(group[0]))]
    texts = {match[1]: match[0] for match in keyed if match[2] == "text_document"}
    pairs += [(texts[match[1]], match[0]) for match in keyed if match[1] in texts and match[2] != "text_document"]
    for one, other in pairs[:1]:
        raise ArgumentError(
            f"{one} and {other} are named like two forms of the same documents. Name the files of one with a glob, or "
            "all files in a list."
        )
