"""One stream of tokens over many shards, and mixtures of such streams."""

from .dataset import Dataset, OnTheFly, is_recipe, open_dataset, source_of
from .mixture import Mixture, Sources, sources_of
from .source import Source

__all__ = [
    "Dataset",
    "Mixture",
    "OnTheFly",
    "Source",
    "Sources",
    "is_recipe",
    "open_dataset",
    "source_of",
    "sources_of",
]
