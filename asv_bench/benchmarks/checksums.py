from plast_uring.tools.bench.measure import Results

from . import common

_WARM = [f"checked_warm_{shuffle}_{backend}" for shuffle in ("full", "block") for backend in ("auto", "uring")]


class Checksums(common._Comparisons):
    params = ((*_WARM, "checked_cold_full", "checked_cold_vs_nanogpt", "checked_cold_block"),)

    def setup_cache(self) -> Results:
        return common.measure("checksums")
