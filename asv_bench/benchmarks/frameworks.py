from plast_uring.tools.bench.measure import Results

from . import common


class OnTheCpu(common._Comparisons):
    params = (("torch_vs_numpy", "wait"),)

    def setup_cache(self) -> Results:
        return common.measure("frameworks")


class OnTheGpu(common._Comparisons):
    params = (("gpu_torch", "gpu_cupy", "gpu_jax", "gpu_link", "gpu_step", "gpu_copy", "gpu_pairs"),)

    def setup_cache(self) -> Results:
        return common.measure("gpu")
