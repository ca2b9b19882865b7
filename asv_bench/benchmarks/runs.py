from plast_uring.tools.bench import runs
from plast_uring.tools.bench.measure import Results

from . import common


class ChangingRuns(common._Comparisons):
    params = (runs.ROWS,)

    def setup_cache(self) -> Results:
        return common.measure("runs")
