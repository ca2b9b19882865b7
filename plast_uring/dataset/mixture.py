"""Several datasets, drawn from by weight."""

import itertools
import math
import numbers
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

from .. import arguments
from ..errors import ArgumentError, ArgumentTypeError
from .dataset import Dataset, as_dataset

_Weights = Mapping[str, float]


class Mixture:
    """An endless stream of rows from several sources, for a `Loader`. A source that runs out starts its next epoch.

    Args:
        sources: Names, each with a `Dataset` or whatever `open_dataset` takes. `source_ids` count in this order.
        weights: The same names, each with its share of the rows; they need not add up to 1. Or a schedule: a list of
            `(first_position, weights)` from position 0, where positions count the rows of all ranks.
    """

    def __init__(
        self,
        sources: Mapping[str, Dataset | arguments.PathLike | Sequence[arguments.PathLike]],
        weights: _Weights | Sequence[tuple[int, _Weights]],
    ) -> None:
        if not isinstance(sources, Mapping) or not all(isinstance(name, str) for name in sources):
            raise ArgumentTypeError("sources must map names to datasets, such as {'web': 'tokens/web'}")
        if not sources:
            raise ArgumentError("sources is empty. Name at least one dataset.")
        self._names = list(sources)
        self._phases = _phases(self._names, weights)
        self._datasets = [as_dataset(data) for data in sources.values()]
        by_vocabulary = {data._layout.vocabulary: name for name, data in zip(sources, self._datasets, strict=True)}
        by_vocabulary.pop(None, None)
        if len(by_vocabulary) > 1:
            one, other, *_ = by_vocabulary.values()
            raise ArgumentError(
                f"the sources {one!r} and {other!r} were made with different tokenizers, so an id would mean two "
                "things. Pretokenize one of them again."
            )

    def __repr__(self) -> str:
        return f"<Mixture of {len(self._names)} source(s): {', '.join(map(repr, self._names))}>"


def _phases(names: list[str], weights: Any) -> list[tuple[int, list[Fraction]]]:
    schedule = [(0, weights)] if isinstance(weights, Mapping) else weights
    if not (
        isinstance(schedule, list | tuple)
        and all(isinstance(item, list | tuple) and len(item) == 2 and isinstance(item[1], Mapping) for item in schedule)
    ):
        raise ArgumentTypeError("weights must map the sources' names to numbers, or list (first_position, weights)")
    starts = [arguments.integer("a first_position in weights", start) for start, _ in schedule]
    if starts[:1] != [0] or any(later <= earlier for earlier, later in itertools.pairwise(starts)):
        raise ArgumentError(f"the positions in a schedule of weights must start at 0 and rise, and are {starts}")
    return [(start, _shares(names, given, start)) for start, (_, given) in zip(starts, schedule, strict=True)]


def _shares(names: list[str], weights: Mapping[Any, Any], start: int) -> list[Fraction]:
    place = f"the weights from position {start}" if start else "the weights"
    known = dict.fromkeys(names)
    for name in weights:
        arguments.choice(f"a name in {place}", name, known)
    shares = []
    for name in names:
        if name not in weights:
            raise ArgumentError(f"{place} lack the source {name!r}. Give it 0 to leave it out.")
        weight = weights[name]
        if isinstance(weight, bool) or not isinstance(weight, numbers.Real) or not 0 <= float(weight) < math.inf:
            raise ArgumentError(f"{name!r} in {place} must be a number of 0 or more, not {weight!r}")
        shares.append(Fraction(str(weight)))  # as it is written, so that 0.7 to 0.3 is exactly 7 to 3
    if not any(shares):
        raise ArgumentError(f"{place} are all 0. Give at least one source a share.")
    return shares
