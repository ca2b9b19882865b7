"""A data loader for OLMo-core's `Trainer`. docs/trainers/olmo-core.md shows its use."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from olmo_core.data import DataCollator, TextDataLoaderBase, TokenizerConfig
from olmo_core.distributed.utils import get_rank, get_world_size

from .. import arguments
from ..errors import ArgumentError, DataError, StateError
from ..loader import Loader
from . import _common

__all__ = ["DataLoader"]

_DECIDED = {
    "seq_len": "Pass sequence_length.",
    "batch_size": "Pass global_batch_size, in tokens.",
    **dict.fromkeys(("rank", "world_size"), "Pass dp_process_group."),
    "pad_id": "It is the pad_token_id of the tokenizer.",
    "drop_last": "The trainer takes only full batches.",
    **dict.fromkeys(("output", "max_segments"), "For document masking, pass generate_doc_lengths=True."),
    **dict.fromkeys(
        ("framework", "device", "dtype", "copy", "ignore_index"),
        "The trainer takes ids on the CPU, and makes the labels itself.",
    ),
}


class DataLoader(TextDataLoaderBase):  # type: ignore[misc]
    """Pass it to `TrainerConfig.build` in place of OLMo-core's own loader.

    Args:
        data: A folder or URL of token shards, a mixture's file, a `Dataset` or a `Mixture`.
        tokenizer: Gives the padding id, and the size of the vocabulary, which every id is checked against.
        sequence_length: Tokens in a row.
        global_batch_size: Tokens in one optimizer step, over all ranks. It may be assigned at any step.
        dp_process_group: The train module's `dp_process_group`. By default all ranks are data-parallel.
        generate_doc_lengths: Adds `doc_lens` and `max_doc_lens`, with which attention stays within each document.
        **options: Further arguments of `Loader`, such as `seed`, `shuffle` or `packing`.
    """

    def __init__(
        self,
        data: Any,
        *,
        tokenizer: TokenizerConfig,
        sequence_length: int,
        global_batch_size: int,
        dp_process_group: Any = None,
        generate_doc_lengths: bool = False,
        **options: Any,
    ) -> None:
        _common.refuse(options, _DECIDED)
        super().__init__(
            collator=DataCollator(tokenizer.pad_token_id, vocab_size=tokenizer.vocab_size),  # evaluators borrow it
            work_dir=".",  # nothing is written there
            global_batch_size=global_batch_size,
            dp_world_size=get_world_size(dp_process_group),
            dp_rank=get_rank(dp_process_group),
        )
        self.sequence_length = arguments.integer("sequence_length", sequence_length, 2)
        self._vocab_size: int = tokenizer.vocab_size
        self._data = _common.opened(data, options)  # once, so that every batch size reads the same shards
        has_lengths = arguments.boolean("generate_doc_lengths", generate_doc_lengths)
        self._options = {
            "order": 2,
            "mask_boundaries": False,  # as in OLMo-core's own datasets
            **options,
            "seq_len": self.sequence_length,
            "pad_id": tokenizer.pad_token_id,
            "output": ["input_ids", "loss_mask", *["cu_seqlens"] * has_lengths],
        }
        self._loader = self._loader_for(global_batch_size)
        self._is_endless: bool = self._loader.settings["repeat"]
        # It reads nothing. With batches of one row, its length is the rows in an epoch.
        self._row_counter = Loader(self._data, batch_size=1, rank=0, world_size=1, **self._options)
        self._rows_by_epoch: dict[int, int] = {}
        self._epoch: int | None = None

    @property
    def global_batch_size(self) -> int:
        return self._global_batch_size

    @global_batch_size.setter
    def global_batch_size(self, tokens: int) -> None:
        loader = self._loader_for(tokens)
        loader.load_state_dict(self._loader.state_dict())
        self._loader.close()
        self._loader, self._global_batch_size = loader, int(tokens)
        self._update_progress()

    @property
    def total_batches(self) -> int | None:
        """The steps in the current epoch, or None for an endless stream."""
        return self.batches_in_epoch(self._loader.epoch + 1)

    def batches_in_epoch(self, epoch: int) -> int | None:
        return None if self._is_endless else self._rows_in(epoch - 1) // self._rows_per_step

    def reshuffle(self, epoch: int | None = None, **_: Any) -> None:
        """Go to the start of an epoch, counted from 1. In the current epoch, the position is kept."""
        self._epoch = self._current_epoch() if epoch is None else arguments.integer("epoch", epoch, 1)
        self._go_to_epoch(self._epoch - 1)

    def reset(self) -> None:
        """End the epoch, so that a state saved from here on resumes in the next one."""
        if self._epoch is not None:
            self._go_to_epoch(self._epoch)

    def get_mock_batch(self) -> dict[str, Any]:
        """Random ids for the trainer's dry run, with the keys and shapes of a real batch."""
        length = self.sequence_length
        rows = self.rank_batch_size // length
        input_ids = np.random.default_rng(self.dp_rank).integers(self._vocab_size, size=(rows, length))
        fields = {
            "input_ids": input_ids,
            "loss_mask": np.ones_like(input_ids),
            "cu_seqlens": np.cumsum([0, *[length // 2, length - length // 2] * rows]),
        }
        return _batch_of({name: fields[name] for name in self._options["output"]})

    def state_dict(self) -> dict[str, Any]:
        """The state of a `Loader`. It is equal on all ranks."""
        return self._loader.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if "tokens_processed" in state_dict:
            raise StateError(
                "the checkpoint was saved with one of OLMo-core's own data loaders, whose order cannot be continued "
                "here. To keep the model and start the data anew, give TrainerConfig a new save_folder, this "
                "checkpoint as load_path, and load_trainer_state=False."
            )
        self._loader.load_state_dict(state_dict)
        self._row_counter.load_state_dict(state_dict)
        self._rows_by_epoch.clear()
        self._epoch = self._current_epoch()
        self._update_progress()

    def stats(self) -> dict[str, Any]:
        """As `Loader.stats`. The totals of reads and waits start anew when the batch size changes."""
        return self._loader.stats()

    def _iter_batches(self) -> Iterator[dict[str, Any]]:
        # A loop over the loader would not see a new batch size. It would also move the loader into the next epoch
        # before the trainer is there, and a checkpoint from that moment would repeat an epoch.
        while (total := self.total_batches) is None or self.batches_processed < total:
            fields = next(iter(self._loader))
            if (highest := fields["input_ids"].max()) >= self._vocab_size:
                raise DataError(
                    f"{self._data} has the id {highest}, and the tokenizer's vocab_size is {self._vocab_size}. Pass "
                    "the TokenizerConfig of the tokenizer that made this data."
                )
            yield _batch_of(fields)

    def _loader_for(self, global_batch_size: int) -> Loader:
        smallest = self.sequence_length * self.dp_world_size
        rows, rest = divmod(arguments.integer("global_batch_size", global_batch_size, 1), smallest)
        if rest:
            raise ArgumentError(
                f"global_batch_size counts tokens, and {global_batch_size} cannot be split into rows of "
                f"{self.sequence_length} for {self.dp_world_size} data-parallel rank(s). Use a multiple of {smallest}."
            )
        return Loader(self._data, batch_size=rows, rank=self.dp_rank, world_size=self.dp_world_size, **self._options)

    @property
    def _rows_per_step(self) -> int:
        return self.global_batch_size // self.sequence_length

    def _rows_in(self, loader_epoch: int) -> int:
        """After an append, later epochs are longer. The trainer asks at every step, for its learning rate."""
        if loader_epoch not in self._rows_by_epoch:
            self._row_counter.set_epoch(loader_epoch)
            self._rows_by_epoch[loader_epoch] = len(self._row_counter)
        return self._rows_by_epoch[loader_epoch]

    def _current_epoch(self) -> int:
        """As the trainer counts. To the trainer, an endless stream is a single epoch."""
        return 1 if self._is_endless else self._loader.epoch + 1

    def _go_to_epoch(self, loader_epoch: int) -> None:
        if not self._is_endless:
            self._loader.set_epoch(loader_epoch)
        self._update_progress()

    def _update_progress(self) -> None:
        """Set the base class's counters, such that `total_batches - batches_processed` steps are left in the epoch."""
        state = self._loader.state_dict()
        if (total := self.total_batches) is None:
            self.tokens_processed = self._loader.position * state["first_seq_len"]
            self.batches_processed = self.tokens_processed // self.global_batch_size
        else:
            self.tokens_processed = state["position"] * self.sequence_length
            self.batches_processed = total - (self._rows_in(state["epoch"]) - state["position"]) // self._rows_per_step


def _batch_of(fields: Mapping[str, NDArray[Any]]) -> dict[str, Any]:
    """Nothing is shifted here: the trainer masks `input_ids` with `label_mask`, and then shifts them into labels."""
    input_ids, label_mask = fields["input_ids"], fields["loss_mask"] > 0
    batch = {
        "input_ids": torch.from_numpy(input_ids),
        "label_mask": torch.from_numpy(label_mask),
        # The trainer divides a rank's loss by its labels plus the tokens of masked rows. This avoids 0 / 0.
        "instance_mask": torch.from_numpy(np.full(len(input_ids), label_mask[:, 1:].any())),
    }
    if "cu_seqlens" in fields:
        lengths = _lengths_by_row(fields["cu_seqlens"], input_ids.shape[1])
        batch |= {"doc_lens": torch.from_numpy(lengths), "max_doc_lens": lengths.max(axis=1).tolist()}
    return batch


def _lengths_by_row(cu_seqlens: NDArray[Any], seq_len: int) -> NDArray[np.int32]:
    """The lengths of the segments in each row, padded with zeros."""
    counts = np.bincount(cu_seqlens[:-1] // seq_len)
    lengths = np.zeros((len(counts), counts.max()), np.int32)
    lengths[np.arange(counts.max()) < counts[:, None]] = np.diff(cu_seqlens)
    return lengths
