"""A report as one HTML page. It has no script and loads nothing, and its policy forbids both."""

import html
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...errors import ExistsError, trying_to
from ...files.durable import write_whole
from ...tokenizer.marking import Span
from . import plots, wording

ROWS = 24  # in the picture of a packing
SAMPLE_TOKENS = 512
_MAX_SHARDS = 200
_START = '<!doctype html>\n<meta charset="utf-8">\n<meta name="generator" content="plast_uring">\n'
_HEAD = """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
:root { color-scheme: light dark; --faint: #8882; --line: #8885; --c0: #3574b8; --c1: #e69a28; --c2: #3aa58a }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 960px; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.4em } h2 { font-size: 1.15em; margin-top: 2em } h3 { font-size: 1em; margin: 1.4em 0 0 }
h1, pre, p { overflow-wrap: anywhere }
table { display: block; overflow-x: auto; border-collapse: collapse; font-variant-numeric: tabular-nums }
td, th { padding: .2em 1.6em .2em 0; border-bottom: 1px solid var(--line); text-align: left; vertical-align: top }
.numbers :is(td, th):not(:first-child) { text-align: right }
pre { white-space: pre-wrap; background: var(--faint); padding: .6em; margin: 0; max-height: 16em; overflow: auto }
p { margin: .6em 0 .3em } .note { font-size: .87em; opacity: .8 } details { margin-top: 1em }
.beside { display: grid; grid-template-columns: repeat(auto-fit, minmax(280px, 1fr)); gap: 0 1.5em }
svg { display: block; width: 100% } text { font-size: 12px; fill: currentColor } line { stroke: var(--line) }
.c0 { fill: var(--c0); color: var(--c0) } .c1 { fill: var(--c1); color: var(--c1) } .c2 { fill: var(--c2) }
mark { background: #3aa58a55; color: inherit }
.marker { outline: 1px solid var(--c0); border-radius: 3px; color: var(--c0) }
.beside > div { min-width: 0 } .padding { fill: var(--line) }
</style>
"""


def check_path(path: str) -> None:
    with trying_to(f"write {path}"):
        if os.path.lexists(path) and not _is_ours(path):
            raise ExistsError(
                f"{path} exists, and is not a report that inspect wrote. Choose another name, or remove it."
            )


def write(path: str, report: dict[str, Any]) -> None:
    check_path(path)
    write_whole(Path(path), (f"{part}\n".encode() for part in _parts(report)), flush=False)


def _is_ours(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(len(_START)) in (_START.encode(), b"")


def _parts(report: dict[str, Any]) -> Iterator[str]:
    title = wording.place(report["summary"]) if "summary" in report else "A step of a mixture"
    yield _START + _HEAD + _tag("title", title) + _tag("h1", title)
    if "summary" in report:
        schema = [["column", "type"], *map(list, report["schema"].items())]
        yield f'<div class="beside"><div>{_table(wording.summary(report["summary"]), head=False)}</div>'
        yield f"<div>{_table(schema)}</div></div>"
        yield _shards(report["summary"]["shards"])
    if "lengths" in report:
        yield _tag("h2", "Document lengths") + _tag("p", wording.lengths(report["lengths"]))
        yield plots.histogram(report["lengths"]["histogram"])
        yield '<p class="note">By length in tokens: <b class="c0">■</b> share of the documents, '
        yield '<b class="c1">■</b> share of the tokens.</p>'
    if "padding" in report:
        yield _tag("h2", f"One epoch in rows of {report['seq_len']:,} tokens")
        yield _table(wording.padding(report["padding"]), "numbers")
        yield from (_tag("p", line) for line in wording.conversations(report))
    if "packed" in report:
        yield '<div class="beside">'
        for name, rows in report["packed"].items():
            yield f"<div>{_tag('h3', name)}{plots.packed_rows(rows, report['seq_len'], 304)}</div>"
        yield '</div><p class="note">The first rows, unshuffled. Each colour is a document; grey is padding.</p>'
    if "row" in report:
        yield _tag("h2", "A row")
        for name, value in report["row"].items():
            yield _tag("p", name, "note") + _tag("pre", wording.value(value))
    if wording.has_marks(report):
        yield '<p class="note">Below, <mark>this is trained on</mark>, and <b class="marker">this is a marker</b>: '
        yield "an added token of the tokenizer, and not ordinary text that looks like one.</p>"
    if "document" in report:
        yield _tag("h2", "A document") + _piece(report["document"])
    if "tokens" in report:
        yield _tag("h2", "Tokens") + "".join(map(_piece, report["tokens"]))
    if step := report.get("step"):
        yield _tag("h2", wording.step(step))
        yield plots.packed_rows([[len(p["ids"]) for p in row["pieces"]] for row in step["rows"]], step["seq_len"])
        for row in step["rows"]:
            yield _tag("h3", wording.row(row)) + "".join(map(_piece, row["pieces"]))


def _shards(shards: list[dict[str, Any]]) -> str:
    cells = [list(shards[0])]
    for path, *counts in (shard.values() for shard in shards[:_MAX_SHARDS]):
        cells.append([path, *("" if count is None else f"{count:,}" for count in counts)])
    label = "Shards" if len(shards) <= _MAX_SHARDS else f"The first {_MAX_SHARDS} shards"
    return f"<details>{_tag('summary', label)}{_table(cells, 'numbers')}</details>"


def _piece(piece: dict[str, Any]) -> str:
    # A browser drops the newline with which a <pre> begins.
    origin = _tag("p", wording.origin(piece), "note")
    if "spans" in piece:
        return f"{origin}<pre>\n{''.join(map(_span, piece['spans']))}</pre>"
    return origin + _tag("pre", "\n" + wording.content(piece))


def _span(span: Span) -> str:
    text = _tag("b", span["text"], "marker") if span["marker"] else _tag("span", span["text"])
    return f"<mark>{text}</mark>" if span["trained"] else text


def _table(cells: wording.Cells, kind: str = "", head: bool = True) -> str:
    rows = ["".join(_tag("th" if head and not i else "td", cell) for cell in row) for i, row in enumerate(cells)]
    return f'<table class="{kind}">{"".join(f"<tr>{row}</tr>" for row in rows)}</table>'


def _tag(name: str, text: str, kind: str = "") -> str:
    """The only way by which text from a dataset gets into the page."""
    opening = f'{name} class="{kind}"' if kind else name
    return f"<{opening}>{html.escape(wording.visible(text))}</{name}>"
