"""`TokenDataset`: a loader for code that insists on a torch `DataLoader`."""

import contextlib
import json
import multiprocessing.context
import os
import sys
import warnings
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from ..deliver.target import missing
from ..errors import ArgumentError, StateError, trying_to
from ..files import lock
from ..loader.turns import TurnTakingLoader

try:
    from torch.utils.data import IterableDataset, get_worker_info
except ModuleNotFoundError as error:
    raise missing("torch") from error

_UNPREPARED = "Leave this DataLoader out of accelerator.prepare, or pass a plast_uring.Loader in its place."
_ENDLESS = (
    "the DataLoader's workers have read ahead in this endless stream, so a new loop cannot tell where the last one "
    "stopped. Keep one iterator, pass num_workers=0, or first call load_state_dict."
)


class TokenDataset(IterableDataset):  # type: ignore[misc]
    """A `Loader` as an `IterableDataset`, for code that insists on a torch `DataLoader`.

        dataset = TokenDataset("tokens/", seq_len=2048, batch_size=32)
        for inputs, targets in DataLoader(dataset, batch_size=None):  # the dataset yields whole batches
            ...

    It takes the arguments of `Loader`, with `framework="torch"` as the default. With `num_workers=0`, which is fastest,
    it behaves just as a `Loader` does.

    Workers give the same batches in the same order, on the CPU only. But they run ahead of your loop. So a loop that is
    left early cannot be continued, and only torchdata's `StatefulDataLoader` can save a state.
    docs/frameworks.md has the details.
    """

    def __init__(self, data: Any, **loader_arguments: Any) -> None:
        self._loader = TurnTakingLoader(data, **{"framework": "torch", "copy": True, **loader_arguments})
        self._board = _Board()
        self._resumed = False  # in a worker: its own state was loaded, and holds for its next loop
        self._named: int | None = None  # by set_epoch, so that the next loop of workers stays in this epoch
        self._loaded = False
        self._prepared = False  # by Accelerate

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        if worker is None:
            with self._board.open() as board:
                if board.get("joined"):
                    self._loader.load_state_dict(board["start"])
                    self._next_epoch(board)
                board.clear()
            self._named = None
            return iter(self._loader)
        self._loader.check_turns()
        return self._work(worker.id, self._join(worker.id, worker.num_workers, worker.seed - worker.id))

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. If the dataset is already in that epoch, it stays where it is."""
        if self._is_in_a_loop_of_accelerate():  # a prepared DataLoader calls this as each loop begins
            self._prepared = True
            if self._loader.world_size > 1:
                raise ArgumentError(f"Accelerate would split batches that are already this rank's share. {_UNPREPARED}")
            if self._loaded:
                raise ArgumentError(f"Accelerate counts epochs from 0, and would undo the loaded state. {_UNPREPARED}")
        with self._board.open() as board:
            if board.get("joined"):
                self._catch_up(board, epoch)
        self._loader.set_epoch(epoch)
        self._named = self._loader.epoch
        self._post()

    def state_dict(self) -> dict[str, Any]:
        """Return the state, as `Loader.state_dict` does. With workers, take it from a `StatefulDataLoader` instead."""
        if self._prepared:
            raise StateError(f"Accelerate reads a batch ahead, so this state would skip one. {_UNPREPARED}")
        if (worker := get_worker_info()) is not None:
            return {"worker": self._turn(worker), "loader": self._loader.state_dict()}
        with self._board.open() as board:
            if board.get("joined"):
                raise StateError(
                    "the DataLoader's workers read ahead, so this process cannot tell which batches were used. Take "
                    "the state from torchdata's StatefulDataLoader, or pass num_workers=0."
                )
        return self._loader.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume from a saved state, as `Loader.load_state_dict` does."""
        worker = get_worker_info()
        if worker is None:
            self._loader.load_state_dict(state_dict)
            self._loaded = True
            self._post()
        elif state_dict.get("worker") == self._turn(worker):
            self._loader.load_turn(state_dict["loader"], worker.num_workers)
            self._resumed = True
        else:
            raise StateError(
                "the state was saved by a DataLoader's workers, so it fits only the same num_workers, global batch "
                "size and weights of a mixture. Resume with those. To be able to change them, train with "
                "num_workers=0."
            )

    def _is_in_a_loop_of_accelerate(self) -> bool:
        accelerate = sys.modules.get("accelerate.state")
        dataset = getattr(accelerate and accelerate.GradientState().active_dataloader, "dataset", None)
        return dataset is self or getattr(dataset, "dataset", None) is self  # it wraps one to split its batches

    def _turn(self, worker: Any) -> list[Any]:
        """The settings that decide which steps this worker takes, apart from those in its loader's state."""
        steps = self._loader.steps
        return [worker.id, worker.num_workers, steps.schedule.global_batch, steps.blend and steps.blend.digest]

    def _catch_up(self, board: dict[str, Any], epoch: int) -> None:
        """Before `set_epoch`, move the loader to where the last loop of workers stopped, as far as that is known."""
        loader = self._loader
        loader.load_state_dict(board["start"])
        if epoch != loader.epoch and loader.steps.blend is None:
            if epoch > loader.epoch and not loader.steps.schedule.repeat:
                loader.finish_epoch()
            return
        if self._ran_to_the_end(board, f"its batches of epoch {epoch} come again"):
            loader.finish_epoch()

    def _post(self) -> None:
        """Tell workers, which may be running already, where their next loop starts."""
        if self._named != self._loader.epoch:  # some trainers call set_epoch before they load a state
            self._named = None
        with self._board.open() as board:
            board.clear()
            board.update(start=self._loader.state_dict(), epoch_named=self._named is not None)

    def _join(self, worker: int, workers: int, seed: int) -> Iterator[Any]:
        """Move this worker's loader to its first step. The first worker to arrive decides where the loop starts."""
        loader = self._loader
        with self._board.open() as board:
            is_new = worker in board.get("joined", [worker]) or board["loop"] != [workers, seed]
            if not self._resumed and "start" in board:
                loader.load_state_dict(board["start"])
            if is_new:
                if not self._resumed and "joined" in board:
                    self._next_epoch(board)
                elif not self._resumed and not board.get("epoch_named") and not loader.steps_left():
                    loader.set_epoch(loader.epoch + 1)
                board.update(start=loader.state_dict(), loop=[workers, seed], joined=[], finished=[])
            board["joined"].append(worker)
        loop = loader.take_turns(0 if self._resumed else worker, workers)
        self._resumed = False
        self._report(worker)
        return loop

    def _next_epoch(self, board: dict[str, Any]) -> None:
        """Move to the epoch after a loop with workers. The loader must stand where that loop began."""
        epoch = self._loader.epoch
        self._ran_to_the_end(board, f"the rest of epoch {epoch} is skipped, unless set_epoch says where to start")
        self._loader.finish_epoch()
        self._loader.set_epoch(epoch + 1)

    def _ran_to_the_end(self, board: dict[str, Any], consequence: str) -> bool:
        """Whether the last loop with workers finished its epoch. If not, its last step is unknown, so warn."""
        if self._loader.steps.schedule.repeat:
            raise ArgumentError(_ENDLESS)
        if len(board["finished"]) >= board["loop"][0]:
            return True
        warnings.warn(
            f"a loop with workers was left early, so {consequence}. Keep one iterator or pass num_workers=0 to go on "
            "from where it stopped.",
            RuntimeWarning,
            stacklevel=4,
        )
        return False

    def _work(self, worker: int, loop: Iterator[Any]) -> Iterator[Any]:
        """Stop short of the loader's own move to the next epoch: other workers may have steps left in this one."""
        while self._loader.steps_left():
            batch = next(loop)
            self._report(worker)
            yield batch

    def _report(self, worker: int) -> None:
        if not self._loader.steps_left():
            with self._board.open() as board:
                if worker in board.get("joined", ()):
                    board["finished"].append(worker)


class _Board:
    """A small JSON dict that a dataset and its workers all read and write, to agree on where the next loop starts.

    Attributes cannot do that: a worker has only a copy of them, which goes stale or dies with it. The dict lies in an
    unnamed file in memory, so a killed job leaves nothing behind.
    """

    def __init__(self) -> None:
        descriptor = os.memfd_create("plast_uring epoch")
        weakref.finalize(self, os.close, descriptor)
        self._path = f"/proc/{os.getpid()}/fd/{descriptor}"

    def __reduce__(self) -> Any:
        if multiprocessing.context.get_spawning_popen() is None:  # a copy, not a worker
            return _Board, ()
        return object.__new__, (_Board,), vars(self)

    @contextlib.contextmanager
    def open(self) -> Iterator[dict[str, Any]]:
        with trying_to("reach the process that made this TokenDataset"), open(self._path, "r+b") as file:
            lock.take(file.fileno())
            content = json.loads(file.read() or b"{}")
            yield content
            text = json.dumps(content).encode()
            os.pwrite(file.fileno(), text.ljust(file.tell()), 0)  # one call, because a worker may be killed
