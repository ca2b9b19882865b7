"""How many threads read for a loader."""

import math
import os
import time

from ..engine import machine, open_files_allowed

_MAX_AUTO = 8
_REVIEW_S = 0.05  # five of the ticks in which the kernel counts idle time
_WAITING_SHARE = 0.02  # of the caller's time. Below that it does not count as waiting
_FREE_CORES = 0.5  # what another reader needs to be of use
_FULL_LOAD = 0.7  # a reader is let go only if the others would then be no busier than this


class ReaderCount:
    """The number that was asked for. Under "auto" it starts at one, and follows the caller's need."""

    def __init__(self, readers: int | str, slots: int, files: int) -> None:
        if isinstance(readers, int):
            self.least = self.most = min(readers, slots)
        else:
            self.least, self.most = 1, min(_MAX_AUTO, len(os.sched_getaffinity(0)), slots)
            # If one reader can keep every file open, each must: mapping them again and again costs more than it gains.
            self.most = min(self.most, open_files_allowed() // files or self.most)
        self.wanted = self.least
        self._last: tuple[float, float, float] | None = None  # the time of the last review, and its arguments
        self._cores = machine.FreeCores()

    def review(self, waited_s: float, busy_s: float) -> None:
        """Set `wanted`, from the seconds that the caller has waited so far and that all readers have worked."""
        now = time.perf_counter()
        then, waited_before_s, busy_before_s = self._last = self._last or (now, waited_s, busy_s)
        if self.least == self.most or now - then < _REVIEW_S:
            return
        self._last = now, waited_s, busy_s
        if waited_s - waited_before_s < _WAITING_SHARE * (now - then):
            self._cores.forget()
            needed = math.ceil((busy_s - busy_before_s) / (now - then) / _FULL_LOAD)
            self.wanted = max(1, min(self.wanted, needed))
        elif self.wanted < self.most and self._cores.since_last_call() >= _FREE_CORES:
            self.wanted += 1

    def limit(self, most: int) -> None:
        """Lower the maximum, because the system has refused a thread or an engine to a further reader."""
        self.most = min(self.most, most)
        self.least, self.wanted = min(self.least, most), min(self.wanted, most)
