from plast_uring.tools.bench import foreign_files, peer_loaders
from plast_uring.tools.bench.measure import Results

from . import common


class OtherFormats(common._Comparisons):
    params = (
        (
            *(f"{name}_vs_ours" for name in foreign_files.FORMATS),
            *(f"{name}_vs_own_loader" for name in foreign_files.FORMATS if name in peer_loaders.PACKAGES),
        ),
    )

    def setup_cache(self) -> Results:
        return common.measure("formats")
