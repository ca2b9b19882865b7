"""Inline SVG. Only numbers and our own words go into it."""

from collections.abc import Sequence
from typing import Any

from . import wording

_WIDTH = 960
_ROW_HEIGHT = 11


def histogram(bins: Sequence[dict[str, int]]) -> str:
    """For each range of lengths, its share of the documents beside its share of the tokens."""
    totals = {key: sum(bin[key] for bin in bins) for key in ("documents", "tokens")}
    top = max(bin[key] / total for bin in bins for key, total in totals.items())
    left, base, height = 44, 200, 188
    step, parts = (_WIDTH - left) / len(bins), []
    for part in (0, 0.5, 1):
        y = base - height * part
        parts.append(f'<line x1="{left}" x2="{left + step * len(bins):.1f}" y1="{y}" y2="{y}"/>')
        parts.append(f'<text x="{left - 6}" y="{y + 4}" text-anchor="end">{top * part:.0%}</text>')
    for number, bin in enumerate(bins):
        x = left + number * step
        for shade, (key, total) in enumerate(totals.items()):
            tall = max(height * bin[key] / total / top, bool(bin[key]))
            hint = f"{wording.span(bin)}: {bin[key]:,} {key}"
            parts.append(_box(x + step * (0.1 + 0.4 * shade), base - tall, step * 0.38, tall, f"c{shade}", hint))
        parts.append(f'<text x="{x:.1f}" y="{base + 16}" text-anchor="middle">{_short(bin["from"])}</text>')
    parts.append(
        f'<text x="{left + step * len(bins):.1f}" y="{base + 16}" text-anchor="end">{_short(bins[-1]["to"] + 1)}</text>'
    )
    return _svg(_WIDTH, base + 22, "Histogram of document lengths", parts)


def packed_rows(rows: Sequence[Sequence[int]], seq_len: int, width: int = _WIDTH) -> str:
    """A bar for each row, with a box for each piece. What is left grey is padding."""
    parts, scale = [], width / seq_len
    for number, row in enumerate(rows):
        y, done = number * (_ROW_HEIGHT + 2), 0
        parts.append(_box(0, y, width, _ROW_HEIGHT, "padding", f"{max(0, seq_len - sum(row)):,} padding"))
        for shade, length in enumerate(row):
            if shown := min(length, seq_len - done):  # a row's last target lies outside it
                hint = f"{shown:,} tokens"
                parts.append(_box(done * scale, y, shown * scale, _ROW_HEIGHT, f"c{shade % 3}", hint))
            done += shown
    return _svg(width, len(rows) * (_ROW_HEIGHT + 2), "Packed rows", parts)


def _short(power_of_two: int) -> str:
    unit = max(0, power_of_two.bit_length() - 1) // 10
    return f"{power_of_two >> 10 * unit}{' KMGTPE'[unit]}".strip()


def _box(x: float, y: float, width: float, height: float, kind: str, hint: str) -> str:
    size = f'x="{x:.2f}" y="{y:.2f}" width="{width:.2f}" height="{height:.2f}"'
    return f'<rect class="{kind}" {size}><title>{hint}</title></rect>'


def _svg(width: int, height: int, label: str, parts: Sequence[Any]) -> str:
    return f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{label}">{"".join(parts)}</svg>'
