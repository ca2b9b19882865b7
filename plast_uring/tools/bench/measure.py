"""Taking figures side by side."""

import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Comparison:
    job: str
    unit: str
    ours: float
    baseline_name: str
    baseline: float
    target: float  # for ours / baseline
    at_most: bool = False  # the target is an upper limit

    @property
    def ratio(self) -> float:
        return self.ours / self.baseline


@dataclass(frozen=True)
class Results:
    rows: dict[str, Comparison]
    notes: list[str]  # what was left out and why, and what flatters a figure
    loaders: dict[str, dict[str, float]] = field(default_factory=dict)  # the chart: each loader's rate, warm and cold

    def __add__(self, other: "Results") -> "Results":
        return Results(self.rows | other.rows, self.notes + other.notes, self.loaders | other.loaders)


def in_turn(sides: Mapping[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    """Run the sides in turn, so that a disk or a neighbour that changes its pace affects all alike."""
    runs: dict[str, list[T]] = {name: [] for name in sides}
    for _ in range(rounds):
        for name, side in sides.items():
            runs[name].append(side())
    return runs


def median_of(runs: Mapping[str, list[T]], figure: Callable[[T], float]) -> dict[str, float]:
    return {name: statistics.median(map(figure, own)) for name, own in runs.items()}


def medians(sides: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    return median_of(in_turn(sides, rounds), float)
