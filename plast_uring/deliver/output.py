"""What a batch is made of."""

import enum
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import arguments
from ..errors import ArgumentError

IGNORED = -100  # the target that loss functions leave out
ROW_FIELDS = ("sample_ids", "source_ids")
OFFSET_FIELDS = ("cu_seqlens", "max_seqlen")
_MASKED_FIELDS = ("targets", "labels")
_BOUNDARY_FIELDS = ("position_ids", "segment_ids", *OFFSET_FIELDS)
_FIELDS = ("inputs", "input_ids", *_MASKED_FIELDS, *_BOUNDARY_FIELDS, *ROW_FIELDS)
_FORMS = {
    "pairs": ("inputs", "targets"),
    "tokens": ("input_ids",),
    "transformers": ("input_ids", "labels", "position_ids", *OFFSET_FIELDS),
}


class Content(enum.IntEnum):
    TOKENS = 0
    NEXT_TOKENS = 1
    POSITIONS = 2
    SEGMENTS = 3


class Holes(enum.IntEnum):
    NONE = 0
    AT_STARTS = 1  # of segments
    AT_ENDS = 2  # of documents and of packed pieces


class Pattern(NamedTuple):
    """A field of [batch_size, seq_len]: its content, with `fill` in its holes and in padding."""

    content: Content
    holes: Holes = Holes.NONE
    fill: int = 0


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
    def has_offsets(self) -> bool:
        return self._has(OFFSET_FIELDS)

    @property
    def segment_limit(self) -> int | None:
        """The most segments that a batch may have."""
        return self.max_segments if self.has_offsets else None

    @property
    def needs_documents(self) -> bool:
        return self.packed or self._has(_BOUNDARY_FIELDS) or self._masks

    @cached_property
    def patterns(self) -> dict[str, Pattern]:
        known = {
            "inputs": Pattern(Content.TOKENS, fill=self.pad_id),
            "input_ids": Pattern(Content.TOKENS, fill=self.pad_id),
            "targets": Pattern(
                Content.NEXT_TOKENS, Holes.AT_ENDS if self._masks or self.packed else Holes.NONE, IGNORED
            ),
            "labels": Pattern(Content.TOKENS, Holes.AT_STARTS if self._masks else Holes.NONE, IGNORED),
            "position_ids": Pattern(Content.POSITIONS),
            "segment_ids": Pattern(Content.SEGMENTS),
        }
        return {name: known[name] for name in self.fields if name in known}

    @cached_property
    def pattern_table(self) -> NDArray[np.int64]:
        """The patterns as `Writer` takes them."""
        return np.array(list(self.patterns.values()), np.int64).reshape(-1, 3)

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
            self._check_signed("targets and labels are masked where documents meet")
        if self._has(("position_ids", "segment_ids")) and self.seq_len > np.iinfo(self.dtype).max:
            raise ArgumentError(f"dtype {self.dtype} cannot count the {self.seq_len} tokens of a row. Use 'int32'.")
        if self.has_offsets and batch_size * self.seq_len >= 2**31:
            raise ArgumentError("cu_seqlens is int32, so a batch must have fewer than 2^31 tokens. Lower batch_size.")
        if self.max_segments is not None and self.max_segments < batch_size:
            raise ArgumentError(
                f"max_segments counts the segments of a whole batch, so it must be at least batch_size ({batch_size}), "
                f"not {self.max_segments}"
            )

    def check_padding(self, reason: str = "with drop_last=False the last batch has filler rows") -> None:
        """Refuse padding and filler rows unless the caller can tell them from data."""
        if set(self.fields) <= {"inputs", "input_ids"}:
            raise ArgumentError(
                f"{reason}, which this output cannot mark. Use output='pairs', or ask for 'labels' or 'segment_ids'."
            )
        self._check_signed(reason)

    def _check_signed(self, reason: str) -> None:
        if self._has(_MASKED_FIELDS) and self.dtype.kind == "u":
            raise ArgumentError(f"{reason}, marked {IGNORED}, which dtype {self.dtype} cannot hold. Use dtype='int32'.")

    @property
    def _masks(self) -> bool:
        wanted = self._has(_BOUNDARY_FIELDS) if self.mask_boundaries is None else self.mask_boundaries
        return wanted and self._has(_MASKED_FIELDS)

    def _has(self, names: tuple[str, ...]) -> bool:
        return any(name in self.fields for name in names)
