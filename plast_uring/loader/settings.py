"""A loader's arguments, checked once."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from .. import arguments
from ..config import Config, resolve
from ..deliver import Output, Target, find_target
from ..errors import ArgumentError
from ..files.remote import StorageOptions
from ..formats.layout import Masks
from ..order import Schedule
from . import ranks
from .samples import PACKINGS, TOO_LONG, common_dtype
from .state import ORDERS


class Ids(NamedTuple):
    """What is known of the tokens of one source."""

    name: str
    dtype: np.dtype[Any]
    highest: int | None
    eos: int | None
    masks: Masks | None = None
    leaves_out: bool = False  # some of its documents


@dataclass(frozen=True)
class Settings:
    """`Loader`'s arguments, under the same names. None means that the default depends on the data."""

    seq_len: int
    batch_size: int
    output: Any
    shuffle: bool | str
    seed: int
    rank: int
    world_size: int
    rank_was_found: bool  # and not given, so it may have been found too early
    repeat: bool
    drop_last: bool
    packing: str
    too_long: str
    ignore_index: int
    mask_boundaries: bool | None
    pad_id: int | None
    max_segments: int | None
    target: Target  # from `framework` and `device`
    dtype: Any
    copy: bool
    config: Config  # with `backend`
    storage_options: StorageOptions | None
    block_samples: int | None
    lanes: int | None
    max_seq_len: int | None
    order: int | None

    @classmethod
    def check(cls, given: Mapping[str, Any]) -> Self:
        """`given` has every keyword of `Loader`."""

        def optional(check: Any, name: str, *limits: int) -> Any:
            return None if given[name] is None else check(name, given[name], *limits)

        seq_len = arguments.integer("seq_len", given["seq_len"], 1)
        batch_size = arguments.integer("batch_size", given["batch_size"], 1, 2**31)
        max_seq_len = optional(arguments.integer, "max_seq_len", 1)
        if max_seq_len is not None and max_seq_len % seq_len:
            raise ArgumentError(f"max_seq_len must be a multiple of seq_len, which is {seq_len}, not {max_seq_len}")
        if not isinstance(given["shuffle"], bool):
            arguments.choice("shuffle (if not True or False)", given["shuffle"], ("full", "block"))
        target = find_target(given["framework"], given["device"])
        target.check_shape(batch_size, seq_len)
        rank, world_size = ranks.find_rank(given["rank"], given["world_size"], target.sharded_rank)
        return cls(
            seq_len=seq_len,
            batch_size=batch_size,
            output=given["output"],
            shuffle=given["shuffle"],
            seed=arguments.integer("seed", given["seed"], 0, 2**64 - 1),
            rank=rank,
            world_size=world_size,
            rank_was_found=given["rank"] is None and given["world_size"] is None and target.sharded_rank is None,
            repeat=arguments.boolean("repeat", given["repeat"]),
            drop_last=arguments.boolean("drop_last", given["drop_last"]),
            packing=arguments.choice("packing", given["packing"], ("auto", *PACKINGS)),
            too_long=arguments.choice("too_long", given["too_long"], TOO_LONG),
            ignore_index=arguments.integer("ignore_index", given["ignore_index"], -(2**31), 2**31 - 1),
            mask_boundaries=optional(arguments.boolean, "mask_boundaries"),
            pad_id=given["pad_id"],
            max_segments=optional(arguments.integer, "max_segments", 1, 2**31),
            target=target,
            dtype=given["dtype"],
            copy=arguments.boolean("copy", given["copy"]),
            config=resolve(given["config"], given["backend"]),
            storage_options=given["storage_options"],
            block_samples=optional(arguments.integer, "block_samples", 1),
            lanes=optional(arguments.integer, "lanes", 1),
            max_seq_len=max_seq_len,
            order=optional(arguments.integer, "order", 1, ORDERS),
        )

    def schedule(self, shuffle: str | bool, block_samples: int, *, repeat: bool) -> Schedule:
        """The schedule for these settings. The arguments are the values that depend on the data or on a state."""
        return Schedule(
            batch_size=self.batch_size,
            rank=self.rank,
            world_size=self.world_size,
            shuffle=shuffle,
            seed=self.seed,
            block_samples=block_samples,
            lanes=self.lanes or self.batch_size * self.world_size,
            repeat=repeat,
            drop_last=self.drop_last,
        )

    def packing_for(self, masks: Masks | None) -> str:
        """The packing of a source that has these masks."""
        if self.packing != "auto":
            return self.packing
        return "best_fit" if masks and masks.keep_whole else "concat"

    def output_for(self, sources: Sequence[Ids]) -> Output:
        """Work out the batches' fields and types for these sources, and refuse what could not show their data."""
        stored_dtype = common_dtype(source.dtype for source in sources)
        dtype = self._dtype_for(sources, stored_dtype)
        eos = min((source.eos for source in sources if source.eos is not None), default=0)
        highest = min(int(np.iinfo(dtype).max), arguments.MAX_INT)
        pad_id = arguments.integer("pad_id", eos if self.pad_id is None else self.pad_id, 0, highest)
        if leaving_out := [source.name for source in sources if source.leaves_out]:  # padding is written into slots
            stored_dtype = common_dtype([stored_dtype, np.min_scalar_type(pad_id)])
        output = Output(
            *Output.parse(self.output),
            self.seq_len,
            stored_dtype=stored_dtype,
            dtype=dtype,
            id_dtype=self.target.id_dtype,
            pad_id=pad_id,
            packed=any(self.packing_for(source.masks) != "concat" for source in sources),
            mask_boundaries=self.mask_boundaries,
            max_segments=self.max_segments,
            ignore_index=self.ignore_index,
            masked=any(source.masks or source.leaves_out for source in sources),
        )
        conversations = [source.name for source in sources if source.masks and source.masks.keep_whole]
        if conversations and output.hides_loss:
            raise ArgumentError(
                f"{conversations[0]} has loss masks, but this output has no field to mark masked tokens in. Use "
                "output='pairs', ask for 'labels' or 'loss_mask', or open the data with mask=None to train on all "
                "tokens."
            )
        if leaving_out and output.hides_loss:
            raise ArgumentError(
                f"documents are left out of {leaving_out[0]} and replaced by padding, but this output has no field to "
                "mark the padding in. Use output='pairs', or ask for 'labels' or 'loss_mask'."
            )
        if not (conversations or leaving_out) and (output.hides_loss or not output.holds_ignore_index):
            output = dataclasses.replace(output, masked=False)  # advice.py warns of this
        if output.packed and self.max_seq_len is not None:
            raise ArgumentError("max_seq_len needs packing='concat', since packed rows cannot be joined or cut")
        output.check(self.batch_size)
        if output.has_offsets and self.target.sharded_rank is not None:
            raise ArgumentError(
                "cu_seqlens and max_seqlen are not available with a sharding over several processes. Use 'segment_ids'."
            )
        return output

    def _dtype_for(self, sources: Sequence[Ids], stored_dtype: np.dtype[Any]) -> np.dtype[Any]:
        wanted = self.target.default_dtype if self.dtype is None else self.dtype
        if isinstance(wanted, str) and wanted == "stored":
            wanted = stored_dtype
        if type(wanted).__module__ == "torch":
            wanted = str(wanted).removeprefix("torch.")
        dtype = arguments.integer_dtype("dtype (if not 'stored')", wanted)
        if dtype.itemsize > self.target.id_dtype.itemsize:
            raise ArgumentError(f"JAX would narrow {dtype} to 32 bits. Pass dtype='int32', or set jax_enable_x64.")
        for source in sources:
            if (highest := source.highest or 0) > np.iinfo(dtype).max:
                raise ArgumentError(f"dtype {dtype} cannot hold the ids of {source.name}, up to {highest}. Use int32.")
        return dtype
