from plast_uring.tools.bench import remote
from plast_uring.tools.bench.measure import Results

from . import common


class RemoteShards(common._Comparisons):
    params = (remote.ROWS,)

    def setup_cache(self) -> Results:
        return common.measure("remote")
