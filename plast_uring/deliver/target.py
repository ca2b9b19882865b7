"""The framework and the device that batches are for."""

import importlib
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import arguments
from ..errors import ArgumentError, DependencyError
from .cuda import DeviceBuffer
from .output import Output
from .row_table import RowTable

Fields = Callable[[int], list[Any]]  # makes the fields of a step of one chunk. It is called for each step in turn


class GpuMaker:
    """How one framework makes batches from chunks that are on the GPU."""

    def receive(self, buffer: DeviceBuffer, table: RowTable) -> Fields:
        """Called in the thread that has just started a chunk's copy. The consumer calls the result."""
        raise NotImplementedError

    def to_host(self, field: Any) -> NDArray[Any]:
        raise NotImplementedError


class Target:
    """NumPy itself, and the base for the other frameworks, each of which has a module `to_NAME` with a `find`."""

    gpu: int | None = None  # the CUDA device that the ring is copied to
    sharded_rank: tuple[int, int] | None = None  # the rank and the world size, where the device settles them
    default_dtype: np.dtype[Any] = np.dtype(np.int64)
    id_dtype: np.dtype[Any] = np.dtype(np.int64)  # the widest type that the framework keeps

    @property
    def takes_views(self) -> bool:
        """Whether batches may be views of a read-only mapping. torch would allow writes to one, and JAX refuses it."""
        return type(self) is Target

    def check_shape(self, batch_size: int, seq_len: int) -> None:
        """Refuse batches that cannot be put on the device."""

    def from_host(self, array: NDArray[Any]) -> Any:
        """The framework's array for a NumPy one that nothing will write to again."""
        return array

    def whole_from_host(self, array: NDArray[Any]) -> Any:
        """Like `from_host`, for an array that is not divided by rows, such as `cu_seqlens`."""
        return self.from_host(array)

    def gpu_maker(self, output: Output, batch_size: int) -> GpuMaker:
        raise NotImplementedError

    def from_gpu(self, fields: list[Any], names: tuple[str, ...]) -> list[Any]:
        """The caller's batch, from the fields that were made on `gpu`."""
        return fields


def find_target(framework: str, device: Any) -> Target:
    if arguments.choice("framework", framework, ("numpy", "cupy", "torch", "jax")) == "numpy":
        if device not in (None, "cpu"):
            raise ArgumentError(
                f"NumPy batches are on the CPU, not on {device!r}. Pass framework='torch', 'jax' or 'cupy'."
            )
        return Target()
    try:
        module = importlib.import_module(f".to_{framework}", __package__)
    except ModuleNotFoundError as error:
        if error.name != framework:
            raise
        raise missing(framework) from error
    target: Target = module.find(device)
    return target


def missing(framework: str) -> DependencyError:
    return DependencyError(
        f"{framework} is not installed. Install it, or run pip install '.[{framework}]' in the plast_uring checkout."
    )


def parse_device(device: Any) -> tuple[str, int | None] | None:
    """The kind and the number in a name such as "cuda:1"."""
    match = re.fullmatch(r"([a-z]+)(?::([0-9]+))?", device) if isinstance(device, str) else None
    return None if match is None else (match[1], None if match[2] is None else int(match[2]))
