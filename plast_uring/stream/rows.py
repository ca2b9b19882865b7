"""The background thread that turns a rank's lanes into rows in the ring."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from ..deliver import Delivery, Output, Rows, Segments
from ..engine import Ring
from ..errors import ArgumentError, DataError, PlastError
from ..files.remote import is_url
from ..loader.chunks import Chunk
from ..loader.read_ahead import ReadAhead
from ..order import Schedule
from ..tokenizer import Tokenizer
from . import dealing
from .files import Files
from .lane import Lane, Mark, Trail
from .notes import Notes
from .walk import Place, Walks
from .window_cache import WindowCache

_CHUNK_TOKENS = 2**20  # encoded at once; with fewer, the tokenizer's threads stand idle too often
_MAX_CHUNK_STEPS = 32
_CHARACTERS_PER_TOKEN = 4  # a guess: what is encoded too early waits for the next chunk
_SLOTS = 4
_READING_THREADS = 4
_FETCHING_THREADS = 8  # most of them wait for a server. Each keeps the memory in which it has decoded a row group


class Progress(NamedTuple):
    """Where a rank stands: its lanes as they were before a chunk, and the rows that they have given since."""

    position: int
    trails: Mapping[int, Trail]
    row_lanes: NDArray[np.int64]

    @staticmethod
    def at(position: int, marks: Mapping[int, Mark | None]) -> "Progress":
        return Progress(position, {lane: Trail(mark) for lane, mark in marks.items()}, np.empty(0, np.int64))

    def marks(self, seq_len: int) -> dict[int, Mark | None]:
        rows = np.bincount(self.row_lanes.ravel(), minlength=max(self.trails) + 1).tolist()
        return {lane: trail.mark(rows[lane] * seq_len) for lane, trail in sorted(self.trails.items())}


@dataclass
class TextChunk(Chunk):
    before: Progress = field(kw_only=True)  # with the lanes of all its rows


class RowMaker(ReadAhead):
    def __init__(
        self,
        files: Files,
        tokenizer: Tokenizer,
        output: Output,
        schedule: Schedule,
        start: Progress,
        notes: Notes,
        delivery: Delivery,
        ring: Ring,
    ) -> None:
        self._tokenizer = tokenizer
        self._output = output
        self._schedule = schedule
        self._start = start
        self._notes = notes
        self._windows = WindowCache(files, len(start.trails), notes)
        seed = schedule.seed if schedule.shuffle else None
        self._walks = Walks(self._windows, schedule.lanes, seed)
        self._lanes: dict[int, Lane] = {}
        self._has_tokens = False  # the corpus, as far as is known
        steps = min(max(1, _CHUNK_TOKENS // (schedule.batch_size * output.seq_len)), _MAX_CHUNK_STEPS)
        self._slot_steps, slots = ring.slots(steps)
        super().__init__(delivery, slots[:_SLOTS])

    def _interrupt(self) -> None:
        self._windows.stopped = True

    def _work(self) -> None:
        is_remote = any(map(is_url, self._windows.files.paths))
        readers = ThreadPoolExecutor(_FETCHING_THREADS if is_remote else _READING_THREADS, "plast_uring text")
        try:
            marks = self._start.marks(self._output.seq_len).items()
            # Those that stand early in their piece begin first, so that one pass over it serves all.
            for number, mark in sorted(marks, key=lambda item: item[1].place.window if item[1] else 0):
                self._lanes[number] = Lane(self._walks.walk(number, mark and mark.place), mark, readers)
            self._fill()
        finally:
            self._windows.stopped = True
            readers.shutdown(cancel_futures=True)
            self._lanes.clear()
            self._windows.close()

    def _fill(self) -> None:
        position, steps, limit = self._start.position, 1, self._slot_steps
        while (slot := self._free_slot()) is not None:
            try:
                chunk = self._chunk(position, steps, slot)
            except PlastError:
                if steps == 1:
                    raise
                steps = limit = 1  # so that every step before the fault is handed out
                chunk = self._chunk(position, steps, slot)
            lanes = self._lanes.values()
            self._notes.lanes_had([n for lane in lanes for n in lane.stretches], [own.tokens_in_epoch for own in lanes])
            self._send(chunk)
            if chunk.error is not None:
                return
            position, steps = position + steps * self._schedule.global_batch, min(2 * steps, limit)

    def _chunk(self, position: int, steps: int, slot: NDArray[np.uint8]) -> Chunk:
        schedule, output, dtype = self._schedule, self._output, self._tokenizer.dtype()
        seq_len, extra = output.seq_len, output.row_tokens - output.seq_len
        ids = dealing.positions(
            position, steps, schedule.rank, schedule.world_size, schedule.lanes, schedule.batch_size
        )
        if "sample_ids" in output.fields and ids.max() > np.iinfo(output.id_dtype).max:
            raise ArgumentError("from here on the sample_ids of this stream need 64 bits. Set jax_enable_x64.")
        row_lanes = ids % schedule.lanes
        by_lane = np.argsort(row_lanes, axis=None, kind="stable")
        numbers, firsts = np.unique(row_lanes.ravel()[by_lane], return_index=True)
        rows_of = {
            self._lanes[n]: rows for n, rows in zip(numbers.tolist(), np.split(by_lane, firsts[1:]), strict=True)
        }
        self._encode({lane: len(rows) * seq_len + extra for lane, rows in rows_of.items()})

        before = Progress(position, {number: lane.trail() for number, lane in self._lanes.items()}, row_lanes)
        taken, ends = zip(*(lane.take(len(rows) * seq_len, extra) for lane, rows in rows_of.items()), strict=True)
        counts = np.diff(firsts, append=ids.size)
        starts = np.arange(ids.size) * seq_len + np.repeat(np.arange(len(counts)), counts) * extra  # of the rows
        tokens: NDArray[Any] = np.ndarray((ids.size, output.row_tokens), dtype, slot)
        tokens[by_lane] = sliding_window_view(np.frombuffer(b"".join(taken), dtype), output.row_tokens)[starts]
        segments = _segments(ends, counts * seq_len, by_lane, seq_len) if output.needs_documents else None
        made = Rows(tokens.reshape(*ids.shape, -1), ids, np.zeros_like(ids), segments)
        chunk = TextChunk(made, slot, steps, before=before)
        chunk.check_segments(output)
        return chunk

    def _encode(self, wanted: dict[Lane, int]) -> None:
        """Tokenize until each lane has the wanted number of tokens ready.

        The texts of all lanes go to the tokenizer in one call, which keeps its threads busy.
        """
        while wanted := {lane: count for lane, count in wanted.items() if lane.tokens_ready < count}:
            if self.stopped:
                raise ArgumentError("the loader was closed")
            texts = {
                lane: lane.next_texts((count - max(0, lane.tokens_ready)) * _CHARACTERS_PER_TOKEN)
                for lane, count in wanted.items()
            }
            joined = [text for some in texts.values() for text in some]
            self._notes.encoding(joined, self._tokenizer)
            try:
                tokens, lengths = self._tokenizer.encode(joined, "the corpus")
            except DataError:
                for lane, some in texts.items():  # to name the file
                    self._tokenizer.encode(some, lane.portion.path if lane.portion else "")
                raise
            for lane, some in texts.items():
                count = int(lengths[: len(some)].sum())
                lane.add(np.frombuffer(tokens.data[:count].tobytes(), tokens.dtype), lengths[: len(some)])
                self._has_tokens |= count > 0
                tokens, lengths = tokens[count:], lengths[len(some) :]
            if not self._has_tokens and any(lane.portion and lane.portion.place.epoch for lane in texts):
                self._require_tokens()

    def _require_tokens(self) -> None:
        """A lane has had none in a whole epoch. If that is so for all, they would go round for ever."""
        for portion in self._walks.epoch(dealing.WHOLE, Place()):
            if len(self._tokenizer.encode(portion.texts, portion.path)[0]):
                self._has_tokens = True
                return
        raise self._windows.files.empty()


def _segments(
    ends: Sequence[list[NDArray[np.int64]]], counts: NDArray[np.int64], by_lane: NDArray[np.int64], seq_len: int
) -> Segments:
    """The rows' segments, from each lane's document ends and token count. `by_lane` lists the rows lane by lane."""
    is_end = np.zeros((len(by_lane), seq_len), np.bool_)
    lanes = np.repeat(np.arange(len(counts)), [sum(map(len, some)) for some in ends])
    lasts = np.concatenate([run for some in ends for run in some]) - 1
    places = lasts + (np.cumsum(counts) - counts)[lanes]
    rows, columns = np.divmod(places[(lasts >= 0) & (lasts < counts[lanes])], seq_len)
    is_end[by_lane[rows], columns] = True
    runs_on = (~is_end[:, -1]).view(np.uint8)
    is_end[:, -1] = True
    rows, columns = np.divmod(np.flatnonzero(is_end), seq_len)
    return Segments(rows.searchsorted(np.arange(len(is_end) + 1)), (columns + 1).astype(np.int32), runs_on)
