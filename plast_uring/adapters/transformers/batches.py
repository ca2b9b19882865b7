"""Which loaders the Trainer can use, and how their batches become the model's arguments."""

from typing import Any

import numpy as np
import torch

from ...errors import ArgumentError
from ...loader import Loader

IGNORED = -100  # the label of a token that gets no loss
WITHOUT_BOUNDARIES = ["input_ids", "labels"]

Inputs = dict[str, Any]


def check(loader: Loader, name: str, args: Any) -> None:
    """Refuse a loader that would give a Trainer with these `TrainingArguments` the wrong batches."""
    settings = loader.settings
    if (settings["rank"], settings["world_size"]) != (args.process_index, args.world_size):
        raise ArgumentError(
            f"{name} reads as rank {settings['rank']} of {settings['world_size']}, but this process is the Trainer's "
            f"rank {args.process_index} of {args.world_size}. Make the loader after the TrainingArguments, and leave "
            "its rank and world_size out."
        )
    if settings["ignore_index"] != IGNORED:
        raise ArgumentError(f"transformers ignores only the label {IGNORED}. Make {name} without ignore_index.")
    if settings["output"] == "transformers":
        return
    if set(settings["output"]) != set(WITHOUT_BOUNDARIES):
        raise ArgumentError(
            f"{name} has output={settings['output']!r}, which the model cannot take. Make it with "
            "output='transformers'."
        )
    if settings["packing"] not in ("concat", "pad"):
        raise ArgumentError(
            f"{name} packs several documents into a row, and its output does not say where they end, so they would see "
            "one another. Make it with output='transformers', or with packing='pad' for one document in each row."
        )


def has_boundaries(loader: Loader) -> bool:
    """Whether its rows hold several documents that the model is to keep apart."""
    settings = loader.settings
    return bool(settings["output"] == "transformers" and settings["packing"] != "pad")


def as_inputs(batch: Inputs, boundaries: bool) -> Inputs:
    if not isinstance(ids := batch["input_ids"], torch.Tensor | np.ndarray):
        raise ArgumentError(f"the Trainer cannot use {type(ids).__name__}. Make the loader with framework='torch'.")
    inputs = {
        name: torch.as_tensor(value) if isinstance(value, np.ndarray) else value
        for name, value in batch.items()
        if boundaries or name in WITHOUT_BOUNDARIES
    }
    for name in inputs.keys() & {"input_ids", "labels", "position_ids"}:
        inputs[name] = inputs[name].long()
    inputs["labels"][:, 0] = IGNORED  # nothing predicts it, yet transformers 4 would count it
    if not boundaries:  # TRL needs a mask or positions. Padding comes last in a row, so no real token sees it
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    return inputs


def count_targets(inputs: Inputs) -> torch.Tensor:
    """The tokens of a batch that get loss."""
    return inputs["labels"].ne(IGNORED).sum()
