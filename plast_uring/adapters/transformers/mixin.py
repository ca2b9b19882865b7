"""What makes the transformers `Trainer`, or a subclass such as TRL's, take loaders."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from ...errors import ArgumentError
from ...loader import Loader
from . import batches, probe
from .batches import Inputs
from .evaluation import Evaluation, check_whole
from .training import Feed, Preview

if TYPE_CHECKING:
    from transformers import Trainer as _Base
else:
    _Base = object

_WITHOUT_EFFECT = {  # `TrainingArguments` that a loader would ignore, with what to do instead
    "auto_find_batch_size": "Choose the loader's batch_size.",
    "data_seed": "Pass seed to the loader.",
    "group_by_length": "The loader packs its rows instead.",
    "train_sampling_strategy": "Pass shuffle to the loader.",
}


def named(datasets: Any) -> dict[str, Any]:
    """The datasets in an `eval_dataset` argument, by what a message calls them."""
    if isinstance(datasets, dict):
        return {f"eval_dataset[{key!r}]": dataset for key, dataset in datasets.items()}
    return {} if datasets is None else {"eval_dataset": datasets}


def only_loaders(train_dataset: Any, eval_dataset: Any) -> bool:
    """Whether there is no other dataset, for which the trainer's own preparation of data would be of use."""
    datasets = [dataset for dataset in (train_dataset, *named(eval_dataset).values()) if dataset is not None]
    return bool(datasets) and all(isinstance(dataset, Loader) for dataset in datasets)


def refuse_changed(args: Any, remedies: dict[str, str]) -> None:
    """Refuse each of these arguments that is not at its default."""
    for name, remedy in remedies.items():
        if hasattr(type(args), name) and getattr(args, name) != getattr(type(args), name):
            raise ArgumentError(f"{name} has no effect on a loader, so leave it out. {remedy}")


class TakesLoaders(_Base):  # type: ignore[misc]
    """Goes before a Trainer in the bases of a class. For any other dataset, that Trainer works as it always does."""

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        *more: Any,
        **options: Any,
    ) -> None:
        if data_collator is not None and only_loaders(train_dataset, eval_dataset):
            raise ArgumentError("a loader's batches are complete, so data_collator would not be used. Leave it out.")
        self._feed: Feed | None = None
        self._evaluation: Evaluation | None = None  # the one in progress
        self._step_targets: torch.Tensor | None = None  # of the step in progress, as the mean over the ranks
        self._probed_sizes: set[int] = set()
        self._initialise(model, args, data_collator, train_dataset, eval_dataset, *more, **options)
        # Now, and not hours into the run.
        if isinstance(train_dataset, Loader):
            self._check_for_training(train_dataset)
        for name, dataset in named(eval_dataset).items():
            if isinstance(dataset, Loader):
                self._check_for_evaluation(dataset, name)

    def _initialise(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)

    # Training

    def get_train_dataloader(self) -> Any:
        loader = self.train_dataset
        if self._feed is not None and self._feed.loader is not loader:
            self.remove_callback(self._feed)
            self._feed = None
        if not isinstance(loader, Loader):
            return super().get_train_dataloader()
        self._check_for_training(loader)
        if self._feed is None:
            self._feed = Feed(loader)
            self.callback_handler.callbacks.insert(0, self._feed)  # first, so that the others find the state loaded
        return self._feed.dataloader()

    def num_examples(self, dataloader: Any) -> Any:
        if isinstance(preview := getattr(dataloader, "dataset", None), Preview):
            return len(preview) * self.args.per_device_train_batch_size * self.args.world_size
        return super().num_examples(dataloader)

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: torch.device) -> Any:
        if self._feed is None:
            return super().get_batch_samples(epoch_iterator, num_batches, device)
        step, count = super().get_batch_samples(self._feed.batches_for(self.state), num_batches, device)
        if step:  # also if there is a count, since a subclass may drop it
            targets = torch.stack([batches.count_targets(inputs) for inputs in step]).sum().to(device)
            if self.args.average_tokens_across_devices:
                targets = self.accelerator.gather(targets)
            self._step_targets = targets.sum().clamp(min=1) / targets.numel()
        return step, count

    def training_step(self, model: Any, inputs: Inputs, *more: Any, **options: Any) -> Any:
        if self._feed is not None:
            self._probe(model, inputs)
        return super().training_step(model, inputs, *more, **options)

    def compute_loss(
        self, model: Any, inputs: Inputs, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """Weighs the model's mean loss by the batch's share of the step's tokens.

        The Trainer leaves that to the model, by telling it their number. But some models take no such argument, and
        some take it and ignore it, as label smoothing does in transformers 4.
        """
        training = self._feed is not None and self.is_in_train and model.training
        if self.compute_loss_func is not None or not (training or self._evaluation is not None):
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        targets = batches.count_targets(inputs)
        result = super().compute_loss(model, inputs, return_outputs, None)
        if not training:
            return result
        loss = result[0] if return_outputs else result
        if num_items_in_batch is None:  # the Trainer then divides the loss by the number of batches
            share = targets / self._step_targets * self.current_gradient_accumulation_steps
        else:  # a subclass that changes the labels may have counted them again
            ranks = self.args.world_size if self.args.average_tokens_across_devices else 1
            share = targets * ranks / torch.as_tensor(num_items_in_batch).sum().clamp(min=1)
        share = share.to(loss.device)
        loss = torch.where(share > 0, loss, 0) * share  # the mean of a batch without targets is NaN
        return (loss, result[1]) if return_outputs else loss

    def _save_checkpoint(self, *arguments: Any, **options: Any) -> None:
        if self._feed is not None:
            self._feed.save(self.state)
        super()._save_checkpoint(*arguments, **options)

    # Evaluation

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(dataset, str):
            dataset = self.eval_dataset[dataset]
        if not isinstance(dataset, Loader):
            return super().get_eval_dataloader(eval_dataset)
        self._check_for_evaluation(dataset, "eval_dataset")
        return Evaluation(dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not isinstance(test_dataset, Loader):
            return super().get_test_dataloader(test_dataset)
        self._check_for_evaluation(test_dataset, "test_dataset")
        return Evaluation(test_dataset)

    def evaluation_loop(self, dataloader: Any, *more: Any, metric_key_prefix: str = "eval", **options: Any) -> Any:
        """The Trainer's own loss is the mean over batches. Ours is the mean over tokens."""
        options["metric_key_prefix"] = metric_key_prefix
        if not isinstance(dataloader, Evaluation):
            return super().evaluation_loop(dataloader, *more, **options)
        with (
            _setting(self, "_evaluation", dataloader),
            _setting(self.args, "per_device_eval_batch_size", dataloader.batch_size),
            _setting(self.args, "average_tokens_across_devices", False),  # so that each loss is its own batch's mean
        ):
            output = super().evaluation_loop(dataloader, *more, **options)
        output.metrics[f"{metric_key_prefix}_loss"] = dataloader.mean_loss()
        return output

    def prediction_step(self, model: Any, inputs: Inputs, *more: Any, **options: Any) -> Any:
        if self._evaluation is None:
            return super().prediction_step(model, inputs, *more, **options)
        self._probe(model, inputs)
        targets = int(batches.count_targets(inputs))
        loss, logits, labels = super().prediction_step(model, inputs, *more, **options)
        if loss is None:
            raise ArgumentError("the Trainer found no labels for this model. Set label_names=['labels'].")
        self._evaluation.add(float(loss), targets)
        return loss, logits, labels

    # Checks

    def _probe(self, model: Any, inputs: Inputs) -> None:
        """At the first batch, because only then is a sharded model ready to run."""
        batch_size = len(inputs["input_ids"])
        if "position_ids" in inputs and batch_size not in self._probed_sizes:
            config = getattr(self.accelerator.unwrap_model(self.model), "config", None)
            probe.check_documents_stay_apart(model, config, batch_size, self.args.device)
            self._probed_sizes.add(batch_size)

    def _check(self, loader: Loader, name: str) -> None:
        if self.args.n_gpu > 1:
            raise ArgumentError(
                f"the Trainer would split each batch over {self.args.n_gpu} GPUs with DataParallel, which a loader's "
                "batches do not survive. Start a process for each GPU with torchrun, or set CUDA_VISIBLE_DEVICES."
            )
        parallelism = getattr(self.accelerator, "parallelism_config", None)
        if self.get_tp_size() > 1 or (parallelism is not None and parallelism.non_data_parallel_size > 1):
            raise ArgumentError(
                "this adapter gives each process batches of its own, which is wrong under tensor, context or sequence "
                "parallelism. Use data parallelism, such as DDP or FSDP."
            )
        batches.check(loader, name, self.args)

    def _check_for_evaluation(self, loader: Loader, name: str) -> None:
        self._check(loader, name)
        check_whole(loader, name)

    def _check_for_training(self, loader: Loader) -> None:
        args, settings = self.args, loader.settings
        self._check(loader, "train_dataset")
        refuse_changed(args, _WITHOUT_EFFECT)
        refuse_changed(args.accelerator_config, {"split_batches": "A loader's batch is already one rank's share."})
        if settings["batch_size"] != args.per_device_train_batch_size:
            raise ArgumentError(
                f"train_dataset has batch_size={settings['batch_size']}, but per_device_train_batch_size is "
                f"{args.per_device_train_batch_size}. Make them the same."
            )
        if settings["repeat"] and args.max_steps <= 0:
            raise ArgumentError("train_dataset is endless, so the Trainer cannot count its epochs. Set max_steps.")


@contextlib.contextmanager
def _setting(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
