"""The rows of `plast-uring bench`, tracked by asv.

Each class measures all its sides in one `setup_cache`, in turn, because only ratios from one run can be compared.
BENCH_CORPUS names a text corpus, BENCH_DIR a folder on the disk to measure, and BENCH_QUICK=1 uses a little data.
"""

import dataclasses
import os

from plast_uring.tools.bench import suite
from plast_uring.tools.bench.measure import Results


def measure(group: str) -> Results:
    settings = dataclasses.replace(
        suite.QUICK if os.environ.get("BENCH_QUICK") else suite.Settings(),
        corpus=os.environ.get("BENCH_CORPUS"),
        folder=os.environ.get("BENCH_DIR") or os.path.dirname(os.path.dirname(os.path.abspath(__file__))),
    )
    return sum(suite.run(settings, (group,), print), Results({}, []))


class _Comparisons:
    param_names = ("row",)
    timeout = 3600

    def setup(self, results: Results, row: str) -> None:
        if row not in results.rows:
            raise NotImplementedError(" ".join(results.notes))

    def track_ratio(self, results: Results, row: str) -> float:
        return results.rows[row].ratio

    def track_ours(self, results: Results, row: str) -> float:
        return results.rows[row].ours

    track_ratio.unit = "x baseline"  # type: ignore[attr-defined]
    track_ours.unit = "the row's own unit"  # type: ignore[attr-defined]
