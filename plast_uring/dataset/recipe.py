"""A mixture's TOML file: its sources, their weights in each phase, and caps on their epochs."""

import inspect
import itertools
import math
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

from .. import arguments
from ..config import read_toml
from ..errors import ArgumentError
from ..files import remote
from .dataset import open_dataset

Phases = list[tuple[int, list[Fraction]]]  # each with its first token, and a weight for each source
_MAX_ROUNDS = 100_000
_DIGITS = 9  # of a weight that is computed. The last ones of a power may differ from machine to machine


class Entry(NamedTuple):
    path: str | list[str]
    options: dict[str, Any]  # for `open_dataset`
    weight: float | None
    max_epochs: float | None


@dataclass(frozen=True)
class Recipe:
    file: str
    budget: int | None  # in tokens
    temperature: float
    sources: dict[str, Entry]
    later_phases: list[tuple[int, list[float]]]

    def phases(self, sizes: list[int]) -> Phases:
        """The weights of each phase, with `max_epochs` applied. `sizes` has the tokens of each source."""
        first = [entry.weight for entry in self.sources.values() if entry.weight is not None]
        first = first or [_rounded((size / max(sizes)) ** (1 / self.temperature)) for size in sizes]
        phases = list(({0: first} | dict(self.later_phases)).items())
        factors = self._factors(phases, sizes)
        return [
            (
                start,
                [Fraction(str(weight)) * Fraction(str(factor)) for weight, factor in zip(own, factors, strict=True)],
            )
            for start, own in phases
        ]

    def _factors(self, phases: list[tuple[int, list[float]]], sizes: list[int]) -> list[float]:
        """For each source, the factor on its weights that keeps it within `max_epochs`."""
        entries = self.sources.values()
        caps = [(entry.max_epochs or math.inf) * size for entry, size in zip(entries, sizes, strict=True)]
        factors = [1.0] * len(sizes)
        if self.budget is None:
            return factors
        lengths = [stop - start for start, stop in itertools.pairwise([*(start for start, _ in phases), self.budget])]
        for _ in range(_MAX_ROUNDS):  # lowering one source raises the others, which may then pass their own caps
            used = [0.0] * len(sizes)
            for length, (_, weights) in zip(lengths, phases, strict=True):
                scaled = [weight * factor for weight, factor in zip(weights, factors, strict=True)]
                unit = length / math.fsum(scaled)
                used = [before + unit * weight for before, weight in zip(used, scaled, strict=True)]
            excess = [max(1.0, tokens / cap) for tokens, cap in zip(used, caps, strict=True)]
            if max(excess) < 1 + 10**-_DIGITS:
                return list(map(_rounded, factors))
            factors = [factor / over for factor, over in zip(factors, excess, strict=True)]
            if min(factors) < 1e-100:
                break
        over = [f"sources.{name}.max_epochs" for name, own in zip(self.sources, excess, strict=True) if own > 1]
        raise ArgumentError(
            f"{' and '.join(over)} in {self.file} cannot be kept: without more epochs, the sources do not have the "
            f"{self.budget:,} tokens of the run. Raise max_epochs, lower tokens, or give a source that has no "
            "max_epochs a weight in every phase."
        )


def read(path: arguments.PathLike) -> Recipe:
    file = arguments.path("the mixture's file", path)
    top = _table(file, "", read_toml(file, "the mixture"), ("tokens", "temperature", "sources", "phases"), "sources")
    budget = arguments.tokens(f"tokens in {file}", top["tokens"], 1) if "tokens" in top else None
    listed = _table(file, "sources", top["sources"])
    if not listed:
        raise ArgumentError(f"sources in {file} is empty. Add a table such as [sources.web], with its path.")
    sources = {name: _entry(file, f"sources.{name}", table) for name, table in listed.items()}
    weighted = [name for name, entry in sources.items() if entry.weight is not None]
    for name, entry in sources.items():
        if weighted and entry.weight is None:
            raise ArgumentError(f"sources.{name}.weight is missing in {file}. Give every source a weight, or none.")
        if entry.max_epochs and budget is None:
            raise ArgumentError(
                f'sources.{name}.max_epochs in {file} needs the length of the run. Add a first line like tokens = "2T".'
            )
    if weighted and not any(entry.weight for entry in sources.values()):
        raise ArgumentError(
            f"sources.{weighted[0]}.weight and all other weights in {file} are 0. Raise at least one of them."
        )
    temperature = _number(f"temperature in {file}", top.get("temperature", 1))
    if weighted and temperature != 1:
        raise ArgumentError(f"temperature in {file} would have no effect, as the sources have weights. Remove either.")
    return Recipe(file, budget, temperature, sources, _later_phases(file, top.get("phases", []), sources, budget))


def _entry(file: str, key: str, given: Any) -> Entry:
    opening = list(inspect.signature(open_dataset).parameters)[1:]
    table = dict(_table(file, key, given, ("path", "weight", "max_epochs", *opening), "path"))
    weight, cap, place = table.pop("weight", None), table.pop("max_epochs", None), table.pop("path")

    def beside_the_file(path: Any) -> str:
        if isinstance(path, str) and remote.is_remote(path):
            return path
        return os.path.join(os.path.dirname(file), arguments.path(f"{key}.path in {file}", path))

    return Entry(
        list(map(beside_the_file, place)) if isinstance(place, list) else beside_the_file(place),
        {name: None if value is False else value for name, value in table.items()},  # TOML has no None
        None if weight is None else _number(f"{key}.weight in {file}", weight, may_be_zero=True),
        None if cap is None else _number(f"{key}.max_epochs in {file}", cap),
    )


def _later_phases(file: str, given: Any, names: Collection[str], budget: int | None) -> list[tuple[int, list[float]]]:
    if not isinstance(given, list):
        raise ArgumentError(f"phases in {file} must be a list. Begin each phase with the line [[phases]].")
    phases: list[tuple[int, list[float]]] = []
    for number, phase in enumerate(given):
        key = f"phases[{number}]"
        table = _table(file, key, phase, ("from_tokens", "weights"), "from_tokens", "weights")
        start = arguments.tokens(f"{key}.from_tokens in {file}", table["from_tokens"])
        if (phases and start <= phases[-1][0]) or start >= (budget or math.inf):
            raise ArgumentError(
                f"{key}.from_tokens in {file} is {start:,}. Each phase must begin after the one before it, and before "
                "the end of the run (tokens)."
            )
        weights = _table(file, f"{key}.weights", table["weights"], names, *names)
        own = [_number(f"{key}.weights.{name} in {file}", weights[name], may_be_zero=True) for name in names]
        if not any(own):
            raise ArgumentError(f"{key}.weights in {file} are all 0. Give at least one source a share.")
        phases.append((start, own))
    return phases


def _table(file: str, key: str, value: Any, allowed: Collection[str] = (), *required: str) -> Mapping[str, Any]:
    if not isinstance(value, dict):
        raise ArgumentError(f"{key} in {file} must be a table of keys and values, not {type(value).__name__}")
    for name in value if allowed else ():
        arguments.choice(f"a key of {key} in {file}" if key else f"a key in {file}", name, allowed)
    for name in required:
        if name not in value:
            raise ArgumentError(f"{f'{key}.' if key else ''}{name} is missing in {file}. Add it.")
    return value


def _number(name: str, value: Any, *, may_be_zero: bool = False) -> float:
    if type(value) not in (int, float) or not 0 <= value < math.inf or not (value or may_be_zero):
        raise ArgumentError(f"{name} must be a number {'of 0 or more' if may_be_zero else 'above 0'}, not {value!r}")
    return float(value)


def _rounded(value: float) -> float:
    return float(f"{value:.{_DIGITS}g}")
