"""Data for Megatron-LM's `--dataloader-type external`. docs/trainers/megatron.md shows how to use it."""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from megatron import training
from megatron.core import num_microbatches_calculator, parallel_state
from megatron.core.datasets import blended_megatron_dataset_config as blending
from numpy.typing import NDArray

from ..dataset import Dataset, Mixture
from ..errors import ArgumentError, PlastError
from ..loader import Loader
from . import _common

__all__ = ["provider"]

_Batch = dict[str, torch.Tensor]
_ALL = (0.0, 1.0)

_FOR_CHAT = "Leave it out, pretokenize with chat=True, and pass --dataloader-inter-document-masking."
_FOR_PACKING = "Leave it out. provider(packing='best_fit') packs whole documents into samples of one length."
_UNSUPPORTED = {
    "mock_data": "Leave it out, and name real data.",
    "fim_data": "Leave it out, and rearrange the text for fill-in-the-middle before you tokenize it.",
    "sft": _FOR_CHAT,
    "use_varlen_dataset": _FOR_CHAT,
    "sequence_packing_scheduler": _FOR_PACKING,
    "hybrid_context_parallel": _FOR_PACKING,
    "dynamic_context_parallel": _FOR_PACKING,
}
_DECIDED = {
    **dict.fromkeys(("seq_len", "max_seq_len"), "Use --seq-length."),
    "batch_size": "Use --micro-batch-size.",
    "seed": "Use --seed.",
    "mask_boundaries": "Use --eod-mask-loss.",
    **dict.fromkeys(("rank", "world_size"), "It comes from Megatron's data-parallel group."),
    **dict.fromkeys(("repeat", "drop_last"), "Megatron's flags say how long it trains and validates."),
    **dict.fromkeys(
        ("output", "framework", "device", "dtype", "copy", "ignore_index", "max_segments"),
        "Megatron needs batches in its own format, and copies them to the GPU itself.",
    ),
}


def provider(train: Any = None, valid: Any = None, test: Any = None, **options: Any) -> Callable[..., tuple[Any, ...]]:
    """A function to give to Megatron's `pretrain` in place of `train_valid_test_datasets_provider`.

    Args:
        train, valid, test: Each is a `Dataset`, a `Mixture`, a mixture's file, a folder or a URL. Leave all three out
            to use Megatron's flags, such as `--data-path` and `--split`.
        options: Further arguments of `Loader`, such as `packing`, `shuffle` or `config`.
    """
    _common.refuse(options, _DECIDED)

    def provide(num_samples: Any = None, vp_stage: int | None = None) -> tuple[Any, ...]:
        """The iterators for training, validation and test. They never end, so `num_samples` does not matter.

        An iterator reads nothing before its first batch. So every rank and stage that asks gets its own, and we need
        not know which of them Megatron will use.
        """
        args = training.get_args()
        _check_flags(args)
        run, (to_train, to_validate, to_test) = _Run(args, options), _parts(args, (train, valid, test))
        training_batches = None if args.skip_train else run.train(to_train)
        if not (args.eval_iters or args.full_validation):
            return training_batches, None, None
        return training_batches, run.validate(to_validate), run.test(to_test)

    return provide


def _check_flags(args: Any) -> None:
    if args.dataloader_type != "external":
        raise ArgumentError("plast_uring gives Megatron whole batches. Add --dataloader-type external to the command.")
    for name, remedy in _UNSUPPORTED.items():
        if getattr(args, name, None):
            raise ArgumentError(f"--{name.replace('_', '-')} works only with Megatron's own datasets. {remedy}")


@dataclass(frozen=True)
class _Part:
    """The data for training, validation or test, as Megatron's flags name it."""

    paths: list[str]
    weights: list[float] | None
    shares: tuple[float, float] = _ALL  # between which shares of each path's documents it lies

    def opened(self, options: Mapping[str, Any], weighted: bool) -> Dataset | Mixture:
        if len(self.paths) == 1 and self.shares == _ALL:
            return _common.opened(self.paths[0], options)
        # A source's name seeds its shuffle. If that were its path, moving the files would change the order.
        sources = {f"path {number}": self._documents_in(path, options) for number, path in enumerate(self.paths, 1)}
        if len(sources) == 1:
            return sources["path 1"]
        return Mixture(sources, dict(zip(sources, self.weights, strict=True)) if self.weights and weighted else None)

    def each_path(self) -> list["_Part"]:
        return [_Part([path], None, self.shares) for path in self.paths]

    def _documents_in(self, path: str, options: Mapping[str, Any]) -> Dataset:
        if isinstance(data := _common.opened(path, options), Mixture):
            raise ArgumentError(f"{path} is a mixture, which cannot be blended or split. Give it --train-data-path.")
        if self.shares == _ALL:
            return data
        if (count := data.num_documents) is None:
            raise ArgumentError(
                f"--split counts documents, and {path} has no index of them. Use --train-data-path and "
                "--valid-data-path, or pass the parts of Dataset.split to provider()."
            )
        start, stop = (round(share * count) for share in self.shares)  # as Megatron rounds
        if start == stop:
            raise ArgumentError(f"it gets none of the {count} documents in {path}. Raise that share, or set it to 0.")
        return data.slice(start, stop)


def _parts(args: Any, given: Sequence[Any]) -> Sequence[Any]:
    """For training, validation and test: what the caller has given, a `_Part`, or None."""
    blend, blends = training.utils.get_blend_and_blend_per_split(args)
    if blend is None and args.split is not None:
        raise ArgumentError("--split divides only --data-path and --data-args-path. Leave it out.")
    if any(data is not None for data in given):
        if blend or blends:
            raise ArgumentError("both provider() and a flag such as --data-path name the data. Leave one of them out.")
        return given
    if blend is None:
        return [own and _Part(*own) for own in blends or [None] * 3]
    if args.split is None:
        raise ArgumentError("--data-args-path needs --split, such as --split 969,30,1")
    paths, weights = blend
    matrix = blending.convert_split_vector_to_split_matrix(blending.parse_and_normalize_split(args.split))
    return [shares and _Part(paths, weights, shares) for shares in matrix]


class _Run:
    """Makes the iterators, at the place that Megatron's checkpoint has reached."""

    def __init__(self, args: Any, options: Mapping[str, Any]) -> None:
        self.args, self.options = args, options
        self.progress = args if hasattr(args, "consumed_train_samples") else training.get_train_state()  # from 0.21
        self.rank = parallel_state.get_data_parallel_rank()
        self.world_size = parallel_state.get_data_parallel_world_size()
        self.eval_micro_batch_size = getattr(args, "eval_micro_batch_size", args.micro_batch_size)
        self.format = _Format(args, training.get_tokenizer())

    def train(self, data: Any) -> Iterator[_Batch]:
        if data is None:
            raise ArgumentError("there is no training data. Pass --data-path or --train-data-path, or provider(data).")
        consumed, iteration = self.progress.consumed_train_samples, self.progress.iteration
        if transitions := self.args.phase_transition_iterations:  # each phase has data of its own, from its start
            began = max(first for first in (0, *transitions) if first <= iteration)
            consumed = (iteration - began) * self.args.global_batch_size
        loader = self._loader("training", data, self.args.micro_batch_size)
        if self.rank == 0:  # a state takes some reads, and one rank is enough to raise or warn
            self._check_training(loader.state_dict())
        return self._from(consumed, loader)

    def validate(self, data: Any) -> Any:
        """With --multiple-validation-sets, a list that has an item for each path."""
        if data is None:
            raise ArgumentError(
                "there is no validation data. Give it a share of --split, pass --valid-data-path or provider(valid=), "
                "or turn validation off with --eval-iters 0."
            )
        if self.args.multiple_validation_sets:
            return [self._validate(own) for own in (data.each_path() if isinstance(data, _Part) else [data])]
        return self._validate(data)

    def test(self, data: Any) -> Iterator[_Batch] | None:
        return None if data is None else self._from(0, self._loader("test", data, self.eval_micro_batch_size))

    def _validate(self, data: Any) -> Any:
        if not self.args.full_validation:
            consumed = 0 if self.args.skip_train else self.progress.consumed_valid_samples
            return self._from(consumed, self._loader("validation", data, self.eval_micro_batch_size))
        step_size = getattr(self.args, "eval_global_batch_size", self.args.global_batch_size) // self.world_size
        loader = self._loader("validation", data, step_size, endless=False)
        return _WholePass(loader, self.eval_micro_batch_size, self.format)

    def _from(self, consumed: int, loader: Loader) -> Iterator[_Batch]:
        loader.seek(samples=consumed)
        return map(self.format.batch, loader)

    def _loader(self, purpose: str, data: Any, batch_size: int, endless: bool = True) -> Loader:
        options = {"order": 2, **self.options}
        share = f", a share of --split {self.args.split}" if isinstance(data, _Part) and data.shares != _ALL else ""
        if options.get("shuffle", True) not in ("full", False):
            options.setdefault("lanes", self._largest_batch_size())
        try:
            data = data.opened(options, weighted=endless) if isinstance(data, _Part) else _common.opened(data, options)
            if not endless and isinstance(data, Mixture) and data.has_weights:
                raise ArgumentError("--full-validation needs data that ends. Leave the weights out: Mixture(sources).")
            return Loader(
                data,
                seq_len=self.args.seq_length,
                batch_size=batch_size,
                seed=self.args.seed,
                rank=self.rank,
                world_size=self.world_size,
                repeat=endless,
                drop_last=endless,
                output=self.format.fields,
                mask_boundaries=False,
                ignore_index=0,  # Megatron goes by loss_mask, and every label must be a token's id
                **options,
            )
        except PlastError as error:
            error.args = (f"the {purpose} data{share}: {error}",)
            raise

    def _largest_batch_size(self) -> int:
        """The global batch size, after any ramp-up. It is the same at every restart."""
        if schedule := getattr(self.args, "step_batch_size_schedule", None):
            # Megatron's parser, for one sample on one rank. It logs only on rank 0.
            steps = num_microbatches_calculator.StepBatchsizeNumMicroBatchesCalculator(1, 1, False, 1, schedule)
            return int(steps.global_batch_size)
        return int(self.args.global_batch_size)

    def _check_training(self, state: Mapping[str, Any]) -> None:
        """Megatron saves no state of ours that could tell us of a change. These are the mistakes that show without."""
        args, progress = self.args, self.progress
        if state["masked"] and (args.reset_position_ids or args.reset_attention_mask):
            raise ArgumentError(
                "--reset-position-ids and --reset-attention-mask cut after each EOD token, which in a conversation "
                "may end every turn. Leave them out, and use --dataloader-inter-document-masking or packing='pad'."
            )
        if state["shuffle"] != "block":
            return
        if self.options.get("shuffle", True) is True:
            warnings.warn(
                "this data is remote or compressed, so it gets block shuffle, where local files get a full one. Pass "
                "provider(shuffle='block'), so that the order stays the same if the data moves. If this run began on "
                "local files, pass shuffle='full', or it will repeat and skip samples.",
                RuntimeWarning,
                stacklevel=2,
            )
        varying = ("rampup_batch_size", "step_batch_size_schedule", "decrease_batch_size_if_needed")
        is_fixed = not any(getattr(args, flag, None) for flag in varying)
        has_changed = is_fixed and progress.consumed_train_samples != progress.iteration * args.global_batch_size
        if has_changed and "lanes" not in self.options:
            raise ArgumentError(
                f"this run took {progress.consumed_train_samples} samples in {progress.iteration} iterations, so its "
                f"global batch size was not always {args.global_batch_size}. Under block shuffle the order depends on "
                "that size. Pass the size with which the run began as provider(lanes=)."
            )


class _Format:
    """Turns our batches into Megatron's, as its GPTDataset would make them under the same flags."""

    def __init__(self, args: Any, tokenizer: Any) -> None:
        self.args, self.eod, self.pad = args, tokenizer.eod, _id_of("pad", tokenizer)
        if self.pad in (self.eod, _id_of("eos", tokenizer)) and not args.allow_ambiguous_pad_tokens:
            self.pad = None
        self.by_index = getattr(args, "dataloader_inter_document_masking", False)  # the other flags go by the EOD
        self.fields = ["inputs", "targets", "loss_mask", *(["segment_ids"] if self.by_index else [])]
        self._causal: dict[int, torch.Tensor] = {}  # by the number of rows

    def batch(self, ours: Mapping[str, NDArray[Any]]) -> _Batch:
        args, tokens, labels, loss_mask = self.args, ours["inputs"], ours["targets"], ours["loss_mask"]
        places, begins = np.arange(args.seq_length), np.ones(tokens.shape, bool)  # whether a document begins there
        begins[:, 1:] = np.diff(ours["segment_ids"]) != 0 if self.by_index else tokens[:, :-1] == self.eod
        if args.eod_mask_loss:
            loss_mask[tokens == self.eod] = 0
        if self.pad is not None:
            loss_mask[labels == self.pad] = 0
            tokens[tokens == self.pad] = labels[labels == self.pad] = 0
        resets = begins & (self.by_index or args.reset_position_ids)
        position_ids = places - np.maximum.accumulate(places * resets, axis=1)
        arrays = {"tokens": tokens, "labels": labels, "loss_mask": loss_mask, "position_ids": position_ids}
        if self.by_index:
            offsets = np.full((len(tokens), args.seq_length + 1), args.seq_length, np.int32)
            offsets[:, :-1] = np.sort(np.where(begins, places, args.seq_length))
            arrays |= {"cu_seqlens": offsets, "max_seqlen": np.diff(offsets).max(axis=1)}
        batch = {key: _tensor(array) for key, array in arrays.items()}
        if args.create_attention_mask_in_dataloader and not self.by_index:
            batch["attention_mask"] = self._attention_mask(begins)
        return batch

    def _attention_mask(self, begins: NDArray[np.bool_]) -> torch.Tensor:
        """[rows, 1, query, key], and True where attention is forbidden."""
        rows, length = begins.shape
        if rows not in self._causal:
            self._causal[rows] = _tensor(np.tile(~np.tri(length, dtype=bool), (rows, 1, 1, 1)))
        if not self.args.reset_attention_mask:
            return self._causal[rows]
        mask = self._causal[rows].numpy().copy()
        for square, own in zip(mask[:, 0], begins, strict=True):
            for start, stop in itertools.pairwise([*np.flatnonzero(own), length]):
                square[start:stop, :start] = True
        return _tensor(mask)


@dataclass(frozen=True)
class _WholePass:
    """For --full-validation. Megatron takes its length as the number of steps, and draws each step in micro-batches."""

    loader: Loader  # whose batch is this rank's share of a step
    micro_batch_size: int
    format: _Format

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[_Batch]:
        for step in self.loader:
            for first in range(0, len(step["inputs"]), self.micro_batch_size):
                yield self.format.batch({key: rows[first:][: self.micro_batch_size] for key, rows in step.items()})


def _id_of(token: str, tokenizer: Any) -> Any:
    """Megatron's tokenizers raise if they lack a special token."""
    with contextlib.suppress(AttributeError, NotImplementedError):
        return getattr(tokenizer, token)


def _tensor(array: NDArray[Any]) -> torch.Tensor:
    """Pinned, so that Megatron's copy to the GPU does not wait."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if torch.cuda.is_available() else tensor
