from plast_uring.tools.bench.measure import Results

from . import common


class AutoBackend(common._Comparisons):
    params = (("auto_warm_shuffled", "auto_warm_in_order", "auto_cold_shuffled", "auto_cold_in_order"),)

    def setup_cache(self) -> Results:
        return common.measure("auto")
