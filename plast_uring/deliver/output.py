"""What a batch is made of."""

import enum
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import arguments
from ..errors import ArgumentError

IGNORED = -100  # the target that loss functions leave out by default
ROW_FIELDS = ("sample_ids", "source_ids")
OFFSET_FIELDS = ("cu_seqlens", "max_seqlen")
COUNT_FIELDS = ("max_seqlen", "num_targets")  # Python ints
_MASKED_FIELDS = ("targets", "labels")
_LOSS_FIELDS = (*_MASKED_FIELDS, "loss_mask", "num_targets")
_BOUNDARY_FIELDS = ("position_ids", "segment_ids", *OFFSET_FIELDS)
_FIELDS = ("inputs", "input_ids", *_LOSS_FIELDS, *_BOUNDARY_FIELDS, *ROW_FIELDS)
_FORMS = {
    "pairs": ("inputs", "targets"),
    "tokens": ("input_ids",),
    "transformers": ("input_ids", "labels", "position_ids", *OFFSET_FIELDS),
}


class Content(enum.IntEnum):
    """What a field holds at each place of a row."""

    TOKENS = 0
    NEXT_TOKENS = 1
    POSITIONS = 2
    SEGMENTS = 3
    ONES = 4  # as float32, whatever the type of the other fields


class Holes(enum.IntEnum):
    """Where a field has its fill value in place of its content, beside padding."""

    NONE = 0
    AT_STARTS = 1  # of segments
    AT_ENDS = 2  # of documents and of packed pieces


class Bit(enum.IntEnum):
    """Which token's loss bit decides whether a place is masked: none, the place's own, or the next token's."""

    NO_BIT = 0
    OWN_BIT = 1
    NEXT_BIT = 2


class Pattern(NamedTuple):
    """A field of [batch_size, seq_len]: its content, with `fill` in holes, in padding and where its bit is 0."""

    content: Content
    holes: Holes = Holes.NONE
    fill: int = 0
    bit: Bit = Bit.NO_BIT


@dataclass(frozen=True)
class Output:
    form: str  # a key of _FORMS, or "fields"
    fields: tuple[str, ...]
    seq_len: int
    stored_dtype: np.dtype[Any]  # of the tokens in a slot
    dtype: np.dtype[Any]
    id_dtype: np.dtype[Any]  # of the fields that have one value for each row
    pad_id: int
    packed: bool
    mask_boundaries: bool | None
    max_segments: int | None
    ignore_index: int = IGNORED
    masked: bool = False  # whether some tokens of the data are not trained on

    @staticmethod
    def parse(output: Any) -> tuple[str, tuple[str, ...]]:
        """The form and the fields that a loader's argument stands for."""
        if not isinstance(output, list | tuple):
            form = arguments.choice("output (if not a list of field names)", output, _FORMS)
            return form, _FORMS[form]
        if not output:
            raise ArgumentError("output is an empty list. Name at least one field, such as 'input_ids'.")
        return "fields", tuple(dict.fromkeys(arguments.choice("a field in output", name, _FIELDS) for name in output))

    @property
    def row_tokens(self) -> int:
        return self.seq_len + ("targets" in self.fields)

    @property
    def row_bytes(self) -> int:
        return self.row_tokens * self.stored_dtype.itemsize

    @property
    def shows_loss(self) -> bool:
        """Whether any field tells which tokens are trained on."""
        return self._has(_LOSS_FIELDS)

    @property
    def hides_loss(self) -> bool:
        return self._has(("inputs", "input_ids")) and not self.shows_loss

    @property
    def loss_bytes(self) -> int:
        """The bytes that a row's loss bits take, in whole 64-bit words. 0 if rows have none."""
        return -(-self.row_tokens // 64) * 8 if self.masked and self.shows_loss else 0

    @property
    def slot_row_bytes(self) -> int:
        """A row's room in a slot: its tokens, its loss bits, and at worst a byte of stored mask for each token."""
        return self.row_bytes + (self.loss_bytes and self.loss_bytes + self.row_tokens + 8)

    @property
    def has_offsets(self) -> bool:
        return self._has(OFFSET_FIELDS)

    @property
    def segment_limit(self) -> int | None:
        """The most segments that a batch may have."""
        return self.max_segments if self.has_offsets else None

    @property
    def needs_documents(self) -> bool:
        return self.packed or self.needs_boundaries

    @property
    def needs_boundaries(self) -> bool:
        """Whether even a row that is not packed must be cut into its documents."""
        return self._has(_BOUNDARY_FIELDS) or self._masks

    @cached_property
    def loss_pattern(self) -> Pattern:
        """The pattern of `loss_mask`. It has the holes of the targets or, without targets, of the labels."""
        return (self._targets if "targets" in self.fields else self._labels)._replace(content=Content.ONES, fill=0)

    @cached_property
    def patterns(self) -> dict[str, Pattern]:
        """The pattern of each field that has one, in the order of the fields but with `loss_mask` last."""
        known = {
            "inputs": Pattern(Content.TOKENS, fill=self.pad_id),
            "input_ids": Pattern(Content.TOKENS, fill=self.pad_id),
            "targets": self._targets,
            "labels": self._labels,
            "position_ids": Pattern(Content.POSITIONS),
            "segment_ids": Pattern(Content.SEGMENTS),
        }
        wanted = {name: known[name] for name in self.fields if name in known}
        return wanted | ({"loss_mask": self.loss_pattern} if "loss_mask" in self.fields else {})

    def dtype_of(self, pattern: Pattern) -> np.dtype[Any]:
        return np.dtype(np.float32) if pattern.content == Content.ONES else self.dtype

    @cached_property
    def pattern_table(self) -> NDArray[np.int64]:
        """The patterns as `Writer` takes them."""
        return np.array(list(self.patterns.values()), np.int64).reshape(-1, len(Pattern._fields))

    def arrange(self, fields: list[Any]) -> Any:
        """The batch, from its fields in order."""
        if self.form == "fields":
            return dict(zip(self.fields, fields, strict=True))
        if self.form == "transformers":
            input_ids, labels, position_ids, offsets, longest = fields
            return {
                "input_ids": input_ids,
                "labels": labels,
                "position_ids": position_ids,
                "cu_seq_lens_q": offsets,
                "cu_seq_lens_k": offsets,
                "max_length_q": longest,
                "max_length_k": longest,
                "use_cache": False,  # with a cache, transformers lets the documents of a row attend to one another
            }
        return tuple(fields) if self.form == "pairs" else fields[0]

    def check(self, batch_size: int) -> None:
        """Refuse settings under which a field could not hold its values."""
        if self.packed:
            self.check_padding("packing leaves padding in rows")
        elif self._masks:
            self._check_ignore_index("targets and labels are masked where documents meet")
        elif self.masked:
            self._check_ignore_index("the data has tokens that are not trained on")
        if self._has(("position_ids", "segment_ids")) and self.seq_len > np.iinfo(self.dtype).max:
            raise ArgumentError(
                f"dtype {self.dtype} is too small for position_ids or segment_ids in a row of {self.seq_len} tokens. "
                "Use dtype='int32'."
            )
        if self.has_offsets and batch_size * self.seq_len >= 2**31:
            raise ArgumentError("cu_seqlens is int32, so a batch must have fewer than 2^31 tokens. Lower batch_size.")
        if self.max_segments is not None and self.max_segments < batch_size:
            raise ArgumentError(
                f"max_segments counts the segments of a whole batch, so it must be at least batch_size ({batch_size}), "
                f"not {self.max_segments}"
            )

    def check_padding(self, reason: str = "with drop_last=False the last batch has padding rows") -> None:
        """Refuse an output in which the caller could not tell padding from data. `reason` says why there is some."""
        if set(self.fields) <= {"inputs", "input_ids"}:
            raise ArgumentError(
                f"{reason}, but this output has no field to mark the padding in, so it would look like data. Use "
                "output='pairs', or ask for 'labels' or 'segment_ids'."
            )
        self._check_ignore_index(reason)

    @property
    def holds_ignore_index(self) -> bool:
        limits = np.iinfo(self.dtype)
        return not self._has(_MASKED_FIELDS) or bool(limits.min <= self.ignore_index <= limits.max)

    def _check_ignore_index(self, reason: str) -> None:
        if not self.holds_ignore_index:
            raise ArgumentError(
                f"{reason}. Places with no loss are marked {self.ignore_index}, which dtype {self.dtype} cannot hold. "
                "Use dtype='int32'."
            )

    @property
    def _targets(self) -> Pattern:
        holes = Holes.AT_ENDS if self._masks or self.packed else Holes.NONE
        return Pattern(Content.NEXT_TOKENS, holes, self.ignore_index, Bit.NEXT_BIT if self.masked else Bit.NO_BIT)

    @property
    def _labels(self) -> Pattern:
        holes = Holes.AT_STARTS if self._masks else Holes.NONE
        return Pattern(Content.TOKENS, holes, self.ignore_index, Bit.OWN_BIT if self.masked else Bit.NO_BIT)

    @property
    def _masks(self) -> bool:
        wanted = self._has(_BOUNDARY_FIELDS) if self.mask_boundaries is None else self.mask_boundaries
        return wanted and self.shows_loss

    def _has(self, names: tuple[str, ...]) -> bool:
        return any(name in self.fields for name in names)
