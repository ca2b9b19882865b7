from plast_uring.tools.bench.measure import Results

from . import common


class Packing(common._Comparisons):
    params = (("boundaries_vs_pairs", "boundaries_vs_peers", "best_fit_vs_grain", "mixture_vs_one"),)

    def setup_cache(self) -> Results:
        return common.measure("packing")


class LossMasks(common._Comparisons):
    params = (("masks_transformers", "masks_pairs"),)

    def setup_cache(self) -> Results:
        return common.measure("masks")
