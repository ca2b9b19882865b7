"""`Loader`, the public class. It takes a lock around each call, and leaves the work to a producer (producer.py)."""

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

_NOT_A_DATASET = (
    "a plast_uring.Loader gives whole batches, so it cannot be used as a dataset. For transformers, use "
    "plast_uring.adapters.transformers.Trainer, and for TRL, plast_uring.adapters.trl.SFTTrainer. In a loop of your "
    "own, use the loader in place of the DataLoader."
)
_process_id = os.getpid()  # kept here, because a system call at each batch shows in the time between steps


def _note_fork() -> None:
    global _process_id
    _process_id = os.getpid()


os.register_at_fork(after_in_child=_note_fork)


class Loader:
    """Streams shuffled batches of tokens into a training loop, reading ahead in background threads.

        loader = Loader("tokens/", seq_len=2048, batch_size=32, framework="torch")
        for inputs, targets in loader:  # one epoch, in int64 tensors of [32, 2048]
            ...
        state = loader.state_dict()  # pass it to load_state_dict to resume

    The data is cut into samples of `seq_len` tokens, and each sample becomes one row of a batch. One `for` loop is one
    epoch. If you leave a loop early, the next loop continues it. Each batch is a new array that you may keep or change.
    docs/loading.md is the full guide.

    Args:
        data: A folder, file, glob or URL of token shards, or a list of them. Or a `Dataset`, a `Mixture`, the path of a
            mixture's TOML file, or a `TextStream`.
        seq_len: The context length: the number of tokens in a row.
        batch_size: The number of rows in this rank's batch. The global batch has `batch_size * world_size` rows.
        output: What a batch is. "pairs" gives `(inputs, targets)`, "tokens" one array, and "transformers" a dict for
            `model(**batch)`. A list of field names gives a dict of those fields:
            "inputs" or "input_ids"; "targets" (shifted by one); "labels" (not shifted); "loss_mask", "num_targets";
            "sample_ids", "source_ids"; and for document boundaries "position_ids", "segment_ids", "cu_seqlens",
            "max_seqlen".
        shuffle: "full" permutes all samples. "block" shuffles runs of neighbouring samples, which needs fewer,
            larger reads. False keeps the stored order. True means "block" for remote or compressed shards and "full"
            for others, or the shuffle of a state that you load.
        seed: Decides the order, together with the epoch. The order is the same on every machine, backend and release.
        rank, world_size: This process's data-parallel rank, and the number of such ranks. By default they come from
            torch.distributed or JAX, else from `RANK` and `WORLD_SIZE` in the environment, else they are 0 and 1.
        repeat: True makes the loop endless. It runs from one epoch into the next, and drops no sample.
        drop_last: True drops the samples that do not fill an epoch's last global batch. False keeps them, and fills
            that batch up with padding rows, whose targets are `ignore_index`.
        packing: How documents are put into rows. "concat" joins them, and cuts after every `seq_len` tokens. "best_fit"
            fills each row with whole documents and padding. "pad" gives each document a row of its own. "auto" means
            "best_fit" for data with loss masks and "concat" for other data, or the packing of a state that you load.
        too_long: What happens to a document that has a loss mask and is longer than `seq_len`: "error", "drop" or
            "truncate".
        ignore_index: The value of `targets` and `labels` where no loss is wanted.
        mask_boundaries: True gives no loss for predicting the first token of a document from the document before it.
            By default it is True if `output` has a field for document boundaries.
        pad_id: The input id of padding. By default it is the data's EOS, or 0 if there is none.
        max_segments: Gives `cu_seqlens` the fixed length `max_segments + 1`. A segment is the part of a document that
            lies in one row, and a batch with more segments than this is an error.
        framework: The kind of arrays: "numpy", "torch", "jax" or "cupy".
        device: Where the batches are made, such as "cuda", "cuda:1" or the framework's device object. JAX also takes a
            `NamedSharding`.
        dtype: The integer type of the tokens: by default int64, or int32 in JAX. "stored" is the type in the shards.
        copy: False lets NumPy batches be read-only views of the memory-mapped shards. It takes effect only with
            `shuffle=False` and `dtype="stored"`.
        backend: How files are read: "auto", "uring" or "mmap". It overrides `config`, and never changes the batches.
        config: Settings for I/O, memory and the cache: a `Config`, or the path of a TOML file.
        storage_options: If `data` is a URL: fsspec's options, such as credentials, or an fsspec filesystem.
        block_samples: For block shuffle, the number of samples in a block. By default a block holds 1/256 of the data,
            but at least 2**17 and at most 2**20 tokens, and never less than the format decodes at once.
        lanes: For block shuffle or a `TextStream`, the number of places in the data that are read side by side. By
            default it is the global batch size, so that each row of a step comes from another place.
        max_seq_len: The longest `seq_len` that the run will use. If you pass it from the start, you can resume with any
            `seq_len` that divides it.
        order: The version of the shuffled order. Pass 2 for a new run on a mixture: it spreads the sources better over
            the ranks. With `drop_last=False`, 2 also keeps the tokens after the last full sample, in a padded row. 1 is
            the order of release 0.1.0. The default is the order of a state that you load, else 2 for a mixture that
            comes from a file or has no weights, else 1.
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
        """How many samples the run has passed, over all ranks and epochs. `seek(samples=)` takes this number.

        Samples that were dropped or skipped count too. If `seq_len` has changed during the run, the count stays in
        samples of the first `seq_len`.
        """
        return self._producer.samples_before()

    @property
    def settings(self) -> dict[str, Any]:
        """What a trainer must know about the batches, under the names of the arguments.

        `rank`, `world_size`, `order`, `packing` and `repeat` have the values in effect, also if they were left out:
        `repeat` is True for any endless loader, and `packing` is "auto" only if the sources of a mixture differ in it.
        """
        names = ("seq_len", "batch_size", "output", "rank", "world_size", "drop_last", "ignore_index")
        return {name: getattr(self._producer.settings, name) for name in names} | self._producer.settled()

    if not TYPE_CHECKING:
        # Only code that mistakes a loader for a dataset asks for these. A `__getitem__` would invite more of that.

        def __getitems__(self, indices):  # torch's DataLoader
            raise ArgumentTypeError(_NOT_A_DATASET)

        @property
        def column_names(self):  # TRL
            raise AttributeError(_NOT_A_DATASET)

    def __len__(self) -> int:
        """The number of steps in the whole current epoch, however many have been taken."""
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
        """Go forward or back, in constant time. Pass one of the two arguments, and the same on every rank.

        If no state was loaded, the loader assumes that its data and weights have been the same since the run began.

        Args:
            step: A step of the current epoch, counted from 0 at the current global batch size.
            samples: A `position`, in any epoch.
        """
        with self._locked():
            if step is not None and samples is None:
                self._producer.seek(step)
            elif step is None and samples is not None:
                self._producer.seek_samples(samples)
            else:
                raise ArgumentTypeError("seek takes either a step or samples=, such as seek(samples=loader.position)")

    def skip(self, steps: int) -> None:
        """Skip the next `steps` batches, into later epochs if need be, in constant time. Call it on every rank."""
        with self._locked():
            self._producer.skip(steps)

    def batch_at(self, step: int) -> Any:
        """Return the batch at `step` of the current epoch, without moving the loader."""
        with self._locked():
            return self._producer.batch_at(step)

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. If the loader is already in that epoch, it stays where it is.

        You need not call this to get a new order in each epoch. It does nothing for a mixture with weights or a
        `TextStream`, which never end.
        """
        epoch = arguments.integer("epoch", epoch)
        with self._locked():
            self._producer.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the loader's place in the data as a small dict of plain JSON, to save with a checkpoint.

        It counts the batches that you have taken, and not those that were read ahead. All ranks have the same state,
        except with a `TextStream`.
        """
        return self._producer.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume from a saved state, in constant time. The world size and the batch size may have changed.

        If shards were appended since, the epoch in progress finishes on the old ones, and the next epoch has all.
        docs/changing-a-run.md says what else may change. Any other difference raises an error that names it.

        For a `TextStream`, pass this rank's state, or the list of all ranks' states if either size has changed.
        """
        with self._locked():
            self._producer.load_state_dict(state_dict)

    def stats(self) -> dict[str, Any]:
        """Return a dict of totals so far.

        - `batches`: those that you have taken.
        - `wait_seconds`: how long your loop has waited for data.
        - `backend`, and `checked`: whether all reads are checked against checksums.
        - `reads`, `direct_reads`, `bytes`, `submit_calls`: the I/O on shards, including read-ahead.
        - `sources`: for a mixture, the `samples`, `tokens` and `epochs` of each source, over all ranks.
        - `trained_tokens`: for data with loss masks, the tokens with loss in the batches that you have taken.
        - `bad_rows`: for a `TextStream`, the rows that were skipped, including read-ahead.
        """
        return self._producer.stats()

    def close(self) -> None:
        """Release the threads, files and buffers. Batches stay valid, and `state_dict` and `stats` still work."""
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
        """Take a producer, in a new loader, a copy or a forked child. None of those inherits a thread or a ring."""
        self._pid = _process_id
        self._lock = threading.RLock()
        self._producer = producer
        weakref.finalize(self, producer.end)

    def _locked(self) -> threading.RLock:
        if self._closed:
            raise ArgumentError(
                "the loader is closed. To go on, make a new one and load this one's state_dict() into it."
            )
        if self._pid != _process_id:
            if self._producer.settings.target.gpu is not None:
                raise DeviceError(
                    "this loader uses a GPU, and CUDA does not survive a fork. Start the process with 'spawn', and "
                    "make the loader there."
                )
            self._adopt(copy.copy(self._producer))
        return self._lock
