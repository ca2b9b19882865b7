"""Batches as JAX arrays, on one device or sharded over many."""

import math
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from numpy.typing import NDArray

from ..errors import ArgumentError, DeviceError
from . import cuda
from .jax_fields import JaxMaker
from .output import COUNT_FIELDS, Output
from .target import GpuMaker, Target, parse_device


def find(device: Any) -> Target:
    if isinstance(device, NamedSharding):
        return _Sharded(device)
    if isinstance(device, Sharding) and len(device.device_set) == 1:
        (device,) = device.device_set
    if device is None:
        return _Jax(_default_device(), None)
    if parsed := parse_device(device):
        device = _named_device(*parsed)
    if not isinstance(device, jax.Device) or device.process_index != jax.process_index():
        raise ArgumentError(
            f"device must be a jax.Device of this process, a NamedSharding, or a name such as 'cuda:0', not {device!r}"
        )
    return _Jax(device, device)


def _default_device() -> Any:
    chosen = jax.config.jax_default_device
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def _named_device(platform: str, number: int | None) -> Any:
    if platform == "cuda":
        cuda.load_cupy()
    try:
        devices = jax.local_devices(backend=platform)
    except RuntimeError as error:
        raise DeviceError(
            f"JAX has no {platform!r} device ({error}). For a GPU, install jax[cuda12] or jax[cuda13], and "
            "plast_uring's extra of the same name."
        ) from None
    if number is None:
        return default if (default := _default_device()) in devices else devices[0]
    if number >= len(devices):
        raise DeviceError(f"there is no {platform}:{number}: this process has {len(devices)}. Pass a lower number.")
    return devices[number]


def _gpu_of(device: Any) -> int | None:
    is_cuda = device.platform == "gpu" and "cuda" in device.client.platform_version.lower()
    return cuda.choose_gpu(device.local_hardware_id) if is_cuda else None


class _Jax(Target):
    default_dtype = np.dtype(np.int32)

    def __init__(self, first_device: Any, device: Any) -> None:
        self.gpu = _gpu_of(first_device)
        self._first_device = first_device
        self._device = device
        self.id_dtype = jax.dtypes.canonicalize_dtype(np.int64)

    def from_host(self, array: NDArray[Any]) -> Any:
        return jax.device_put(array, self._device)

    def gpu_maker(self, output: Output, batch_size: int) -> GpuMaker:
        return JaxMaker(self._first_device, output, batch_size)


class _Sharded(_Jax):
    """A batch is made on the first of this process's devices, or on the host, and goes to the others from there."""

    def __init__(self, sharding: NamedSharding) -> None:
        if len(sharding.spec) > 2 or not sharding.addressable_devices:
            raise ArgumentError(
                f"{sharding} does not fit a batch. It must name two axes at most, rows and then tokens, and include "
                "a device of this process."
            )
        super().__init__(min(sharding.addressable_devices, key=lambda device: device.id), None)
        self._by_dimensions = {2: sharding, 1: NamedSharding(sharding.mesh, PartitionSpec(*sharding.spec[:1]))}
        if not sharding.is_fully_addressable:
            self.sharded_rank = _rank_in(self._by_dimensions[1])

    def check_shape(self, batch_size: int, seq_len: int) -> None:
        shape = self._global_shape((batch_size, seq_len))
        try:
            self._by_dimensions[2].shard_shape(shape)
        except ValueError:
            raise ArgumentError(
                f"a global batch of {shape} cannot be cut evenly as {self._by_dimensions[2]} asks. "
                "Change batch_size, which counts the rows of one process, or seq_len."
            ) from None

    def from_host(self, array: NDArray[Any]) -> Any:
        return self._spread(array)

    def whole_from_host(self, array: NDArray[Any]) -> Any:
        return jax.device_put(array, NamedSharding(self._by_dimensions[2].mesh, PartitionSpec()))

    def from_gpu(self, fields: list[Any], names: tuple[str, ...]) -> list[Any]:
        ways: dict[str, Any] = {"cu_seqlens": self.whole_from_host, **dict.fromkeys(COUNT_FIELDS, int)}
        return [ways.get(name, self._spread)(field) for name, field in zip(names, fields, strict=True)]

    def _spread(self, field: Any) -> Any:
        sharding = self._by_dimensions[field.ndim]
        if self.sharded_rank is None:
            return jax.device_put(field, sharding)
        return jax.make_array_from_process_local_data(sharding, field, self._global_shape(field.shape))

    def _global_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (shape[0] * (self.sharded_rank[1] if self.sharded_rank else 1), *shape[1:])


def _rank_in(rows: NamedSharding) -> tuple[int, int]:
    """The data-parallel rank and world size. Processes whose devices hold the same rows have the same rank."""
    held: dict[int, set[int]] = {}
    for device, (part,) in rows.devices_indices_map((math.prod(rows.mesh.axis_sizes),)).items():
        held.setdefault(device.process_index, set()).add(part.start or 0)
    row_sets = sorted({tuple(sorted(starts)) for starts in held.values()})
    if len(set(map(len, row_sets))) > 1 or len(set().union(*row_sets)) < sum(map(len, row_sets)):
        raise ArgumentError(
            f"{rows} gives the processes unequal or partly overlapping rows. Build the mesh so that two processes "
            "hold either the same rows or none in common."
        )
    return row_sets.index(tuple(sorted(held[jax.process_index()]))), len(row_sets)
