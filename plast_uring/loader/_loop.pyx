"""The iterator of a loader.

It is compiled because Python runs signal handlers only between lines of interpreted code. Once the producer has counted
a batch as handed out, no such line is left, so Ctrl-C cannot come between the count and the caller.
"""

cimport cython


@cython.final
cdef class Loop:
    """One `for` loop. Not a generator, because after an error a generator would report the end of the epoch."""

    cdef object loader  # None once the epoch has ended

    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return self

    def __next__(self):
        loader = self.loader
        if loader is not None:
            try:
                with loader._locked():
                    if self.loader is not None:  # another thread may have met the end while this one waited
                        batch = loader._producer.take()
                        if batch is not None:
                            return batch
                        self.loader = None
            except Exception:
                loader._producer.dismiss_daemon()
                raise
        raise StopIteration
