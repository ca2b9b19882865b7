"""The batches of a chunk, made on the host."""

from typing import Any

from ._fields import Writer
from .output import ROW_FIELDS, Content, Output
from .rows import Rows, num_targets
from .target import Target

_CHECKED_BYTES = 2**18  # of views at a time. They should fit a core's second cache


class Batches:
    """The steps of one chunk, good until its slot is given back."""

    def batch(self, step: int) -> Any:
        """The consumer calls this, for one step after another."""
        raise NotImplementedError

    def make_ahead(self, count: int) -> int:
        """In the thread that reads: have the next `count` steps ready. Returns how many lie in later chunks."""
        return 0


class HostBatches(Batches):
    """New arrays, which never depend on the slot."""

    def __init__(self, output: Output, target: Target, rows: Rows) -> None:
        self._output = output
        self._target = target
        self._rows = rows
        self._writer = Writer(rows, output.seq_len)
        self._has_others = tuple(output.patterns) != output.fields
        self._num_targets = num_targets(output, self._writer)
        self._converts = type(target) is not Target
        self._has_offsets = output.has_offsets
        self._next_step = 0  # the consumer's to write
        self._made_until = 0  # the reading thread's
        self._ready: dict[int, list[Any]] = {}

    def batch(self, step: int) -> Any:
        return self._output.arrange(self.fields(step))

    def fields(self, step: int) -> list[Any]:
        """The fields of one step, in the order of `output.fields`."""
        self._next_step = step + 1
        if (fields := self._ready.pop(step, None)) is None:  # never wait for the other thread
            if not (made := self._writer.make(self._output.pattern_table, self._output.dtype, step, 1)):
                raise self._bad_id(step)
            fields = made[0]
        if self._converts:
            fields = list(map(self._target.from_host, fields))
        return self._with_others(step, fields) if self._has_others else fields

    def _bad_id(self, step: int) -> Exception:
        assert self._rows.check is not None
        return self._rows.check.blame(self._rows, step)

    def _with_others(self, step: int, fields: list[Any]) -> list[Any]:
        output, convert = self._output, self._target.from_host
        made = dict(zip(output.patterns, fields, strict=True))
        if self._has_offsets:
            offsets, made["max_seqlen"] = self._writer.offsets(step, output.max_segments or 0)
            made["cu_seqlens"] = self._target.whole_from_host(offsets)
        if self._num_targets:
            made["num_targets"] = self._num_targets[step]
        for name in ROW_FIELDS:
            if name in output.fields:
                made[name] = convert(getattr(self._rows, name)[step].astype(output.id_dtype))
        return [made[name] for name in output.fields]

    def make_ahead(self, count: int) -> int:
        steps, wanted = len(self._rows.tokens), self._next_step + count
        first, stop = max(self._next_step, self._made_until), min(wanted, steps)
        if first < stop:
            made = self._writer.make(self._output.pattern_table, self._output.dtype, first, stop - first)
            self._ready.update(enumerate(made, first))
            self._made_until = stop
            for step in list(self._ready):
                if step < self._next_step:  # the consumer got there first
                    self._ready.pop(step, None)
        return max(0, wanted - steps)


class Views(HostBatches):
    """Slices of a file's mapping.

    The consumer checks their ids, a few steps at a time. That brings them into its core's cache, so it then reads
    them faster by about as much as the check took.
    """

    def __init__(self, output: Output, target: Target, rows: Rows) -> None:
        super().__init__(output, target, rows)
        shifts = [int(pattern.content == Content.NEXT_TOKENS) for pattern in output.patterns.values()]
        self._views = [rows.tokens[:, :, shift : shift + output.seq_len] for shift in shifts]
        self._only_view = self._views[0] if output.form == "tokens" else None
        self._checked_together = max(1, _CHECKED_BYTES // rows.tokens[0].nbytes)
        self._good_until = 0

    def batch(self, step: int) -> Any:
        if step >= self._good_until:
            self._good_until = self._writer.good_steps(step, self._checked_together)
            if step == self._good_until:
                raise self._bad_id(step)
        if self._only_view is not None:
            return self._only_view[step]
        fields = [view[step] for view in self._views]
        return self._output.arrange(self._with_others(step, fields) if self._has_others else fields)

    def make_ahead(self, count: int) -> int:
        return 0
