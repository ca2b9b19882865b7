"""The transformers `Trainer`, with loaders for datasets. docs/trainers/transformers.md has the details.

`mixin.py` changes the Trainer, `training.py` and `evaluation.py` feed its two loops, `batches.py` checks a loader and
turns its batches into the model's arguments, and `probe.py` tests that the model keeps packed documents apart.
"""

import transformers

from .mixin import TakesLoaders

__all__ = ["Trainer"]


class Trainer(TakesLoaders, transformers.Trainer):  # type: ignore[misc]
    """A `transformers.Trainer` that also takes a `plast_uring.Loader` wherever it takes a dataset.

    Make the loaders with `output="transformers"`, and those for evaluation also with `drop_last=False, order=2`.
    Each checkpoint holds the training loader's state, so `train(resume_from_checkpoint=...)` goes on with the next
    batch.
    """
