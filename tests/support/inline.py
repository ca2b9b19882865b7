"""Jobs without worker processes and flushes, which take most of a small job's time."""

import os
import pickle

import pytest

from plast_uring.prepare import job, tasks
from plast_uring.tokenizer import encoders


class InlinePool:
    """One worker, in this process. Tasks and answers are pickled, as for a real one."""

    def __init__(self, size, definition):
        self._definition, self._tools = definition, None

    def warm_up(self, count):
        pass

    def run(self, feed):
        while task := feed.take(0):
            self._tools = self._tools or tasks.Tools(self._definition)
            answer = pickle.loads(pickle.dumps(tasks.perform(pickle.loads(pickle.dumps(task)), self._tools, int)))
            if isinstance(answer, Exception):
                raise answer
            feed.done(answer)
            yield answer

    def close(self):
        if self._tools:
            self._tools.cursor.close()


def run_jobs_inline(patch):
    """A job that names a number of `workers` still gets real ones."""
    real = job.Pool
    patch.setattr(job, "Pool", lambda size, definition: (real if size else InlinePool)(size, definition))
    patch.setattr(encoders, "use_one_thread", lambda: None)
    patch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture(autouse=True)
def inline_jobs(monkeypatch):
    """In each module that imports it, even at full size. A quick run has inline jobs everywhere."""
    run_jobs_inline(monkeypatch)
