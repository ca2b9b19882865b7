"""Figures from one pass over the lengths of the documents."""

import collections
import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ... import order, progress
from ...dataset import Source, documents

_PERCENTILES = {"min": 0, "median": 50, "p90": 90, "p99": 99, "max": 100}
_MASK_STEP = 2**23  # tokens


def measure(source: Source, seq_len: int | None, pictured_rows: int = 0) -> dict[str, Any]:
    """`padding` at a length; and where documents are known, `lengths`, and for a page the first rows as `packed`."""
    tally: collections.Counter[int] = collections.Counter()  # small: n tokens allow about sqrt(2n) different lengths
    packings = None if seq_len is None else _Packings(source, seq_len, pictured_rows)
    found: dict[str, Any] = {}
    if documents.are_known(source):
        with progress.bar("Measuring", source.num_tokens) as bar:
            for part in documents.lengths(source):
                tally.update(dict(zip(*(own.tolist() for own in np.unique(part, return_counts=True)), strict=True)))
                if packings:
                    packings.add(part)
                bar.update(int(part.sum()))
        found["lengths"] = _lengths(tally)
    if packings:
        found |= {"seq_len": seq_len, "padding": packings.finish()}
        if source.layout.keeps_whole:
            found["trained_tokens"] = _trained(source)
        found |= {"packed": packings.first_rows()} if tally and pictured_rows else {}
    return found


def _trained(source: Source) -> int:
    starts = range(0, source.num_tokens, _MASK_STEP)
    return sum(int(np.count_nonzero(source.mask(at, min(at + _MASK_STEP, source.num_tokens)))) for at in starts)


def _lengths(tally: collections.Counter[int]) -> dict[str, Any]:
    values, counts = np.array(sorted(tally.items()), np.int64).T
    total = int(counts.sum())
    ranks = [max(1, -(-total * percent // 100)) for percent in _PERCENTILES.values()]
    found = dict(zip(_PERCENTILES, values[np.searchsorted(np.cumsum(counts), ranks)].tolist(), strict=True))
    bins = []
    for bits in range(found["min"].bit_length(), found["max"].bit_length() + 1):
        low, high = 2**bits // 2, 2**bits - 1
        own = (low <= values) & (values <= high)
        tokens = int((values * counts)[own].sum())
        bins.append({"from": low, "to": high, "documents": int(counts[own].sum()), "tokens": tokens})
    return {"documents": total, "mean": int((values * counts).sum()) / total, **found, "histogram": bins}


class _Packings:
    """Counts the rows of each packing. It runs the loader's own packer, so the counts are those of a real run."""

    def __init__(self, source: Source, seq_len: int, pictured_rows: int) -> None:
        self._total, self._seq_len, self._count = source.num_tokens, seq_len, pictured_rows
        self._first_group = group = list[bytes]()

        def keep_first(records: Any, entries: Any) -> None:
            group[:] = group or [bytes(records), bytes(entries)]

        self._packer = order.Packer(seq_len, True, keep_first)
        self._first_ends: list[NDArray[np.int64]] = []  # of the documents that begin in the pictured rows
        self._done = self._pieces = self._too_long = self._cut_by_windows = 0

    def add(self, lengths: NDArray[np.int64]) -> None:
        ends, seq_len = self._done + np.cumsum(lengths), self._seq_len
        self._packer.add(ends)
        if self._done < self._count * seq_len:
            self._first_ends.append(ends[ends - lengths < self._count * seq_len])
        self._pieces += int((-(-lengths // seq_len)).sum())
        self._too_long += int((lengths > seq_len).sum())
        self._cut_by_windows += int(((ends - lengths) // seq_len < (ends - 1) // seq_len).sum())
        self._done = int(ends[-1])

    def finish(self) -> dict[str, dict[str, Any]]:
        self._packer.flush()
        rows = (self._total - 1) // self._seq_len  # a row's last target is the first token of the next
        concat = self._outcome(rows, rows and rows * self._seq_len + 1, self._cut_by_windows if self._done else None)
        counts = {"pad": self._pieces, "best_fit": self._packer.rows} if self._done else {}
        return {name: self._outcome(n, self._total, self._too_long) for name, n in counts.items()} | {"concat": concat}

    def _outcome(self, rows: int, used: int, cut: int | None) -> dict[str, Any]:
        waste = max(0, rows * self._seq_len - used)
        share, dropped = waste / (rows * self._seq_len) if rows else 0.0, self._total - used
        return {"rows": rows, "padding": waste, "padding_share": share, "dropped": dropped, "cut_documents": cut}

    def first_rows(self) -> dict[str, list[list[int]]]:
        """For each packing, the lengths of the pieces in its first rows, in stored order."""
        seq_len, ends = self._seq_len, np.concatenate(self._first_ends).tolist()
        padded = ([min(seq_len, b - at)] for a, b in itertools.pairwise([0, *ends]) for at in range(a, b, seq_len))
        stop = min(self._count, (self._total - 1) // seq_len) * seq_len
        cuts = sorted({*range(0, stop + 1, seq_len), *(end for end in ends if end < stop)})
        by_row = itertools.groupby(itertools.pairwise(cuts), lambda piece: piece[0] // seq_len)
        concat = [[end - start for start, end in pieces] for _, pieces in by_row]
        return {"pad": list(itertools.islice(padded, self._count)), "best_fit": self._best_fit(), "concat": concat}

    def _best_fit(self) -> list[list[int]]:
        records, entries = self._first_group
        plan, rows = np.frombuffer(records + entries, np.uint8), len(entries) // 8
        table = np.array([[plan.ctypes.data, len(records), rows, 0, self._total, 1]], np.int64)
        samples = np.arange(min(self._count, rows), dtype=np.int64)[None]
        found = order.unpack(table, np.zeros_like(samples), samples, self._seq_len, self._seq_len)
        assert not isinstance(found, int)
        return [own[:, 1].tolist() for own in np.split(found[0], found[1][1:-1])]
