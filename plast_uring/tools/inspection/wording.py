"""An inspector's answers as words and tables, for a terminal and a page alike. Nothing here is escaped yet."""

import json
import math
import os
from typing import Any

import numpy as np

from ...errors import printable
from ...tokenizer import marking

Cells = list[list[str]]


def visible(text: str) -> str:
    """Like `printable`, but lines and tabs stay."""
    return "\n".join("\t".join(map(printable, line.split("\t"))) for line in text.split("\n"))


def plain(value: Any) -> Any:
    """Any value of a column, as strict JSON can hold it."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): plain(own) for key, own in value.items()}
    if isinstance(value, list | tuple):
        return [plain(own) for own in value]
    if isinstance(value, bytes):
        return {"hex": value.hex()}
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return str(value)


def value(content: Any) -> str:
    if isinstance(content, bytes):
        return f"{len(content):,} bytes: {content[:64]!r}{' ...' * (len(content) > 64)}"
    return content if isinstance(content, str) else json.dumps(plain(content), ensure_ascii=False)


def place(summary: dict[str, Any]) -> str:
    names = [shard["path"] for shard in summary["shards"]]
    return str(names[0] if len(names) == 1 else os.path.dirname(os.path.commonprefix(names)))  # noqa: RUF071 - any URL


def summary(own: dict[str, Any]) -> Cells:
    size = own["bytes"]
    power = min(4, max(0, size.bit_length() - 1) // 10)
    stored = f"{size / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{size} bytes"
    cells = [["format", own["format"]], ["shards", f"{len(own['shards']):,} ({stored})"]]
    if own["tokens"] is None:
        return [
            *cells,
            ["rows", f"{own['rows']:,}"],
            ["tokens", "none (for tokens in a column of bytes, pass --dtype)"],
        ]
    unknown = "no index" if own["eos"] is not None else "not recorded (pass --eos with the id that ends each)"
    cells += [
        [
            "tokens",
            f"{own['tokens']:,} ({own['dtype']}), {'read in place' if own['in_place'] else 'through the cache'}",
        ],
        ["documents", unknown if own["documents"] is None else f"{own['documents']:,}"],
        ["reads", "checked against checksums" if own["checked"] else "not checked"],
    ]
    own = own | {key: f"{own[key + '_token']!r} ({own[key]})" for key in ("bos", "eos") if own[key + "_token"]}
    if own["tokenizer"] and own["libraries"]:
        own["tokenizer"] += f" ({', '.join(own['libraries'])})"
    keys = ("column", "mask", "tokenizer", "highest_id", "bos", "eos")
    return cells + [[key.replace("_", " "), str(own[key])] for key in keys if own[key] is not None]


def lengths(own: dict[str, Any]) -> str:
    figures = ", ".join(f"{key} {own[key]:,}" for key in ("min", "median", "p90", "p99", "max"))
    return f"{own['documents']:,} documents: mean {own['mean']:,.1f}, {figures}"


def span(bin: dict[str, int]) -> str:
    return f"{bin['from']:,}" if bin["from"] == bin["to"] else f"{bin['from']:,}-{bin['to']:,}"


def padding(own: dict[str, dict[str, Any]]) -> Cells:
    cells = [["packing", "rows", "padding", "share", "tokens dropped", "documents cut"]]
    for name, its in own.items():
        cut = "unknown" if its["cut_documents"] is None else f"{its['cut_documents']:,}"
        share = f"{its['padding_share']:.2%}"
        cells.append([name, f"{its['rows']:,}", f"{its['padding']:,}", share, f"{its['dropped']:,}", cut])
    return cells


def conversations(report: dict[str, Any]) -> list[str]:
    """What the table of packings does not tell about data whose documents are kept whole."""
    if "trained_tokens" not in report:
        return []
    trained, long = report["trained_tokens"], report["padding"].get("best_fit", {}).get("cut_documents")
    remedy = "A loader never cuts them: raise seq_len, or pass too_long='drop' or 'truncate'."
    return [
        f"{trained:,} tokens ({trained / report['summary']['tokens']:.1%}) are trained on.",
        *([f"{long:,} document(s) are longer than a row. {remedy}"] if long else []),
    ]


def has_marks(report: dict[str, Any]) -> bool:
    in_step = (piece for row in report.get("step", {}).get("rows", ()) for piece in row["pieces"])
    return any("spans" in piece for piece in (report.get("document", {}), *report.get("tokens", ()), *in_step))


def step(own: dict[str, Any]) -> str:
    rows = f"{len(own['rows']):,} row(s) of {own['seq_len']:,} tokens"
    return f"The step at position {own['position']:,} of epoch {own['epoch']:,}: {rows}, packed by {own['packing']}"


def row(own: dict[str, Any]) -> str:
    source = "" if own["source"] is None else f" of {own['source']!r}"
    sample = "a padding row" if own["sample"] is None else f"sample {own['sample']}{source}"
    return f"rank {own['rank']}, row {own['row']}: {sample}" + f", {own['padding']:,} padding" * bool(own["padding"])


def origin(piece: dict[str, Any]) -> str:
    document = "" if piece["document"] is None else f"document {piece['document']}, "
    if origin := piece.get("origin"):
        document += f"from row {origin['row']:,} of {origin['file']}, "
    trained = f", {sum(piece['mask']):,} trained on" if "mask" in piece else ""
    ids = " (ids; --tokenizer decodes them)" * (piece["text"] is None)
    tokens = f"tokens {piece['start']}:{piece['start'] + len(piece['ids'])}"
    return f"{document}{tokens}{trained}, in {piece['shard']}{ids}"


def content(piece: dict[str, Any]) -> str:
    if "spans" in piece:
        return marking.bracketed(piece["spans"])
    return " ".join(map(str, piece["ids"])) if piece["text"] is None else str(piece["text"])
