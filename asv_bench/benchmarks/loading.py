from plast_uring.tools.bench.measure import Results

from . import common


class ColdReads(common._Comparisons):
    params = (
        (
            *("random_vs_fio", "random_vs_nanogpt", "random_vs_fadvise", "random_cpu", "mmap_vs_nanogpt"),
            *("sequential_vs_fio", "sequential_stored_vs_fio", "sequential_cpu"),
        ),
    )

    def setup_cache(self) -> Results:
        return common.measure("reading")


class WarmReads(common._Comparisons):
    params = (("mmap_vs_gather", "uring_vs_gather", "two_readers", "views"),)

    def setup_cache(self) -> Results:
        return common.measure("warm")


class Peers(common._Comparisons):
    params = (("warm_uring", "warm_mmap", "cold_uring", "cold_mmap"),)

    def setup_cache(self) -> Results:
        return common.measure("peers")


class BeyondMemory(common._Comparisons):
    params = (("rate_holds", "page_cache"),)

    def setup_cache(self) -> Results:
        return common.measure("beyond-memory")


class Scaling(common._Comparisons):
    params = (
        (
            *("open", "resume", "memory_uring", "memory_mmap"),
            *("many_open", "many_resume", "many_fields", "many_growth", "many_peak"),
        ),
    )

    def setup_cache(self) -> Results:
        return common.measure("scaling")
