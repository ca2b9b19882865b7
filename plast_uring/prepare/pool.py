"""Running tasks on local worker processes.

Workers are new interpreters that import only our package. `multiprocessing` would either fork a parent that may
have threads or CUDA, or import the user's script again, which fails in a notebook and without a `__main__` guard.
"""

import contextlib
import math
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from multiprocessing.connection import Pipe, wait

from ..engine import machine
from ..errors import PlastError, WorkerError, trying_to
from .dispatcher import Dispatcher
from .tasks import ONE_THREAD, Result, Task

_PROCESS_BYTES = 512 * 2**20  # with a large vocabulary
_PROGRAM = (
    "import gc, sys; gc.disable(); sys.path[:] = sys.argv[3:]; "
    f"from {__package__}.worker import main; main(*map(int, sys.argv[1:3]))"
)


def usable_cores() -> int:
    """The cores that we may run on, limited by a cgroup's CPU quota: a Kubernetes pod sees all of the machine's."""
    return math.ceil(min(len(os.sched_getaffinity(0)), machine.cpu_quota()))


def default_workers() -> int:
    """One for each core, as far as memory has room for them beside the job's own process."""
    return max(1, min(usable_cores(), machine.memory_limit() // _PROCESS_BYTES - 1))


class _Worker:
    def __init__(self, definition_descriptor: int) -> None:
        self.connection, theirs = Pipe()
        self.task: Task | None = None
        self.progress = 0
        descriptors = [theirs.fileno(), definition_descriptor]
        path = [entry for entry in sys.path if isinstance(entry, str)]
        # The worker inherits the blocked signal: Ctrl-C is for the parent, which then ends the workers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, *map(str, descriptors), *path],
                stdin=subprocess.PIPE,
                pass_fds=descriptors,
                env=os.environ | ONE_THREAD,
            )
        finally:
            theirs.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def give(self, task: Task) -> None:
        self.task = task
        with contextlib.suppress(ConnectionError):  # the next receive reports it
            self.connection.send(task)

    def receive(self) -> Result | None:
        try:
            message: int | Result | PlastError = self.connection.recv()
        except (EOFError, OSError):
            code = self.process.wait()
            how = f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with {code}"
            raise WorkerError(
                f"a worker {how} while it {self.task and self.task.doing}. If memory ran out, use fewer workers. "
                "Then run the job again."
            ) from None
        if isinstance(message, PlastError):
            raise message
        if isinstance(message, int):
            self.progress = message
            return None
        self.task, self.progress = None, 0
        return message


class Pool:
    """Starts up to `size` workers, as there is work for them."""

    def __init__(self, size: int | None, definition: bytes | None) -> None:
        self._size = size or default_workers()
        self._definition = definition
        self._workers: list[_Worker] = []

    def warm_up(self, count: int) -> None:
        """Start workers now, so that they load the tokenizer while the parent does."""
        if len(self._workers) < min(count, self._size):
            # A file in memory, since a pipe would hold the parent up until the worker reads.
            with trying_to("start a worker process"), open(os.memfd_create("tokenizer"), "wb") as file:
                file.write(self._definition or b"")
                file.flush()
                while len(self._workers) < min(count, self._size):
                    self._workers.append(_Worker(file.fileno()))

    def run(self, dispatcher: Dispatcher) -> Iterator[Result | int]:
        """Gives results in any order, and in between how much of the running tasks is done."""
        while True:
            for number in range(self._size):
                if number >= len(self._workers) or self._workers[number].task is None:
                    if task := dispatcher.take(number):
                        self.warm_up(number + 1)
                        self._workers[number].give(task)
                    elif number >= len(self._workers):
                        break
            if not (busy := [worker for worker in self._workers if worker.task]):
                return
            dispatcher.look_ahead()
            ready = wait([worker.connection for worker in busy])
            for worker in busy:
                if worker.connection in ready and (result := worker.receive()):
                    dispatcher.done(result)
                    yield result
            yield sum(worker.progress for worker in busy)

    def close(self) -> None:
        for worker in self._workers:
            worker.process.kill()
        while self._workers:
            worker = self._workers.pop()
            worker.process.communicate()
            worker.connection.close()
