"""Batches as CuPy arrays."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import arguments
from . import cuda
from .kernel import KernelMaker
from .output import Output
from .target import GpuMaker, Target, parse_device


def find(device: Any) -> Target:
    if device is None:
        return _Cupy(None)
    if (parsed := parse_device(device)) and parsed[0] == "cuda":
        return _Cupy(parsed[1])
    return _Cupy(arguments.integer("device (if not 'cuda:N' or a cupy.cuda.Device)", getattr(device, "id", device)))


class _Cupy(Target):
    def __init__(self, gpu: int | None) -> None:
        self.gpu = cuda.choose_gpu(gpu)

    def from_host(self, array: NDArray[Any]) -> Any:
        cupy = cuda.load_cupy()
        with cupy.cuda.Device(self.gpu):
            return cupy.asarray(array)

    def gpu_maker(self, output: Output, batch_size: int) -> GpuMaker:
        assert self.gpu is not None
        return _CupyMaker(self.gpu, output, batch_size)


class _CupyMaker(KernelMaker):
    def __init__(self, gpu: int, output: Output, batch_size: int) -> None:
        self._cupy = cuda.load_cupy()
        super().__init__(gpu, output, batch_size)

    def allocator(self, dtype: np.dtype[Any]) -> Callable[[tuple[int, ...]], Any]:
        return functools.partial(self._cupy.empty, dtype=dtype)

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def current_stream(self) -> int:
        return int(self._cupy.cuda.get_current_stream().ptr)

    def to_host(self, field: Any) -> NDArray[Any]:
        return np.asarray(field.get())
