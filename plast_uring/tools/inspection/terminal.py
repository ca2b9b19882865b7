"""A report as lines for a terminal. Lines of the corpus begin with "|", so that none can be mistaken for ours."""

from collections.abc import Iterator
from typing import Any

from ...errors import printable
from ...tokenizer import marking
from . import wording

_BAR_COLUMNS = 40


def lines(report: dict[str, Any]) -> Iterator[str]:
    if "summary" in report:
        yield printable(wording.place(report["summary"]))
        yield from _table(wording.summary(report["summary"]))
        yield "\nSchema"
        yield from _table([list(column) for column in report["schema"].items()])
    if "lengths" in report:
        yield f"\nLengths in tokens, of {wording.lengths(report['lengths'])}"
        bins = report["lengths"]["histogram"]
        most = max(bin["documents"] for bin in bins)
        cells = [[wording.span(bin), f"{bin['documents']:,}"] for bin in bins]
        for line, bin in zip(_table(cells, str.rjust), bins, strict=True):
            yield f"{line}  {'#' * -(-_BAR_COLUMNS * bin['documents'] // most)}".rstrip()
    if "padding" in report:
        yield f"\nOne epoch in rows of {report['seq_len']:,} tokens (--seq-len)"
        yield from _table(wording.padding(report["padding"]), str.rjust)
        yield from wording.conversations(report)
    if wording.has_marks(report):
        yield f"Marks: {marking.LEGEND}"
    for name, value in report.get("row", {}).items():
        yield printable(f"{name}:")
        yield from _quoted(wording.value(value))
    for piece in [report["document"]] if "document" in report else ():
        yield from _piece(piece)
    for piece in report.get("tokens", ()):
        yield from _piece(piece)
    if "step" in report:
        yield wording.step(report["step"])
        for row in report["step"]["rows"]:
            yield "\n" + printable(wording.row(row))
            for piece in row["pieces"]:
                yield from (f"  {line}" for line in _piece(piece))


def _table(cells: wording.Cells, justify: Any = str.ljust) -> Iterator[str]:
    cells = [list(map(printable, row)) for row in cells]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ("  " + "  ".join(map(justify, row, widths)).rstrip() for row in cells)


def _piece(piece: dict[str, Any]) -> Iterator[str]:
    yield printable(wording.origin(piece))
    yield from _quoted(wording.content(piece))


def _quoted(text: str) -> Iterator[str]:
    return (f"| {line}" for line in wording.visible(text).split("\n"))
