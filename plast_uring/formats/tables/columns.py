"""Which column has the text, and which has the tokens. Every format and every command asks here."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from ...errors import ArgumentError, DataError

Way = tuple[str, ...]  # the path to a column through nested fields, such as ("page", "body")
# "tokens" is any array of integers. "bytes" may be either tokens or text, and "binary" only text.
Holds = Literal["tokens", "text", "bytes", "binary", "columns", "other"]
TEXT = "text"  # the name of the column that is taken unasked
PACKED_LENGTHS = "seq_lengths"  # TRL's column with the documents of each packed row
PADDING, LABELS = "attention_mask", "labels"
LOSS_COLUMNS = (LABELS, "assistant_masks", "completion_mask", "loss_mask")  # these say which tokens are trained on
_NEVER_TOKENS = ("token_type_ids", "position_ids", "segment_ids", PACKED_LENGTHS)  # nor is any mask
_MAX_LISTED = 30
SAMPLED_ROWS = 100  # the first rows decide
_CHAT_FIELDS = ("messages", "conversations", "conversation", "chosen", "rejected")
_TURNS = re.compile(r"(?s)(list|array).*\b(role|from|speaker)\b")  # in the type of any other list of messages
_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_CONTENT = ("content", "contents")
# By the last word of a column's name: whether it holds a document, or says which one it is and where it is from.
_PROSE_WORDS = frozenset((TEXT, *_CONTENT, "body", "document", "article", "sentence", "story", "code", "sequence"))
_TAG_WORDS = re.compile(
    "(doc|uu|gu|u)?id|key|idx|index|hash|sha|md|digest|checksum|ur[il]|link|(file)?(path|name)|file|source|origin|domain"
    "|dataset|subset|split|set|dump|lang(uage)?|label|tag|category|type|licen[cs]e|version|date|time(stamp)?|at"
)
_ID = re.compile(r"(?=.*[0-9/])[!-~]{1,300}")  # one word with a digit or a slash


class ColumnError(DataError):
    """A file's rows may be sound, but none of its columns is known to hold the text."""


class Column(NamedTuple):
    way: Way
    type: str  # as the format spells it
    holds: Holds

    @property
    def name(self) -> str:
        return ".".join(self.way)


def same_name(one: str, other: str) -> bool:
    return one.strip().casefold() == other.strip().casefold()


def choose_text(
    path: str, columns: Sequence[Column], wanted: str | None, sample: Callable[[Column], Sequence[str]]
) -> Column:
    """The wanted column, else `text` in any letter case, else a guess. `sample` gives a column's first values."""
    name = wanted or TEXT
    fitting = (
        [column for column in columns if column.way == (name,)]
        or [column for column in columns if column.name == name]
        or [column for column in columns if same_name(column.name, name)]
    )
    listed = _listing([repr(column.name) for column in columns])
    if not fitting and wanted is None:
        if field := _chat_field(columns):
            raise ColumnError(
                f"{path} has conversations in {field!r}, and no column 'text'. To train on them, pretokenize it with "
                f"chat=True (--chat). If another column has plain text, you can pass that as text_column. "
                f"It has {listed}."
            )
        fitting = _guesses(columns, sample)
    if len({column.way for column in fitting}) != 1:
        if wanted is not None:
            raise ColumnError(f"{path} has no column {wanted!r}. Pass one of its columns as text_column: {listed}.")
        raise ColumnError(
            f"cannot tell which column of {path} has the text. Pass one of them as text_column: {listed}."
        )
    chosen = fitting[0]
    if sum(column.way == chosen.way for column in columns) > 1:
        raise DataError(f"{path} has several columns named {chosen.name!r}. Write it again with one.")
    return chosen


def _chat_field(columns: Sequence[Column]) -> str | None:
    fields = (own for own in columns if own.way[-1].strip().lower() in _CHAT_FIELDS or _TURNS.match(own.type))
    return next((column.name for column in fields), None)


def _guesses(columns: Sequence[Column], sample: Callable[[Column], Sequence[str]]) -> list[Column]:
    """The only column of strings, unless it is metadata (tags); or `content`, if all other strings are metadata."""
    strings = [column for column in columns if column.holds == "text"]
    if len(strings) > 1:
        others = [column for column in strings if _last_word(column) not in _CONTENT]
        are_tags = all(_TAG_WORDS.fullmatch(_last_word(column)) for column in others)
        return [column for column in strings if column not in others] if are_tags else strings
    return [column for column in strings if not _holds_tags(column, len(columns) == 1, sample)]


def _holds_tags(column: Column, is_alone: bool, sample: Callable[[Column], Sequence[str]]) -> bool:
    """Whether it has ids, URLs or the names of sources. A file's only column gets the benefit of the doubt."""
    if (word := _last_word(column)) in _PROSE_WORDS:
        return False
    values = [value.strip() for value in sample(column) if value.strip()]
    is_named, are_ids = bool(_TAG_WORDS.fullmatch(word)), bool(values) and all(map(_ID.fullmatch, values))
    if is_alone:
        return is_named and are_ids
    if is_named:
        return not any(len(value.split()) > 8 for value in values)  # `source` may be source code
    return are_ids or (len(values) > 2 and len(set(values)) == 1 and len(values[0]) < 32)


def _last_word(column: Column) -> str:
    return "".join(_WORD.findall(column.way[-1])[-1:]).lower()


def choose_typed_text(
    path: str, columns: Sequence[Column], wanted: str | None, sample: Callable[[Column], Sequence[str]]
) -> Column:
    """Like `choose_text`, for a file with a schema. A column of the wrong type is refused at once."""
    column = choose_text(path, columns, wanted, sample)
    if column.holds not in ("text", "bytes", "binary"):
        raise DataError(f"column {column.name!r} of {path} holds {column.type}, not text. Pass another as text_column.")
    return column


def choose_tokens(path: str, columns: Mapping[str, Column], wanted: str | None, dtype: np.dtype[Any] | None) -> str:
    """The wanted column, else the only one of integer arrays that could be ids, else the only one of bytes."""
    listing = _listing([f"{name!r} ({column.type})" for name, column in columns.items()])
    if wanted is None:
        fitting = [name for name, column in columns.items() if column.holds == "tokens"]
        fitting = [name for name in fitting if name not in _NEVER_TOKENS and not name.endswith("mask")]
        fitting = [name for name in fitting if name not in LOSS_COLUMNS] or fitting
        fitting = fitting or [name for name, column in columns.items() if column.holds == "bytes"]
        if len(fitting) > 1:
            raise ArgumentError(f"several columns of {path} could hold the tokens. Pass column=. It has {listing}.")
        if not fitting:
            raise ArgumentError(
                f"{path} has no column of tokens. It has {listing}. If it holds text, run pretokenize first. Pickled "
                "tokens cannot be read: a pickle is never loaded."
            )
        wanted = fitting[0]
    if wanted not in columns or columns[wanted].holds not in ("tokens", "bytes"):
        problem = "does not hold arrays of integers" if wanted in columns else "is not there"
        raise ArgumentError(f"column {wanted!r} of {path} {problem}. Pass another column=. It has {listing}.")
    if columns[wanted].holds == "bytes" and dtype is None:
        raise ArgumentError(
            f"column {wanted!r} of {path} holds bytes, and their type is not recorded. If they are tokens, pass "
            "dtype=; older releases of llm-foundry wrote 'int64'."
        )
    return wanted


def means_tokens(columns: Mapping[str, Column], wanted: str | None) -> bool:
    """For a command that takes both: whether to look for tokens, or to treat the table as rows of text."""
    if wanted is None:
        return any(column.holds == "tokens" for column in columns.values())
    return wanted not in columns or columns[wanted].holds != "text"


def _listing(names: list[str]) -> str:
    return ", ".join(names[:_MAX_LISTED]) + (", ..." if len(names) > _MAX_LISTED else "") or "no columns"
