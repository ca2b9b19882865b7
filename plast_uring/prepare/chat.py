"""What a job does differently when its rows are conversations."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..dataset import open_dataset
from ..text import jsonl, whole_rows
from ..text.base import BadRow, RowProblem, TextBatch
from ..tokenizer import Tokenizer, marking
from ..tokenizer.chat import counts

if TYPE_CHECKING:  # it needs jinja2, for which other jobs need not wait
    from ..tokenizer.chat.encoding import ChatEncoder, Encoded

SETTINGS, COUNTS = "chat", "chat_counts"  # their keys in the manifest's `job`
_SHOWN_CHARACTERS, _SHOWN_SPANS = 100, 20  # at each end of a text between markers, and of a conversation
_NOTES = {
    counts.SPELLED: "conversation(s) have a special token inside a message, which was tokenized as ordinary text",
    counts.DROPPED_REASONING: "earlier answer(s) lost their reasoning, as the template leaves it out",
    counts.APPENDED_EOS: "conversation(s) got an EOS, as the template does not end the last answer",
    counts.LOST_NULLS: "conversation(s) had nulls removed from their tools or tool calls",
}


def encode(encoder: "ChatEncoder", batch: TextBatch) -> tuple[TextBatch, "Encoded"]:
    """Encode rows of JSON. The batch that is returned lists the rows that gave a document, and the rest as bad."""
    numbers, rows, bad_rows = [], [], list(batch.bad_rows)
    for number, text in zip(batch.rows, batch.texts, strict=True):
        try:
            row = jsonl.row_of(text, int)
        except RowProblem as problem:
            bad_rows.append(problem.at(number))
            continue
        numbers.append(number)
        rows.append((row, bool(row.get(whole_rows.FROM_ARROW))))
    encoded = encoder.encode(rows)
    bad_rows += (BadRow(numbers[place], why.reason, why.remedy) for place, why in encoded.refused.items())
    kept = [number for place, number in enumerate(numbers) if place not in encoded.refused]
    return batch._replace(rows=kept, bad_rows=sorted(bad_rows)), encoded


def difference(found: Any, wanted: Any) -> str | None:
    """Completes "it was made ...", for two jobs' records of their chat settings."""
    if found == wanted:
        return None
    if not isinstance(found, dict) or wanted is None:
        return "with chat" if wanted is None else "without chat"
    name = next((name for name in wanted if found.get(name) != wanted[name]), "template")
    values = "" if name == "template" else f" ({found.get(name)!r}, not {wanted[name]!r})"
    return f"with other chat {name}{values}" if name == "variables" else f"with another chat {name}{values}"


def warn(counted: Mapping[str, int]) -> None:
    if count := counted.get(counts.LOST_NULLS):
        warnings.warn(
            f"nulls were removed from the tools or tool calls of {count:,} conversation(s). Arrow adds a null for "
            "every key that only other rows have, and we cannot tell those from nulls that you wrote. Arrow may also "
            "have turned 1 into 1.0. To keep them as they are, store tools and arguments as JSON strings.",
            RuntimeWarning,
            stacklevel=1,
        )


def first_conversation(folder: Path, tokenizer: Tokenizer) -> str:
    """The first document, as `inspect` shows it, with the middle of long texts left out."""
    data = open_dataset(folder)
    spans = marking.spans(tokenizer, data.document(0).tolist(), data.mask(0).tolist())
    for span in spans:
        if len(text := span["text"]) > 2 * _SHOWN_CHARACTERS:
            span["text"] = f"{text[:_SHOWN_CHARACTERS]} [...] {text[-_SHOWN_CHARACTERS:]}"
    if len(spans) > 2 * _SHOWN_SPANS:
        return f"{marking.bracketed(spans[:_SHOWN_SPANS])} [...] {marking.bracketed(spans[-_SHOWN_SPANS:])}"
    return marking.bracketed(spans)


def summary(counted: Mapping[str, int], tokens: int, example: str | None) -> list[str]:
    trained, longest = counted.get(counts.TRAINED, 0), counted.get(counts.LONGEST, 0)
    return [
        f"{trained:,} tokens ({trained / max(1, tokens):.1%}) are trained on; the longest conversation has {longest:,}",
        *(f"{counted[name]:,} {note}" for name, note in _NOTES.items() if counted.get(name)),
        *([f"the first conversation ({marking.LEGEND}):"] if example else ()),
        *(f"  | {line}" for line in (example.split("\n") if example else ())),
    ]
