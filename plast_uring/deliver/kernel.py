"""Making a batch on the GPU with one launch of fields.cu, for frameworks that let us write into their arrays."""

import functools
import importlib.resources
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from . import cuda
from .output import ROW_FIELDS, Content, Output
from .row_table import LINE_BYTES, RowTable
from .target import Fields, GpuMaker

_THREADS = 256
_C_TYPES = {1: "char", 2: "short", 4: "int", 8: "long long"}
_OPTIONAL = ("cu_seqlens", "sample_ids", "source_ids")  # in the order of the kernel's parameters


def source_for(output: Output) -> str:
    patterns = " ".join(
        f"DO({name}, {'float' if content == Content.ONES else 'Wide'}, "
        f"{content.name}, {holes.name}, {fill}LL, {bit.name})"
        for name, (content, holes, fill, bit) in output.patterns.items()
    )
    return (
        f"typedef unsigned {_C_TYPES[output.stored_dtype.itemsize]} Stored;\n"
        f"typedef unsigned {_C_TYPES[output.dtype.itemsize]} Wide;\n"
        f"#define SEQ_LEN {output.seq_len}LL\n"
        f"#define THREADS {_THREADS}\n"
        f"#define PATTERNS(DO) {patterns}\n"
    ) + importlib.resources.files(__package__).joinpath("fields.cu").read_text()


class KernelMaker(GpuMaker):
    """A subclass says how its framework allocates, and which stream is current."""

    def __init__(self, gpu: int, output: Output, batch_size: int) -> None:
        self._gpu = gpu
        self._kernel = cuda.compile_kernel(gpu, source_for(output), "make_fields")
        self._grid = (batch_size * -(-output.seq_len // _THREADS),)
        self._step_bytes = batch_size * LINE_BYTES
        self._fields = output.fields
        self._arguments = (*_OPTIONAL, *output.patterns)
        self._new_offsets = self.allocator(np.dtype(np.int32)) if "cu_seqlens" in output.fields else None
        shape = batch_size, output.seq_len
        self._arrays = [
            *((name, self.allocator(output.dtype_of(pattern)), shape) for name, pattern in output.patterns.items()),
            *((name, self.allocator(output.id_dtype), (batch_size,)) for name in ROW_FIELDS if name in output.fields),
        ]

    def allocator(self, dtype: np.dtype[Any]) -> Callable[[tuple[int, ...]], Any]:
        """A function from a shape to a new array, for use on the current stream."""
        raise NotImplementedError

    def address(self, array: Any) -> int:
        raise NotImplementedError

    def current_stream(self) -> int:
        raise NotImplementedError

    def receive(self, buffer: cuda.DeviceBuffer, table: RowTable) -> Fields:
        return functools.partial(self._make, buffer, table)

    def _make(self, buffer: cuda.DeviceBuffer, table: RowTable, step: int) -> list[Any]:
        _, offset_count, _ = table.offsets[step]
        with cuda.Reading(buffer, self.current_stream) as stream:
            # Each is an allocation of its own. Views of one tensor would share torch's count of changes, and then a
            # change to one field would break the backward pass through another.
            made = {name: new(shape) for name, new, shape in self._arrays}
            if self._new_offsets:
                made["cu_seqlens"] = self._new_offsets((offset_count,))
            addresses = [self.address(made[name]) if name in made else 0 for name in self._arguments]
            rows = buffer.address + table.start + step * self._step_bytes
            arguments = (buffer.address, rows, offset_count, *addresses)
            self._kernel(self._grid, (_THREADS,), arguments, stream=SimpleNamespace(ptr=stream))
        made |= table.counts(step)
        return [made[name] for name in self._fields]
