"""What several adapters need."""

from collections.abc import Mapping
from typing import Any

from ..dataset import Dataset, Mixture, OnTheFly, is_recipe, open_dataset
from ..errors import ArgumentError, ArgumentTypeError


def refuse(options: Mapping[str, Any], decided: Mapping[str, str]) -> None:
    """`decided` has the arguments of `Loader` that the adapter sets itself, each with what to do instead."""
    for name, remedy in decided.items():
        if name in options:
            raise ArgumentError(f"this adapter sets {name} itself, so leave it out. {remedy}")


def opened(data: Any, options: Mapping[str, Any]) -> Dataset | Mixture:
    """The data as a `Loader` with these arguments would open it, for an adapter that makes several loaders."""
    if isinstance(data, Dataset | Mixture):
        return data
    if isinstance(data, OnTheFly):
        raise ArgumentTypeError("this adapter reads token shards, and takes no TextStream. Pretokenize the text first.")
    if is_recipe(data):
        return Mixture.from_file(data, config=options.get("config"))
    return open_dataset(data, config=options.get("config"), storage_options=options.get("storage_options"))
