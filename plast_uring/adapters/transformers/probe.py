"""Tests whether a model keeps the documents of a packed row apart.

Attention layers do so when they are told the boundaries. Convolutions and recurrent layers mostly do not, and raise no
error. So the model is run on four documents, in a row as A B C D and as B A C D: the logits of C must be the same.
The swap leaves C in its place and each expert of a mixture with the same tokens, so even the rounding stays the same.
What noise remains is measured by changing D, which C cannot see in any causal model.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from ...errors import ArgumentError
from .batches import WITHOUT_BOUNDARIES

_LENGTH = 8  # of a document
_ORDERS = ([0, 1, 2, 3], [1, 0, 2, 3], [0, 1, 2, 4])
_NOISE_MARGIN = 10
_LEAST_LEAK = 1e-6  # as a share of the logits' norm
_REMEDY = (
    "Make the loaders with packing='pad', which gives each document a row of its own. Or, for plain text whose "
    f"documents may see one another, make them with output={WITHOUT_BOUNDARIES}."
)


def check_documents_stay_apart(model: Any, config: Any, batch_size: int, device: torch.device) -> None:
    """`model` is the one that the Trainer calls, in all its wrappers. Call this on every rank."""
    name = f"this model ({getattr(config, 'model_type', 'with no config')})"
    vocabulary = config.get_text_config().vocab_size if hasattr(config, "get_text_config") else 32
    documents = torch.randint(
        vocabulary // 4, vocabulary // 2, (5, _LENGTH), generator=torch.Generator().manual_seed(0)
    )
    rows = min(batch_size, 2)  # some kernels take boundaries only in a batch of one row
    batches = [documents[order].flatten().repeat(rows, 1).to(device) for order in _ORDERS]
    with _leaving_no_trace(model, device):
        try:
            first, swapped, other_end = (_logits_of_third(model, ids) for ids in batches)
        except (AssertionError, RuntimeError, TypeError, ValueError) as error:
            model(input_ids=batches[0])  # if this fails too, the boundaries are not at fault
            raise ArgumentError(f"{name} fails on rows with several documents ({error}). {_REMEDY}") from error
    if (swapped - first).norm() > _NOISE_MARGIN * (other_end - first).norm() + _LEAST_LEAK * first.norm():
        raise ArgumentError(f"{name} lets the documents of a packed row see one another. {_REMEDY}")


def _logits_of_third(model: Any, ids: torch.Tensor) -> torch.Tensor:
    """With the arguments that `output="transformers"` gives."""
    offsets = torch.arange(0, ids.numel() + 1, _LENGTH, dtype=torch.int32, device=ids.device)
    outputs = model(
        input_ids=ids,
        position_ids=torch.arange(ids.numel(), device=ids.device).view_as(ids) % _LENGTH,
        cu_seq_lens_q=offsets,
        cu_seq_lens_k=offsets,
        max_length_q=_LENGTH,
        max_length_k=_LENGTH,
        use_cache=False,
    )
    logits = outputs["logits"] if isinstance(outputs, dict) else outputs[0]
    return logits[:, -2 * _LENGTH : -_LENGTH].float()


@contextlib.contextmanager
def _leaving_no_trace(model: Any, device: torch.device) -> Iterator[None]:
    """No dropout, no gradients, no random numbers used up, and no graph compiled for the probe's shape."""
    modes = {module: module.training for module in model.modules()}
    same_random_state = torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)
    try:
        model.eval()
        with torch.no_grad(), same_random_state, torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for module, training in modes.items():
            module.training = training
