"""A data loader and a validator for torchtitan's config. docs/trainers/torchtitan.md has the details."""

import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from grain.python import ReadOptions
from numpy.typing import NDArray
from torchtitan.components import validator
from torchtitan.components.data.collators import TextCollator
from torchtitan.components.data.dataset import TextSequence
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import DatasetBuildContext, TokenizedTrainingMicrobatch
from torchtitan.components.loss import IGNORE_INDEX

from .. import arguments
from ..dataset import Dataset, Mixture
from ..errors import ArgumentError, ArgumentTypeError, StateError
from ..loader import Loader
from ._common import opened, refuse

__all__ = ["DataLoader", "Validator"]

_STATE_KEY = "plast_uring"
_WARN_AT = {10**power for power in range(1, 10)}  # numbers of micro-batches with joined documents
_DECIDED = {
    "seq_len": "Set training.max_context_length.",
    "batch_size": "Set training.num_tokens_per_microbatch_per_dp_rank.",
    "max_segments": "Set max_num_documents.",
    "drop_last": "No sample is dropped.",
    "mask_boundaries": "torchtitan always keeps documents apart.",
    **dict.fromkeys(["seed", "shuffle", "repeat"], "Pass it to DataLoader.Config directly."),
    **dict.fromkeys(["rank", "world_size"], "It follows from torchtitan's data parallelism."),
    **dict.fromkeys(["output", "ignore_index", "framework", "device", "dtype"], "torchtitan takes only one form."),
}


class DataLoader(BaseDataLoader):  # type: ignore[misc]
    """Feeds torchtitan from token shards: `config.dataloader = DataLoader.Config(data="tokens/")`.

    A micro-batch is a batch of rows of `max_context_length` tokens, laid end to end. `loader` is the `Loader` that
    reads them.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):  # type: ignore[misc]
        data: Dataset | Mixture | arguments.PathLike | Sequence[arguments.PathLike]
        """A folder or URL of shards, a mixture's file, a `Dataset` or a `Mixture`."""
        seed: int = 0
        shuffle: bool | str = True
        repeat: bool = True
        """False ends the data after one epoch, in which every sample comes once."""
        too_many_documents: str = "error"
        """For a micro-batch above `max_num_documents`: "error", or "join" to append its shortest to those before."""
        loader_arguments: dict[str, Any] = field(default_factory=dict)
        """Further arguments of `Loader`, such as `packing`."""
        _group_size: int = 1  # a finite loader ends on a multiple of this many micro-batches

        def to_dict(self) -> dict[str, Any]:
            """What torchtitan writes to its logs and sends to W&B. `storage_options` may hold credentials."""
            shown = {name: value for name, value in self.loader_arguments.items() if name != "storage_options"}
            return dict(BaseDataLoader.Config.to_dict(replace(self, data=str(self.data), loader_arguments=shown)))

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        max_context_length: int,
        num_tokens_per_microbatch: int,
        **_: Any,
    ) -> None:
        self._config, self.max_num_documents = config, config.max_num_documents
        self._shape = _count_rows(config, num_tokens_per_microbatch, max_context_length), max_context_length
        arguments.choice("too_many_documents", config.too_many_documents, ("error", "join"))
        self._joined = 0  # micro-batches in which documents were joined
        self.loader = _open(config, self._shape, dp_rank, dp_world_size)
        context = DatasetBuildContext(
            tokenizer=None,
            max_context_length=max_context_length,
            num_tokens_per_microbatch=num_tokens_per_microbatch,
            read_options=ReadOptions(),
            num_mtp_layers=config.num_mtp_layers,
        )
        self._collate = TextCollator.Config().build(context=context)  # pins the memory, and counts the tokens

    def __iter__(self) -> Iterator[TokenizedTrainingMicrobatch]:
        if not self._config.repeat:
            if self.loader.epoch:
                return
            self.loader.set_epoch(0)  # else a state from the very end of the epoch would begin the next one
        count = 0
        for batch in self.loader:
            count += 1
            yield self._microbatch(**batch)
        for _ in range(-count % self._config._group_size):
            zeros = np.zeros(self._shape, np.int64)
            yield self._microbatch(inputs=zeros, targets=np.full_like(zeros, IGNORE_INDEX), segment_ids=zeros)

    def state_dict(self) -> dict[str, Any]:
        """Equal on all ranks. One string, because a distributed checkpoint loads only the keys that it is shown."""
        return {_STATE_KEY: json.dumps(self.loader.state_dict())}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a saved state, on any number of ranks. `{}` changes nothing."""
        if not state_dict:
            return
        try:
            state = json.loads(state_dict[_STATE_KEY])
        except (KeyError, TypeError, ValueError):
            raise StateError(
                "this state is damaged, or was saved by another data loader. To start the data from its beginning, "
                "set checkpointer.exclude_from_loading=['dataloader']."
            ) from None
        self.loader.load_state_dict(state)

    def close(self) -> None:
        self.loader.close()

    def _microbatch(
        self, inputs: NDArray[Any], targets: NDArray[Any], segment_ids: NDArray[Any]
    ) -> TokenizedTrainingMicrobatch:
        """torchtitan starts a sequence at each position 0, so positions also count up through a row's padding."""
        is_start = np.ones(self._shape, bool)
        is_start[:, 1:] = segment_ids[:, 1:] != segment_ids[:, :-1]
        starts, is_padding = np.flatnonzero(is_start), (segment_ids == 0).ravel()
        if self.max_num_documents is not None:
            starts = self._limit_documents(starts, is_padding, self.max_num_documents)
        positions = np.arange(inputs.size) - np.repeat(starts, np.diff(starts, append=inputs.size))
        flat = TextSequence(
            input_ids=inputs.ravel(), labels=targets.ravel(), positions=positions, padding_mask=is_padding
        )
        return self._collate([flat])

    def _limit_documents(self, starts: NDArray[Any], is_padding: NDArray[Any], limit: int) -> NDArray[Any]:
        """Above the limit, torchtitan's attention would fail an assertion on the GPU."""
        is_document = ~is_padding[starts]
        count = int(is_document.sum())
        if count <= limit:
            return starts
        if self._config.too_many_documents == "error":
            raise ArgumentError(
                f"a micro-batch has {count} documents, and max_num_documents is {limit}. Raise that, or set "
                "too_many_documents='join' to let the shortest ones attend to the document before them. Your "
                "checkpoints load after either change."
            )
        self._joined += 1
        if self._joined in _WARN_AT:
            made = self.loader.stats()["batches"]
            warnings.warn(
                f"{self._joined} of {made} micro-batches so far had more than max_num_documents={limit} "
                f"documents, and the latest had {count}. Their shortest documents were joined to those before them. "
                "Unless that is rare, raise max_num_documents.",
                RuntimeWarning,
                stacklevel=1,
            )
        lengths = np.diff(starts, append=len(is_padding))
        joinable = np.flatnonzero(is_document & (starts % self._shape[1] > 0))  # not the first of a row
        return np.delete(starts, joinable[np.argsort(lengths[joinable], kind="stable")[: count - limit]])


class Validator(validator.Validator):  # type: ignore[misc]
    """torchtitan's validator for a `DataLoader`. It counts each sample once, on any number of ranks.

    `steps=-1` takes all the data. A positive number takes at most that many steps, and the same samples each time.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(validator.Validator.Config):  # type: ignore[misc]
        dataloader: DataLoader.Config = field()  # no default: torchtitan's would download C4

    def __init__(self, config: Config, *, dp_world_size: int, **others: Any) -> None:
        if not isinstance(config.dataloader, DataLoader.Config):
            raise ArgumentTypeError(
                f"this validator needs plast_uring's DataLoader.Config, not {type(config.dataloader).__qualname__}. "
                "For other data loaders, use torchtitan's own Validator."
            )
        # torchtitan refuses a whole pass on several ranks, since its loaders end at different steps. Ours end together.
        super().__init__(config, dp_world_size=1, **others)
        self.dp_world_size = dp_world_size
        data = opened(config.dataloader.data, config.dataloader.loader_arguments)  # once, and not for each validation
        repeat = config.steps != -1 and _is_endless(data)
        # A pipeline takes its micro-batches in groups, and torchtitan would drop an incomplete last one.
        group_size = self.parallelism.num_pp_microbatches if self.parallelism_context.pp_enabled else 1
        self.dl_config = replace(config.dataloader, data=data, repeat=repeat, _group_size=group_size)


def _count_rows(config: DataLoader.Config, tokens: int, context_length: int) -> int:
    rows, rest = divmod(tokens, context_length)
    if rest:
        raise ArgumentError(
            f"training.num_tokens_per_microbatch_per_dp_rank is {tokens}, but must be a multiple of "
            f"max_context_length, which is {context_length}. Set it to {(rows + 1) * context_length}, for example."
        )
    if config.max_num_documents is not None and config.max_num_documents < rows:
        raise ArgumentError(
            f"max_num_documents is {config.max_num_documents}, but a micro-batch has {rows} rows of "
            "max_context_length tokens, and each row has at least one document. Raise max_num_documents."
        )
    return rows


def _open(config: DataLoader.Config, shape: tuple[int, int], rank: int, world_size: int) -> Loader:
    refuse(config.loader_arguments, _DECIDED)
    data = opened(config.data, config.loader_arguments)
    if _is_endless(data) and not config.repeat:
        raise ArgumentError(
            "a mixture with weights never ends, but repeat=False or validator.steps=-1 asks for one pass. Pass a "
            "Mixture without weights, or set a number of steps."
        )
    return Loader(
        data,
        batch_size=shape[0],
        seq_len=shape[1],
        rank=rank,
        world_size=world_size,
        seed=config.seed,
        shuffle=config.shuffle,
        repeat=config.repeat,
        drop_last=config.repeat,  # an endless stream drops nothing anyway
        output=["inputs", "targets", "segment_ids"],
        ignore_index=IGNORE_INDEX,
        **{"order": 2, **config.loader_arguments},  # order 2 also gives a single pass its last, short row
    )


def _is_endless(data: Dataset | Mixture) -> bool:
    return isinstance(data, Mixture) and data.has_weights
