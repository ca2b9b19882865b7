"""Running tasks on a Ray cluster whose machines all see the inputs and the output folder under the same paths."""

import collections
import os
from collections.abc import Iterator
from typing import Any

from ..errors import ArgumentError, PlastError, WorkerError
from ..files.durable import sync
from . import tasks
from .dispatcher import Dispatcher
from .tasks import Result, Task

_ATTEMPTS = 4  # for one task. If that many workers die on it, the task is the likely cause


class _Actor:
    """One worker. It is an actor so that it keeps its tokenizer, and its place in a compressed file, between tasks."""

    def start(self, definition: bytes | None) -> PlastError | None:
        os.environ.update(tasks.ONE_THREAD)
        try:
            self._tools = tasks.Tools(definition)
        except Exception as error:
            return tasks.explain(error)
        return None

    def perform(self, task: Task) -> Result | PlastError:
        result = tasks.perform(task, self._tools, lambda step: None)
        try:
            for name in result.files if isinstance(result, Result) else ():
                sync(os.path.join(task.folder, name))  # only the machine that wrote a file can flush it
        except PlastError as error:
            return error
        return result


class RayPool:
    """Uses the cluster that Ray is connected to, else the one that `ray.init()` finds or starts."""

    def __init__(self, size: int | None, definition: bytes | None) -> None:
        try:
            import ray
        except ImportError:
            raise ArgumentError("executor='ray' needs Ray. Install the extra: pip install '.[ray]'.") from None
        self._ray: Any = ray
        self._size = size
        self._definition = definition
        self._stored_definition: Any = None
        self._connected_here = False
        self._actors: list[Any] = []
        self._idle: list[int] = []
        self._calls: dict[Any, tuple[int, Task | None]] = {}  # a call without a task starts the actor

    def warm_up(self, count: int) -> None:
        """Do nothing: we connect to the cluster only once we know that there is work."""

    def run(self, dispatcher: Dispatcher) -> Iterator[Result | int]:
        ray = self._ray
        again: collections.deque[Task] = collections.deque()
        losses: collections.Counter[str | None] = collections.Counter()
        while True:
            # Only an actor that has started gets a task: one that waits for a core may never get it.
            for number in list(self._idle):
                if task := again.popleft() if again else dispatcher.take(number):
                    self._idle.remove(number)
                    self._calls[self._actors[number].perform.remote(task)] = number, task
            if not again and not any(task for _, task in self._calls.values()):
                if not (task := dispatcher.take(0)):
                    return
                again.append(task)
            self._grow()
            for call in ray.wait(list(self._calls), timeout=5)[0]:
                number, task = self._calls.pop(call)
                try:
                    answer = ray.get(call)
                except ray.exceptions.RayError as error:
                    losses[key := task.name if task else None] += 1
                    if losses[key] >= _ATTEMPTS * (1 if task else len(self._actors)):
                        raise WorkerError(
                            f"Ray lost a worker {losses[key]} times while it {task.doing if task else 'started'}: "
                            f"{' '.join(str(error).split())} Check that each machine has plast_uring and enough "
                            "memory. Then run the job again."
                        ) from None
                    again += [task] if task else []
                    ray.kill(self._actors[number])
                    self._actors[number] = self._start(number)
                    continue
                if isinstance(answer, PlastError):
                    raise answer
                del losses[None]
                self._idle.append(number)
                if answer:
                    dispatcher.done(answer)
                    yield answer
                    yield 0

    def _grow(self) -> None:
        """Up to the cluster's cores, which may become more while the job runs."""
        ray = self._ray
        if not ray.is_initialized():
            try:
                ray.init()
            except Exception as error:  # a plain one, if the cluster does not start
                raise WorkerError(f"cannot connect to Ray, or start it: {error} Check RAY_ADDRESS.") from None
            self._connected_here = True
        if self._stored_definition is None:
            self._stored_definition = ray.put(self._definition)
        if not self._idle:
            size = self._size or max(1, int(ray.cluster_resources().get("CPU", 0)))
            while len(self._actors) < size:
                self._actors.append(self._start(len(self._actors)))

    def _start(self, number: int) -> Any:
        actor = self._ray.remote(num_cpus=1)(_Actor).remote()
        self._calls[actor.start.remote(self._stored_definition)] = number, None
        return actor

    def close(self) -> None:
        while self._actors:
            self._ray.kill(self._actors.pop())
        if self._connected_here:
            self._connected_here = False
            self._ray.shutdown()
