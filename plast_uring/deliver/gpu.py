"""The way from a slot to the GPU: one copy for a chunk, and one launch for each of its batches."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import DeviceError
from . import cuda
from .delivery import Delivery
from .host import Batches, HostBatches
from .output import Output
from .row_table import table_bytes, write_table
from .rows import Rows, Segments, loss_bits_in
from .target import Fields, GpuMaker, Target


class _GpuBatches(Batches):
    def __init__(self, output: Output, target: Target, make: Fields) -> None:
        self._output = output
        self._target = target
        self._make = make

    def batch(self, step: int) -> Any:
        return self._output.arrange(self._target.from_gpu(self._make(step), self._output.fields))


class GpuDelivery(Delivery):
    checks_ids = False

    def __init__(self, output: Output, target: Target, batch_size: int) -> None:
        assert target.gpu is not None
        super().__init__(output, target)
        self._maker = target.gpu_maker(output, batch_size)
        self._uploader = cuda.Uploader(target.gpu)

    def allocate(self, size: int) -> NDArray[np.uint8]:
        return self._uploader.pin(size)

    def adopt(self, slots: Sequence[NDArray[np.uint8]]) -> None:
        self._uploader.select_gpu()
        self._uploader.adopt(slots)

    def reclaim(self, slot: NDArray[np.uint8]) -> None:
        self._uploader.select_gpu()
        self._uploader.reclaim(slot)

    def send(self, slot: NDArray[np.uint8], rows: Rows) -> Batches:
        self._uploader.select_gpu()
        return _GpuBatches(self._output, self._target, _send(self._uploader, self._maker, self._output, slot, rows))

    def close(self) -> None:
        self._uploader.close()


def _send(uploader: cuda.Uploader, maker: GpuMaker, output: Output, slot: NDArray[np.uint8], rows: Rows) -> Fields:
    table = write_table(rows, output, slot)
    return maker.receive(uploader.send(slot, table.stop), table)


def try_gpu(output: Output, target: Target) -> None:
    """Compile what makes this output on the GPU, and refuse to go on unless it gives the host's batches."""
    assert target.gpu is not None
    output = dataclasses.replace(output, max_segments=output.max_segments and 16)
    rows = _example(output)
    steps, batch_size = rows.sample_ids.shape
    maker, uploader = target.gpu_maker(output, batch_size), cuda.Uploader(target.gpu)
    try:
        room = steps * (batch_size * output.slot_row_bytes + table_bytes(output, batch_size))
        slot = uploader.pin(-(-room // cuda.PAGE) * cuda.PAGE)
        tokens: NDArray[Any] = np.ndarray(rows.tokens.shape, rows.tokens.dtype, slot)
        tokens[...] = rows.tokens
        if (bits := loss_bits_in(slot, tokens.nbytes, rows.sample_ids.shape, output)) is not None:
            bits[...] = rows.loss_bits
        uploader.adopt([slot])
        with cuda.using(cuda.load_cupy(), target.gpu, "make a trial batch"):
            make = _send(uploader, maker, output, slot, dataclasses.replace(rows, tokens=tokens, loss_bits=bits))
            made = [[got if isinstance(got, int) else maker.to_host(got) for got in make(i)] for i in range(steps)]
    finally:
        uploader.close()
    host = HostBatches(output, Target(), rows)
    for step, fields in enumerate(made):
        for name, got, expected in zip(output.fields, fields, host.fields(step), strict=True):
            if not np.array_equal(got, expected):
                raise DeviceError(
                    f"GPU {target.gpu} made a wrong {name!r} in a trial batch. Please report this with the output of "
                    "`plast-uring doctor`. Until then, take batches on the CPU and move them yourself."
                )


def _example(output: Output) -> Rows:
    """Two steps with the kinds of rows that this output can have: whole, of several documents, padded, and empty."""
    length = output.seq_len
    cuts = [[length], [1, length // 2, length], [length // 3, length - 1], []]
    ends = [sorted(set(row) - {0}) for row in cuts] if output.needs_documents else [[length]] * 3 + [[]]
    first = np.cumsum([0, *map(len, ends)], dtype=np.int64)
    segments = Segments(first, np.array([*itertools.chain(*ends)], np.int32), np.array([1, 0, 0, 0], np.uint8))
    highest = min(np.iinfo(output.stored_dtype).max, np.iinfo(output.dtype).max)
    shape = (2, 2, output.row_tokens)
    random = np.random.default_rng(0)
    tokens = random.integers(0, highest, shape, output.stored_dtype, endpoint=True)
    bits = random.integers(0, 256, (2, 2, output.loss_bytes), np.uint8) if output.loss_bytes else None
    sample_ids = np.array([[np.iinfo(output.id_dtype).max, 0], [7, -1]], np.int64)
    return Rows(tokens, sample_ids, np.array([[2, 0], [1, -1]], np.int64), segments, loss_bits=bits)
