"""TRL's `SFTTrainer`, with loaders for datasets. docs/trainers/transformers.md has the details."""

from typing import Any

import datasets
import transformers
import trl

from ..errors import ArgumentError
from ..loader import Loader
from .transformers.mixin import TakesLoaders, only_loaders, refuse_changed

__all__ = ["SFTTrainer"]

_WITHOUT_EFFECT = {  # what `SFTConfig` says about preparing data, with what to do instead
    "assistant_only_loss": "pretokenize(chat=True) puts the loss on the answers alone.",
    "chat_template_path": "Pass chat=Chat(template=...) to pretokenize.",
    "completion_only_loss": "Pass chat=Chat(train_on=...) to pretokenize.",
    "dataset_text_field": "Pass text_column to pretokenize.",
    "eval_packing": "The loader packs the rows, as its own packing says.",
    "packing": "The loader packs the rows, as its own packing says.",
    "padding_free": "The loader packs the rows, as its own packing says.",
}


class SFTTrainer(TakesLoaders, trl.SFTTrainer):  # type: ignore[misc]
    """A `trl.SFTTrainer` that also takes loaders, as `plast_uring.adapters.transformers.Trainer` does.

    TRL then prepares no data: `pretokenize` has applied the chat template, and the loader packs the rows.
    """

    def _initialise(
        self,
        model: Any,
        args: Any,
        data_collator: Any,
        train_dataset: Any,
        eval_dataset: Any,
        *more: Any,
        **options: Any,
    ) -> None:
        """TRL accepts only `datasets` objects, so a tiny one stands in for each loader while it sets itself up."""
        if only_loaders(train_dataset, eval_dataset):
            _refuse_preparation(args, options.get("formatting_func"), train_dataset)
        self._stand_in = datasets.Dataset.from_dict({"input_ids": [[0]], "labels": [[0]]})
        stand_ins = self._without_loaders(train_dataset), self._without_loaders(eval_dataset)
        super()._initialise(model, args, data_collator, *stand_ins, *more, **options)
        self.train_dataset: Any = _with_loaders(self.train_dataset, train_dataset)
        self.eval_dataset: Any = _with_loaders(self.eval_dataset, eval_dataset)

    def _without_loaders(self, given: Any) -> Any:
        if isinstance(given, dict):
            return {key: self._without_loaders(dataset) for key, dataset in given.items()}
        return self._stand_in if isinstance(given, Loader) else given

    def _prepare_dataset(self, dataset: Any, *more: Any, **options: Any) -> Any:
        return dataset if dataset is self._stand_in else super()._prepare_dataset(dataset, *more, **options)

    def evaluate(self, eval_dataset: Any = None, *more: Any, **options: Any) -> Any:
        if isinstance(eval_dataset, Loader | dict):  # past TRL's preparation. Each item of a dict comes back here
            return transformers.Trainer.evaluate(self, eval_dataset, *more, **options)
        return super().evaluate(eval_dataset, *more, **options)


def _with_loaders(prepared: Any, given: Any) -> Any:
    if isinstance(given, dict):
        return {key: _with_loaders(prepared[key], dataset) for key, dataset in given.items()}
    return given if isinstance(given, Loader) else prepared


def _refuse_preparation(args: Any, formatting_func: Any, train_dataset: Loader | None) -> None:
    if formatting_func is not None:
        raise ArgumentError("formatting_func has no effect on a loader. Apply it to the rows before pretokenize.")
    refuse_changed(args, _WITHOUT_EFFECT)
    if train_dataset is not None and getattr(args, "max_length", None) not in (None, train_dataset.settings["seq_len"]):
        refuse_changed(args, {"max_length": "Pass seq_len and too_long to the loader."})
