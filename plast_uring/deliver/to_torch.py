"""Batches as torch tensors."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..errors import ArgumentError, DeviceError
from . import cuda
from .kernel import KernelMaker
from .output import Output
from .target import GpuMaker, Target


def find(device: Any) -> Target:
    try:  # torch takes a bare number for the machine's accelerator, and fails where there is none
        place = torch.device("cuda", device) if type(device) is int else torch.device(device or "cpu")
    except (RuntimeError, TypeError) as error:
        raise ArgumentError(f"device {device!r} is not a torch device ({error}). Pass 'cpu' or 'cuda'.") from None
    if place.type == "cpu":
        return _Torch(None)
    if place.type != "cuda":
        raise ArgumentError(f"batches go to 'cpu' or 'cuda', not to {place}. Pass 'cpu', and move them yourself.")
    cuda.load_cupy()
    if not torch.cuda.is_available():
        raise DeviceError(f"torch {torch.__version__} cannot use CUDA. Install a CUDA build that fits your driver.")
    return _Torch(cuda.choose_gpu(torch.cuda.current_device() if place.index is None else place.index))


class _Torch(Target):
    def __init__(self, gpu: int | None) -> None:
        self.gpu = gpu

    def from_host(self, array: NDArray[Any]) -> Any:
        tensor = torch.from_numpy(array)
        return tensor if self.gpu is None else tensor.cuda(self.gpu)

    def gpu_maker(self, output: Output, batch_size: int) -> GpuMaker:
        assert self.gpu is not None
        return _TorchMaker(self.gpu, output, batch_size)


class _TorchMaker(KernelMaker):
    def allocator(self, dtype: np.dtype[Any]) -> Callable[[tuple[int, ...]], Any]:
        return functools.partial(torch.empty, dtype=getattr(torch, dtype.name), device=torch.device("cuda", self._gpu))

    def address(self, array: Any) -> int:
        return int(array.data_ptr())

    def current_stream(self) -> int:
        # As in the code that torch.compile writes. The public call builds a Stream object each time.
        return int(torch._C._cuda_getCurrentRawStream(self._gpu))

    def to_host(self, field: Any) -> NDArray[Any]:
        return np.asarray(field.cpu().numpy())
