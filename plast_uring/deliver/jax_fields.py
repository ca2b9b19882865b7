"""Making a batch on the GPU with one compiled JAX call, which does what fields.cu does.

JAX lets no outside kernel write into its arrays. It gets a whole slot as 32-bit words, so no shape depends on what the
slot holds, and the call is compiled once.
"""

import atexit
import contextlib
import functools
import threading
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from ..errors import ArgumentError, DeviceError
from . import cuda
from .output import Bit, Content, Holes, Output, Pattern
from .row_table import COLUMNS, LINE_BYTES, RowTable
from .target import Fields, GpuMaker

_exiting = threading.Event()
atexit.register(_exiting.set)  # this runs before JAX's own hook, after which an import would start a new GPU client


def _on_one_device() -> contextlib.AbstractContextManager[Any]:
    """Under a mesh that the caller has set, JAX refuses arrays that lie on only one of its devices."""
    meshed = hasattr(jax, "set_mesh") and not jax.sharding.get_abstract_mesh().empty
    return jax.set_mesh(None) if meshed else contextlib.nullcontext()


class JaxMaker(GpuMaker):
    def __init__(self, device: Any, output: Output, batch_size: int) -> None:
        self._device = device
        self._fields = output.fields
        self._call = compiled(output, batch_size)
        # Without max_segments this field has another shape in each batch, which a compiled call cannot give.
        self._uploads_offsets = "cu_seqlens" in output.fields and output.max_segments is None

    def receive(self, buffer: cuda.DeviceBuffer, table: RowTable) -> Fields:
        """Does every import and transfer that the chunk needs, so that none is left to the consumer."""
        if table.stop >= 2**31:
            raise ArgumentError("JAX uses 32-bit offsets, so a batch must be below 2 GiB. Lower batch_size.")
        if _exiting.is_set():
            raise DeviceError("JAX has shut down, since the program is ending")
        offsets = []
        if self._uploads_offsets:  # copies, since JAX may read them after the slot is written again
            offsets = [np.frombuffer(buffer.slot, np.int32, count, start).copy() for start, count, _ in table.offsets]
        with cuda.using(buffer.cupy, buffer.gpu, "hand tokens to JAX"), _on_one_device():
            words = jax.dlpack.from_dlpack(buffer)  # for each chunk, because this makes JAX's stream wait for the copy
            lines, offsets = jax.device_put((np.int32(table.start // 4), offsets), self._device)

        def fields(step: int) -> list[Any]:
            nonlocal lines
            with _on_one_device():
                made, lines = self._call(words, lines)
            buffer.wait_for_reader = lines.block_until_ready  # the fields will not do: a caller may donate those
            made |= table.counts(step)
            if self._uploads_offsets:
                made["cu_seqlens"] = offsets[step]
            return [made[name] for name in self._fields]

        return fields

    def to_host(self, field: Any) -> NDArray[Any]:
        return np.asarray(field)


@functools.lru_cache(maxsize=64)
def compiled(output: Output, batch_size: int) -> Any:
    return jax.jit(functools.partial(_make_fields, output, batch_size))


def _make_fields(output: Output, batch_size: int, words: Any, lines: Any) -> tuple[dict[str, Any], Any]:
    """`lines` is the word at which the batch's lines of the row table begin. Returns the next batch's too."""
    batch_words = batch_size * LINE_BYTES // 4
    line_bytes = 4 * lines + LINE_BYTES * jnp.arange(batch_size, dtype=np.int32)
    row = {name: _load(words, line_bytes + 8 * i, 8, np.int32)[:, None] for i, name in enumerate(COLUMNS)}
    column = jnp.arange(output.seq_len, dtype=np.int32)[None, :]
    row_start = output.seq_len * jnp.arange(batch_size, dtype=np.int32)[:, None]

    def end_of(segment: Any) -> Any:
        return _load(words, 4 * segment, 4, np.int32) - row_start

    # A binary search for the first segment that ends after each column. Without documents a row has one at most.
    segment = jnp.broadcast_to(row["first"], (batch_size, output.seq_len))
    for bit in reversed(range(output.seq_len.bit_length() if output.needs_documents else 0)):
        further = segment + 2**bit
        segment = jnp.where((further <= row["stop"]) & (end_of(further - 1) <= column), further, segment)
    position = column - end_of(segment - 1)
    is_padding = segment == row["stop"]
    runs_on = (row["runs_on"] != 0) & (segment == row["stop"] - 1)
    holes = {
        Holes.NONE: is_padding,
        Holes.AT_STARTS: is_padding | (position == 0),
        Holes.AT_ENDS: is_padding | ((end_of(segment) == column + 1) & ~runs_on),
    }
    width = output.stored_dtype.itemsize
    contents = {
        Content.TOKENS: _load(words, row["tokens"] + width * column, width, output.dtype),
        Content.NEXT_TOKENS: _load(words, row["tokens"] + width * (column + 1), width, output.dtype),
        Content.POSITIONS: position,
        Content.SEGMENTS: segment - row["first"] + 1,
        Content.ONES: jnp.ones_like(position),
    }

    def field_of(pattern: Pattern) -> Any:
        dtype, is_filled = output.dtype_of(pattern), holes[pattern.holes]
        if pattern.bit != Bit.NO_BIT:
            followed = column + int(pattern.bit == Bit.NEXT_BIT)
            is_filled |= (_load(words, row["loss_bits"] + (followed >> 3), 1, np.int32) >> (followed & 7)) & 1 == 0
        return jnp.where(is_filled, np.array(pattern.fill).astype(dtype), contents[pattern.content].astype(dtype))

    made = {name: field_of(pattern) for name, pattern in output.patterns.items()}
    for name in ("sample_id", "source_id"):
        made[f"{name}s"] = _load(words, line_bytes + 8 * COLUMNS.index(name), 8, output.id_dtype)
    if output.segment_limit:
        offsets = row["first"][0] - 1 + jnp.arange(output.segment_limit + 1, dtype=np.int32)
        made["cu_seqlens"] = _load(words, 4 * offsets, 4, np.int32)
    return {name: field for name, field in made.items() if name in output.fields}, lines + batch_words


def _load(words: Any, byte: Any, width: int, dtype: Any) -> Any:
    """The integers of `width` bytes at these places. Those that are used have been checked to fit `dtype`."""
    low = jnp.take(words, byte >> 2, mode="clip")
    if width < 4:
        low = (low >> (8 * (byte & 3)).astype(np.uint32)) & (2 ** (8 * width) - 1)
    if width == 8 and np.dtype(dtype).itemsize == 8:
        return (_load(words, byte + 4, 4, np.uint64) << 32 | low.astype(np.uint64)).astype(dtype)
    return low.astype(dtype)
