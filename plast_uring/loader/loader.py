"""The loader: a cursor in the global order, and the batch that stands there."""

import dataclasses
import os
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import DTypeLike

from .. import arguments
from ..config import Config, resolve
from ..dataset.dataset import Dataset, as_dataset
from ..dataset.mixture import Mixture
from ..dataset.storage import default_block_tokens
from ..deliver import find_target
from ..engine import Counters
from ..errors import ArgumentError, DeviceError, RangeError
from ..files.remote import StorageOptions
from ..order import Blend, Cursor, MixedSchedule, Schedule
from . import ranks, state
from .producer import Pipeline
from .samples import PACKINGS, samples_of
from .settings import Ids, choose_output
from .shards import wire

if TYPE_CHECKING:
    from ..stream import TextStream

_process_id = os.getpid()  # kept here, because a system call at each batch shows in the time between steps


def _note_fork() -> None:
    global _process_id
    _process_id = os.getpid()


os.register_at_fork(after_in_child=_note_fork)


class Loader:
    """Batches of tokens, read ahead in the background. docs/loading.md has the details.

    One `for` loop runs to the end of the epoch, and the next loop is the next epoch. A loop that is left early is
    continued by the next one. Batches belong to the caller, and are never overwritten.

    Args:
        data: A `Dataset`, a `Mixture`, a `TextStream`, or whatever `open_dataset` takes.
        seq_len: Tokens in a row.
        batch_size: Rows in this rank's batch.
        output: "pairs" for `(inputs, targets)`, "tokens" for one array, "transformers" for `model(**batch)`, or a
            list of field names for a dict.
        shuffle: "full", "block", False for the stored order, or True: what a loaded state says, else "full" where
            shards are read in place, else "block".
        seed: With the epoch, fixes the order on every machine, backend and release.
        rank, world_size: By default from torch.distributed, JAX, or `RANK` and `WORLD_SIZE`.
        repeat: An endless stream that runs on into the next epoch, and drops nothing.
        drop_last: False gives every sample once, then filler rows whose targets are -100.
        packing: "concat": sample i starts at token `i * seq_len`. "best_fit": rows of whole documents. "pad": one each.
        mask_boundaries: Whether a target or label in another document than the token before it is -100. By default
            it is if a boundary field is asked for.
        pad_id: The input id in padding and filler rows. By default the EOS, else 0.
        max_segments: Pads `cu_seqlens` to this many segments.
        framework: "numpy", "cupy", "torch" or "jax".
        device: As that framework names it; for JAX also a `NamedSharding`.
        dtype: An integer type (int64 by default, and int32 for JAX), or "stored" for the shards' own.
        copy: False lets batches be read-only views of the file mapping: in stored order, at the stored width.
        backend: "auto", "uring" or "mmap". It beats `config`.
        config: A `Config`, or the path of a TOML file.
        storage_options: For a URL, as `open_dataset` takes them.
        block_samples, lanes: For block shuffle. By default a 256th of the data, from 2**17 to 2**20 tokens' worth, or
            a decoded block's if that is more; and the global batch size. A `TextStream` has lanes too.
    """

    _subclass_for: ClassVar[dict[type, Any]] = {}  # kinds of data that have a loader of their own

    # What belongs to one process; see _forget_process.
    _lock: threading.RLock
    _pipeline: Pipeline

    def __new__(cls, data: Any = None, *others: Any, **options: Any) -> Self:
        own = (kind for data_type, kind in cls._subclass_for.items() if cls is Loader and isinstance(data, data_type))
        made: Self = super().__new__(next(own, cls))
        return made

    def __init__(
        self,
        data: "Dataset | Mixture | TextStream | arguments.PathLike | Sequence[arguments.PathLike]",
        *,
        seq_len: int,
        batch_size: int,
        output: str | Sequence[str] = "pairs",
        shuffle: bool | str = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        repeat: bool = False,
        drop_last: bool = True,
        packing: str = "concat",
        mask_boundaries: bool | None = None,
        pad_id: int | None = None,
        max_segments: int | None = None,
        framework: str = "numpy",
        device: Any = None,
        dtype: DTypeLike | None = None,
        copy: bool = True,
        backend: str | None = None,
        config: Config | arguments.PathLike | None = None,
        storage_options: StorageOptions | None = None,
        block_samples: int | None = None,
        lanes: int | None = None,
    ) -> None:
        seq_len = arguments.integer("seq_len", seq_len, 1)
        batch_size = arguments.integer("batch_size", batch_size, 1, 2**31)
        self._packing = arguments.choice("packing", packing, PACKINGS)
        if not isinstance(shuffle, bool):
            arguments.choice("shuffle (if not True or False)", shuffle, ("full", "block"))
        if shuffle in (False, "full") and (block_samples, lanes) != (None, None):
            raise ArgumentError("block_samples and lanes belong to shuffle='block'. Pass that, or leave them out.")
        self._target = target = find_target(framework, device)
        target.check_shape(batch_size, seq_len)
        self._rank_was_found = rank is None and world_size is None and target.share is None
        rank, world_size = ranks.find_rank(rank, world_size, target.share)
        config = resolve(config, backend)
        mixture = data if isinstance(data, Mixture) else None
        self._names = [] if mixture is None else mixture._names
        datasets = data._datasets if isinstance(data, Mixture) else [as_dataset(data, config, storage_options)]
        self._output = choose_output(
            [Ids.of(dataset) for dataset in datasets],
            target,
            (batch_size, seq_len),
            output=output,
            packed=packing != "concat",
            dtype=dtype,
            mask_boundaries=mask_boundaries,
            pad_id=pad_id,
            max_segments=max_segments,
        )
        self._samples = samples = samples_of(datasets, self._output, packing, config.cache_dir)
        self._any_shuffle = shuffle is True
        if shuffle is True:
            shuffle = "full" if all(dataset._layout.in_place for dataset in datasets) else "block"
        if block_samples is None:
            block_samples = max(1, max(default_block_tokens(d._layout, d.num_tokens) for d in datasets) // seq_len)
        self._schedule = Schedule(
            num_samples=sum(samples.counts),
            batch_size=batch_size,
            rank=rank,
            world_size=world_size,
            shuffle=shuffle,
            seed=arguments.integer("seed", seed, 0, 2**64 - 1),
            block_samples=arguments.integer("block_samples", block_samples, 1),
            lanes=batch_size * world_size if lanes is None else arguments.integer("lanes", lanes, 1),
            repeat=arguments.boolean("repeat", repeat) or mixture is not None,
            drop_last=arguments.boolean("drop_last", drop_last),
        )
        self._cursor = Cursor(0, 0)
        self._check_size()
        if mixture is not None:
            blend = Blend(mixture._names, samples.counts, mixture._phases)
            self._schedule = MixedSchedule.like(self._schedule, blend)

        views = not arguments.boolean("copy", copy) and shuffle is False and self._output.dtype == samples.dtype
        views &= mixture is None and not self._output.needs_documents
        views &= framework == "numpy"  # torch would let a read-only mapping be written, and JAX refuses one
        self._reader, self._backend = wire(samples, self._schedule, self._output, target, config, views=views)
        # Blocks are fetched and decoded by threads of their own, within limits that each further reader would multiply.
        self._readers = config.readers if all(dataset._layout.in_place for dataset in datasets) else 1
        self._counters: list[Counters] = []  # one for each reader
        self._own_counters = Counters()  # of batch_at
        self._handed_out = 0
        self._waited_s = 0.0
        self._finish_epoch = False  # set_epoch named this epoch, so the next loop must not stand for the one after
        self._closed = False
        self._forget_process()

    @property
    def backend(self) -> str:
        """The backend in use: "uring" or "mmap"."""
        return self._backend.name

    @property
    def epoch(self) -> int:
        """The current epoch, from 0."""
        return self._cursor.epoch

    def __len__(self) -> int:
        return self._schedule.steps_per_epoch

    def __iter__(self) -> Iterator[Any]:
        if self._rank_was_found:
            ranks.check_unchanged(self._schedule.rank, self._schedule.world_size)
        with self._locked():
            if not self._finish_epoch:
                self._cursor = self._schedule.next_step(self._cursor)
        return _Loop(self)

    def seek(self, step: int) -> None:
        """Make `step` of the current epoch the next one. Takes constant time."""
        with self._locked():
            self._move(self._cursor_at(step, len(self)))
            self._finish_epoch = True

    def batch_at(self, step: int) -> Any:
        """The batch at `step` of the current epoch. The loader stays where it is."""
        with self._locked():
            cursor = self._cursor_at(step, len(self) - 1)
            return self._output.arrange(self._pipeline.one_step(self._schedule, cursor, self._own_counters))

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. If it is the current one, the position is kept. A mixture has no epochs."""
        epoch = arguments.integer("epoch", epoch)
        with self._locked():
            if epoch != self._cursor.epoch and not self._names:
                self._move(Cursor(epoch, 0))
            self._finish_epoch = True

    def state_dict(self) -> dict[str, Any]:
        """Small plain JSON, equal on all ranks. It counts the samples handed out, not those read ahead."""
        return state.save(self._cursor, self._schedule, self._stream())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a saved state, on any world size and batch size. Takes constant time."""
        with self._locked():
            cursor, schedule = state.load(state_dict, self._schedule, self._stream(), any_shuffle=self._any_shuffle)
            if schedule.has_filler(cursor):
                self._output.check_padding()
            self._pipeline.stop()
            self._finish_epoch &= cursor.epoch == self._cursor.epoch  # some trainers call set_epoch before they load
            self._cursor, self._schedule = cursor, schedule

    def stats(self) -> dict[str, Any]:
        """Totals so far. `reads`, `direct_reads`, `bytes` and `submit_calls` include what was read ahead."""
        values = np.sum([counters.values for counters in (self._own_counters, *self._counters)], axis=0)
        counts = dict(zip(Counters.NAMES, values.tolist(), strict=True))
        totals = {"backend": self.backend, "batches": self._handed_out, "wait_seconds": self._waited_s, **counts}
        if isinstance(self._schedule, MixedSchedule):
            samples, drawn = self._samples, self._schedule.blend.drawn(self._cursor.position)
            totals["sources"] = {
                name: {"samples": rows, "tokens": samples.tokens_in(i, rows), "epochs": rows / samples.counts[i]}
                for i, (name, rows) in enumerate(zip(self._names, drawn, strict=True))
            }
        return totals

    def close(self) -> None:
        """Release the threads, the files and the ring. Batches stay valid, and `state_dict` and `stats` still work."""
        self._closed = True
        self._pipeline.stop()  # before the lock: another thread may hold it while it waits for a batch
        if self._pid == _process_id:
            with self._lock:
                self._pipeline.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("_lock", "_pipeline")}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self._forget_process()

    def _forget_process(self) -> None:
        """Start with no thread and no ring: in a new loader, a copy, or a forked child, which inherits neither."""
        self._pid = _process_id
        self._lock = threading.RLock()
        self._pipeline = self._new_pipeline()
        weakref.finalize(self, self._pipeline.end)

    def _new_pipeline(self) -> Any:
        return Pipeline(self._reader, self._backend, self._counters, self._output, self._target, self._readers)

    def _locked(self) -> threading.RLock:
        if self._closed:
            raise ArgumentError("the loader is closed. Make a new one; load_state_dict carries the position over.")
        if self._pid != _process_id:
            if self._target.gpu is not None:
                raise DeviceError("CUDA does not survive a fork. Make the loader in a process that was spawned.")
            self._forget_process()
        return self._lock

    def _next(self) -> Any:
        """The next batch of this epoch, or None at its end."""
        with self._locked():
            self._finish_epoch = False
            schedule, cursor = self._schedule, self._cursor
            if not schedule.steps_left(cursor):
                self._cursor = schedule.next_step(cursor)
                return None
            try:
                batches, step, waited_s = self._pipeline.take(schedule, cursor)
                batch = self._output.arrange(batches.fields(step))
                self._waited_s += waited_s
                self._handed_out += 1
                self._cursor = schedule.advance(cursor, 1)
            except BaseException:
                self._pipeline.stop()  # the cursor has not moved, so another try reads this step again
                raise
            return batch

    def _steps_left(self) -> int:
        return self._schedule.steps_left(self._cursor)

    def _check_turns(self) -> None:
        """Refuse to be copied into a DataLoader's workers, if they could not give the same batches."""
        if self._target.gpu is not None:
            raise ArgumentError(
                "a DataLoader's workers cannot put batches on a GPU. Pass num_workers=0: the loader reads ahead itself."
            )

    def _take_turns(self, first: int, every: int) -> None:
        """Be one of `every` copies that take the steps in turn, and begin `first` steps from here."""
        with self._locked():
            self._pipeline.stop()
            self._cursor = dataclasses.replace(self._schedule, every=1).advance(self._cursor, first)
            self._schedule = dataclasses.replace(self._schedule, every=every)

    def _move(self, cursor: Cursor) -> None:
        if self._schedule.next_step(cursor) != self._schedule.next_step(self._cursor):
            self._pipeline.stop()
        self._cursor = cursor

    def _cursor_at(self, step: int, last: int) -> Cursor:
        step = arguments.integer("step", step, -arguments.MAX_INT)
        if self._schedule.repeat:  # an endless stream has a batch at every step
            last = arguments.MAX_INT // self._schedule.global_batch
        if not 0 <= step <= last:
            raise RangeError(f"step must be from 0 to {last}, not {step}. Steps count within the current epoch.")
        cursor = self._schedule.advance(Cursor(self._cursor.epoch, 0), step)
        if isinstance(self._schedule, MixedSchedule) and cursor.position < self._schedule.blend.known_from:
            raise RangeError(f"step {step} came before the loaded state, under other weights. Load an earlier state.")
        return cursor

    def _stream(self) -> state.Stream:
        samples = self._samples
        sources = [
            state.Source(dataset._fingerprint, dataset.num_tokens, count, plan)
            for dataset, count, plan in zip(samples.datasets, samples.counts, samples.plans, strict=True)
        ]
        return state.Stream(self._output.seq_len, self._packing, sources, self._names)

    def _check_size(self) -> None:
        schedule, output = self._schedule, self._output
        for dataset, count in zip(self._samples.datasets, self._samples.counts, strict=True):
            if count < 1:
                raise ArgumentError(
                    f"{dataset} is too small for one sample of {output.row_tokens} tokens. Lower seq_len."
                )
            if "sample_ids" in output.fields and count > np.iinfo(output.id_dtype).max:
                raise ArgumentError(f"the sample_ids of {dataset} need 64 bits. Set jax_enable_x64.")
        if not schedule.steps_left(self._cursor):
            raise ArgumentError(
                f"{self._samples.datasets[0]} has {schedule.num_samples} samples, fewer than one global batch of "
                f"{schedule.batch_size} x {schedule.world_size}. Lower batch_size or seq_len, or pass drop_last=False."
            )
        if schedule.has_filler(self._cursor):
            output.check_padding()


class _Loop:
    """One `for` loop. Not a generator, because after an error a generator would report the end of the epoch."""

    def __init__(self, loader: Loader) -> None:
        self._loader: Loader | None = loader

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if (loader := self._loader) is None:
            raise StopIteration
        try:
            batch = loader._next()
        except Exception:
            loader._pipeline.dismiss_daemon()
            raise
        if batch is None:
            self._loader = None
            raise StopIteration
        return batch
