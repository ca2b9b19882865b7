"""`Loader`: the public face of a producer, and the lock around it."""

import copy
import os
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from numpy.typing import DTypeLike

from .. import arguments
from ..config import Config
from ..dataset import Dataset, Mixture, OnTheFly, sources_of
from ..errors import ArgumentError, ArgumentTypeError, DeviceError
from ..files.remote import StorageOptions
from . import ranks
from ._loop import Loop
from .producer import Producer
from .settings import Settings
from .shards import ShardProducer
from .steps import Steps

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
            "auto": what a loaded state says, else "best_fit" for a source with loss masks and "concat" for any other.
        too_long: For a document with a loss mask that is longer than a row: "error", "drop" or "truncate".
        ignore_index: What stands in `targets` and `labels` where there is no loss, in place of -100.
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
        max_seq_len: A multiple of `seq_len`. The run's states then load under any `seq_len` that divides it.
        order: 1 is the order of release 0.1.0. 2 keeps each rank of a mixture to its own blocks, and with
            `drop_last=False` also gives the last, short row. By default what a loaded state says, else 2 for a
            mixture from a file or without weights, else 1.
    """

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
        packing: str = "auto",
        too_long: str = "error",
        ignore_index: int = -100,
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
        max_seq_len: int | None = None,
        order: int | None = None,
    ) -> None:
        settings = Settings.check(locals())
        self._closed = False
        if isinstance(data, OnTheFly):
            self._adopt(data._producer(settings))
        else:
            self._adopt(ShardProducer(Steps.of(sources_of(data, settings.config, settings.storage_options), settings)))

    @property
    def backend(self) -> str:
        """The backend in use: "uring" or "mmap", or "text" for a `TextStream`."""
        return self._producer.backend

    @property
    def epoch(self) -> int:
        """The current epoch, from 0."""
        return self._producer.epoch

    @property
    def position(self) -> int:
        """The samples of all earlier epochs, plus the offset in this one, over all ranks.

        Those that were dropped or skipped count too. If `seq_len` has changed, it counts rows of the run's first one.
        """
        return self._producer.samples_before()

    def __len__(self) -> int:
        return self._producer.steps_per_epoch()

    def __bool__(self) -> bool:
        return True  # also for a TextStream, which has no length

    def __iter__(self) -> Iterator[Any]:
        if (settings := self._producer.settings).rank_was_found:
            ranks.check_unchanged(settings.rank, settings.world_size)
        with self._locked():
            self._producer.begin_loop()
        return Loop(self)

    def seek(self, step: int | None = None, *, samples: int | None = None) -> None:
        """Go to the `position` `samples`, or to `step` times today's global batch within the current epoch.

        Takes constant time. Without a loaded state, today's data and weights are taken to have held from the start.
        """
        with self._locked():
            if step is not None and samples is None:
                self._producer.seek(step)
            elif step is None and samples is not None:
                self._producer.seek_samples(samples)
            else:
                raise ArgumentTypeError("seek takes either a step or samples=, such as seek(samples=loader.position)")

    def skip(self, steps: int) -> None:
        """Pass over the next steps, on through later epochs. Takes constant time. Call it on every rank."""
        with self._locked():
            self._producer.skip(steps)

    def batch_at(self, step: int) -> Any:
        """The batch at `step` of the current epoch. The loader stays where it is."""
        with self._locked():
            return self._producer.batch_at(step)

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. If it is the current one, the position is kept.

        It does nothing for a mixture with weights or a `TextStream`, which have no epochs of their own.
        """
        epoch = arguments.integer("epoch", epoch)
        with self._locked():
            self._producer.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Small plain JSON. It counts the samples handed out, not those read ahead.

        It is equal on all ranks, except for a `TextStream`.
        """
        return self._producer.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a saved state, on any world size and batch size. Takes constant time.

        Shards may have been appended since: the epoch in progress ends on the old ones, and the next has all.

        A `TextStream` takes this rank's state or, on another world size, the list of the states of all ranks.
        """
        with self._locked():
            self._producer.load_state_dict(state_dict)

    def stats(self) -> dict[str, Any]:
        """Totals so far. `reads`, `direct_reads`, `bytes`, `submit_calls` and `bad_rows` include the read-ahead."""
        return self._producer.stats()

    def close(self) -> None:
        """Release the threads, the files and the ring. Batches stay valid, and `state_dict` and `stats` still work."""
        self._closed = True
        self._producer.stop()  # before the lock: another thread may hold it while it waits for a batch
        if self._pid == _process_id:
            with self._lock:
                self._producer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self._adopt(copy.copy(self._producer))

    def _adopt(self, producer: Producer[Any]) -> None:
        """For a new loader, a copy of one, or a forked child. None of them inherits a thread or a ring."""
        self._pid = _process_id
        self._lock = threading.RLock()
        self._producer = producer
        weakref.finalize(self, producer.end)

    def _locked(self) -> threading.RLock:
        if self._closed:
            raise ArgumentError("the loader is closed. Make a new one; load_state_dict carries the position over.")
        if self._pid != _process_id:
            if self._producer.settings.target.gpu is not None:
                raise DeviceError("CUDA does not survive a fork. Make the loader in a process that was spawned.")
            self._adopt(copy.copy(self._producer))
        return self._lock
