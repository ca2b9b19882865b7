"""Takes chance out of the order in which a loader's thread and its consumer run."""

import queue
import threading
from types import SimpleNamespace

from plast_uring.loader import read_ahead, readers
from plast_uring.loader.reader_count import ReaderCount


def reader_first(patch):
    """For the next loader: the calling thread goes on only when its one reader has done all it can, and waits."""
    consumer, changed, queues = threading.current_thread(), threading.Condition(), []
    started = threading.Event()  # the first slots are put before there is a thread

    def let_the_reader_run():
        if threading.current_thread() is consumer:
            with changed:
                assert changed.wait_for(lambda: any(one.missing > 0 for one in queues), 60), "the reader has failed"

    class Handover(queue.SimpleQueue):
        def __init__(self):
            self.missing = 0  # the items asked for, less those given
            queues.append(self)

        def count(self, more):
            with changed:
                self.missing += more
                changed.notify_all()

        def put(self, item):
            self.count(-1)
            super().put(item)
            if started.is_set() and item is not None and not isinstance(item, BaseException):  # those end the thread
                let_the_reader_run()

        def get(self, block=True):
            if not block and self.empty():
                raise queue.Empty
            started.set()
            let_the_reader_run()
            self.count(1)
            return super().get()

    patch.setattr(read_ahead, "queue", SimpleNamespace(SimpleQueue=Handover, Empty=queue.Empty))
    patch.setattr(readers, "ReaderCount", lambda _, *limits: ReaderCount(1, *limits))
