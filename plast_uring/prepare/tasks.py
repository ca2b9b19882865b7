"""What workers run, and what they answer. A task alone fixes its output, so it may run anywhere, or twice."""

import contextlib
import dataclasses
import glob
import os
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from ..config import Config
from ..errors import PlastError, WorkerError
from ..formats.native import ShardEntry
from ..text import corpus
from ..tokenizer import Tokenizer, encoders, loading
from ..tokenizer.comparison import Sample

ONE_THREAD = {"TOKENIZERS_PARALLELISM": "false"} | dict.fromkeys(  # for a worker
    ("FASTOKENS_BPE_THREADS", "RAYON_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"
)


@dataclass(frozen=True)
class Result:
    name: str  # of its task
    files: dict[str, int]  # all that it wrote into the work folder, with their sizes
    size: int  # of the work, in the measure of the task's own `size`
    shards: list[ShardEntry] = field(default_factory=list)
    empty_documents: int = 0
    bad_rows: int = 0
    lines: list[int] = field(default_factory=list)  # in each piece
    at_end: bool = True  # of the file that was read last
    fraction: float = 1  # the share of that file that has been read
    chat_counts: dict[str, int] = field(default_factory=dict)
    spelled: dict[str, int] = field(default_factory=dict)  # the counts of a `spelling.Sample`
    by_fastokens: bool = False
    samples: list[Sample] = field(default_factory=list)  # for the job to compare, before it records the result


class Tools:
    """What a worker keeps from task to task: its tokenizer, and its place in the file that it last read."""

    def __init__(self, definition: bytes | None) -> None:
        if definition is not None:
            encoders.use_one_thread()
        self.samples: list[Sample] = []
        family = loading.family(definition) if Config().fastokens else None  # a guess: each task says which it is
        self.tokenizer = Tokenizer(definition, family=family, samples=self.samples)
        self.tokenizer.prepare()  # now, while the parent is still loading its own
        self.cursor = corpus.PieceReader()
        self.chat_encoders: dict[str, Any] = {}  # by the job's fingerprint


class Task(Protocol):
    @property
    def name(self) -> str:
        """Identifies the task's output: the same in every run of the job, and different if the output would differ."""

    @property
    def size(self) -> int:
        """About how many bytes it handles."""

    @property
    def folder(self) -> str: ...

    @property
    def doing(self) -> str:
        """Completes "while it ...", in a message."""

    def run(self, tools: Tools, prefix: str, report: Callable[[int], object]) -> Result:
        """Write files whose names begin with `prefix`. `report` is told how much more of `size` is done."""


def perform(task: Task, tools: Tools, report: Callable[[int], object]) -> Result | PlastError:
    # Each attempt has files of its own: a worker that was given up for lost may still be writing.
    prefix = f"{task.name}.{os.urandom(4).hex()}"
    try:
        result = dataclasses.replace(task.run(tools, prefix, report), samples=tools.samples.copy())
        tools.samples.clear()
        return result
    except BaseException as error:  # includes a panic in the tokenizer
        for name in glob.glob(f"{prefix}*", root_dir=task.folder):
            with contextlib.suppress(OSError):
                os.unlink(os.path.join(task.folder, name))
        return explain(error)


def explain(error: BaseException) -> PlastError:
    if isinstance(error, PlastError):
        return error
    if isinstance(error, MemoryError):
        return WorkerError("a worker ran out of memory. Use fewer workers, or split the longest documents.")
    return WorkerError(f"a worker failed: {' '.join(''.join(traceback.format_exception(error)).split())}")
