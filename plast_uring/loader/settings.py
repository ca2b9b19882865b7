"""From a loader's arguments to what its batches are made of."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike

from .. import arguments
from ..dataset.dataset import Dataset
from ..deliver import Output, Target, try_gpu
from ..errors import ArgumentError
from .samples import common_dtype


class Ids(NamedTuple):
    """What is known of the tokens of one source."""

    name: str
    dtype: np.dtype[Any]
    highest: int | None
    eos: int | None

    @classmethod
    def of(cls, dataset: Dataset) -> Self:
        return cls(str(dataset), dataset.dtype, dataset._layout.highest_id, dataset._layout.eos)


def choose_output(
    sources: Sequence[Ids],
    target: Target,
    shape: tuple[int, int],
    *,
    output: Any,
    packed: bool,
    dtype: DTypeLike | None,
    mask_boundaries: bool | None,
    pad_id: int | None,
    max_segments: int | None,
) -> Output:
    batch_size, seq_len = shape
    dtype = _dtype(sources, dtype, target)
    chosen = Output(
        *Output.parse(output),
        seq_len,
        stored_dtype=common_dtype(source.dtype for source in sources),
        dtype=dtype,
        id_dtype=target.id_dtype,
        pad_id=_pad_id(sources, pad_id, dtype),
        packed=packed,
        mask_boundaries=None if mask_boundaries is None else arguments.boolean("mask_boundaries", mask_boundaries),
        max_segments=None if max_segments is None else arguments.integer("max_segments", max_segments, 1, 2**31),
    )
    chosen.check(batch_size)
    if chosen.has_offsets and target.share is not None:
        raise ArgumentError("cu_seqlens and max_seqlen cannot span the processes of a sharding. Use 'segment_ids'.")
    if target.gpu is not None:
        try_gpu(chosen, target)
    return chosen


def _dtype(sources: Sequence[Ids], dtype: DTypeLike | None, target: Target) -> np.dtype[Any]:
    if isinstance(dtype, str) and dtype == "stored":
        dtype = common_dtype(source.dtype for source in sources)
    if type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    dtype = arguments.integer_dtype("dtype (if not 'stored')", target.default_dtype if dtype is None else dtype)
    if dtype.itemsize > target.id_dtype.itemsize:
        raise ArgumentError(f"JAX would narrow {dtype} to 32 bits. Pass dtype='int32', or set jax_enable_x64.")
    for source in sources:
        if (highest := source.highest or 0) > np.iinfo(dtype).max:
            raise ArgumentError(f"dtype {dtype} cannot hold the ids of {source.name}, up to {highest}. Use int32.")
    return dtype


def _pad_id(sources: Sequence[Ids], pad_id: int | None, dtype: np.dtype[Any]) -> int:
    if pad_id is None:
        pad_id = min((source.eos for source in sources if source.eos is not None), default=0)
    return arguments.integer("pad_id", pad_id, 0, min(int(np.iinfo(dtype).max), arguments.MAX_INT))
