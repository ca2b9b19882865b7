"""Looking at many files at once."""

import collections
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from .remote import is_url

T = TypeVar("T")
R = TypeVar("R")
_MAX_THREADS = 16
_REMOTE_THREADS = 32  # they mostly wait


def in_order(function: Callable[[T], R], items: Sequence[T], remote: bool = False) -> Iterator[R]:
    """Like `map`, in threads. Few results wait for their turn, and the first failure in order is the one raised."""
    threads = min(len(items), max(2, len(os.sched_getaffinity(0))), _MAX_THREADS)
    if remote or (items and is_url(items[0])):
        threads = min(len(items), _REMOTE_THREADS)
    if threads < 2:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(threads, "plast_uring scan")
    pending: collections.deque[Future[R]] = collections.deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
