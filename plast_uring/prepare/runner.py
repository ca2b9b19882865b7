"""Driving a pool through a list of tasks, while the journal and the user are kept informed."""

import dataclasses
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

from ..errors import DataError
from ..tokenizer import Tokenizer, encoders
from . import shuffle
from .dispatcher import Dispatcher
from .encode import JobSettings
from .journal import Journal
from .tasks import Result, Task
from .units import Series


class Executor(Protocol):
    def warm_up(self, count: int) -> None: ...

    def run(self, dispatcher: Dispatcher) -> Iterator[Result | int]: ...

    def close(self) -> None:
        """End all workers. Safe to repeat."""


class Runner:
    def __init__(self, executor: Executor, journal: Journal, progress: bool, tokenizer: Tokenizer) -> None:
        self._executor = executor
        self._journal = journal
        self._progress = progress
        self._tokenizer = tokenizer
        self._may_warn = tokenizer.definition is not None and not tokenizer.family
        self.reused = self.new_tokens = 0

    def tokenize(self, todo: Iterable[Task | Series]) -> None:
        for result in self._run("Tokenizing", todo):
            self.new_tokens += sum(shard.tokens for shard in result.shards)
        self._may_warn = False

    def shuffle(self, settings: JobSettings, tokenized: Sequence[Result], seed: int) -> list[Result]:
        journal = self._journal
        deals = shuffle.deals(settings, [shard for result in tokenized for shard in result.shards], seed)
        undealt = {name for deal in deals if deal.name not in journal.finished for name in deal.shard.files()}
        if lost := [result for result in tokenized if undealt.intersection(_shard_files(result)) - result.files.keys()]:
            for result in lost:
                journal.forget(result.name)
            raise DataError(
                f"{settings.folder} has lost temporary files of the shuffle. Run the job again to remake them."
            )
        list(self._run("Shuffling 1/2", deals))
        for result in tokenized:  # so that the disk holds the tokens twice at most
            journal.release(result, _shard_files(result))
        gathers = shuffle.gathers(deals, [journal.finished[deal.name] for deal in deals])
        list(self._run("Shuffling 2/2", gathers))
        return [journal.finished[gather.name] for gather in gathers]

    def _run(self, title: str, todo: Iterable[Task | Series]) -> Iterator[Result]:
        from tqdm import tqdm

        dispatcher, done = Dispatcher(todo, self._journal.finished), 0
        live = self._progress and (sys.stderr.isatty() or "ipykernel" in sys.modules)
        interval_s = 0.2 if live else 30  # a log file gets a line now and then
        self._may_warn = self._may_warn and not encoders.warn_if_slow(dispatcher.left)
        style: dict[str, Any] = {"unit": "B", "unit_scale": True, "mininterval": interval_s, "miniters": 1}
        total = dispatcher.left or None  # an iterable's is not known
        with tqdm(None, title, total, disable=not self._progress, **style) as bar, self._journal.recording() as record:
            for event in self._executor.run(dispatcher):
                if isinstance(event, Result):
                    self._tokenizer.check(event.samples)
                    record.add(dataclasses.replace(event, samples=[], by_fastokens=bool(self._tokenizer.family)))
                    done += event.size
                    self._may_warn = self._may_warn and not encoders.warn_if_slow(done + dispatcher.left)
                    yield event
                else:
                    bar.total = total and max(done + dispatcher.left, done + event)
                    bar.update(done + event - bar.n)
            bar.total = done
        self.reused += dispatcher.reused


def _shard_files(result: Result) -> list[str]:
    return [name for shard in result.shards for name in shard.files()]
