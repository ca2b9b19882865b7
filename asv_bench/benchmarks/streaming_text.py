from plast_uring.tools.bench.measure import Results

from . import common


class TextOnTheFly(common._Comparisons):
    params = (("text_vs_arrow", "text_vs_lists"),)

    def setup_cache(self) -> Results:
        return common.measure("text")
