"""`Mixture`: several datasets, from which a loader draws rows by weight."""

import itertools
import math
import numbers
import warnings
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, Self

from .. import arguments
from ..config import Config
from ..errors import ArgumentError, ArgumentTypeError, PlastError
from ..files.remote import StorageOptions
from ..formats import Layout
from ..order import Blend, Recipe
from . import recipe
from .dataset import Dataset, is_recipe, open_dataset, source_of
from .source import Source

_Weights = Mapping[str, float]


class Sources(NamedTuple):
    """What a loader draws its rows from. A single dataset has no `names`, and `phases` is empty without weights."""

    sources: list[Source]
    names: list[str]
    phases: list[tuple[int, list[Fraction]]]  # each with its first position, and a weight for each source
    order: int = 1  # unless the loader's argument or a state names another
    phases_in_tokens: bool = False  # their starts count tokens, and not rows

    def recipe(self, first_seq_len: int, window: int) -> Recipe:
        """The weights, with their starts counted in windows of `window` tokens and rounded up."""
        unit = 1 if self.phases_in_tokens else first_seq_len
        return Recipe.of(self.names, [(-(-start * unit // window), weights) for start, weights in self.phases])


class Mixture:
    """Several datasets, from which a `Loader` draws rows in given proportions.

        mixture = Mixture({"web": "tokens/web", "code": "tokens/code"}, weights={"web": 0.7, "code": 0.3})
        loader = Loader(mixture, seq_len=2048, batch_size=32, order=2)

    A mixture with weights never ends: each source is shuffled separately, and starts its next epoch when it runs out.
    All sources must come from the same tokenizer. docs/packing.md is the full guide.

    Args:
        sources: A dict from a name to a `Dataset`, or to anything that `open_dataset` takes. The field `source_ids`
            numbers the sources in this order.
        weights: A dict from the same names to each source's share of the rows. The shares need not add up to 1.
            To change them during the run, pass a list such as `[(0, weights), (1_000_000, later_weights)]`. Each number
            is a `Loader.position`, so it counts the rows of all ranks.
            Without weights the mixture is finite, for evaluation: an epoch has every sample of every source once.
    """

    _budget: int | None = None  # in tokens, from a file

    def __init__(
        self,
        sources: Mapping[str, Dataset | arguments.PathLike | Sequence[arguments.PathLike]],
        weights: _Weights | Sequence[tuple[int, _Weights]] | None = None,
    ) -> None:
        if not isinstance(sources, Mapping) or not all(isinstance(name, str) for name in sources):
            raise ArgumentTypeError("sources must map names to datasets, such as {'web': 'tokens/web'}")
        if not sources:
            raise ArgumentError("sources is empty. Name at least one dataset.")
        names = list(sources)
        phases, order = ([], 2) if weights is None else (_phases(names, weights), 1)
        self._inside = inside = Sources([source_of(data) for data in sources.values()], names, phases, order)
        by_vocabulary = {source.layout.vocabulary: name for name, source in zip(names, inside.sources, strict=True)}
        by_vocabulary.pop(None, None)
        if len(by_vocabulary) > 1:
            one, other, *_ = by_vocabulary.values()
            raise ArgumentError(
                f"the sources {one!r} and {other!r} were made with different tokenizers, so the same id would stand "
                "for different text. Pretokenize one of them again, with the other's tokenizer."
            )
        _warn_of_differences({name: source.layout for name, source in zip(names, inside.sources, strict=True)})

    @classmethod
    def from_file(cls, path: arguments.PathLike, *, config: Config | arguments.PathLike | None = None) -> Self:
        """Load a mixture from a TOML file such as this one. docs/packing.md lists all keys.

            [sources.web]
            path = "tokens/web"  # relative to the file
            weight = 0.7

            [sources.code]
            path = "tokens/code"
            weight = 0.3

        The sources are opened with `config`.
        """
        found = recipe.read(path)
        sources = {}
        for name, entry in found.sources.items():
            try:
                sources[name] = open_dataset(entry.path, **{"config": config, **entry.options})
            except PlastError as error:
                error.args = (f"sources.{name} in {found.file}: {error}",)
                raise
        mixture = cls(sources, dict.fromkeys(sources, 1))
        phases = found.phases([data.num_tokens for data in sources.values()])
        mixture._inside = mixture._inside._replace(phases=phases, order=2, phases_in_tokens=True)
        mixture._budget = found.budget
        return mixture

    @property
    def has_weights(self) -> bool:
        """If so it is endless, and otherwise it has epochs."""
        return bool(self._inside.phases)

    def plan(self, tokens: int | str | None = None, seq_len: int = 2048) -> dict[str, dict[str, Any]]:
        """Work out what a run takes from each source, as `{name: {"share": ..., "tokens": ..., "epochs": ...}}`.

        Args:
            tokens: The length of the run, such as "2T". By default it is the `tokens` of the mixture's file, or else
                the size of all sources together.
            seq_len: The run's context length. The result assumes that rows have no padding.
        """
        inside, seq_len = self._inside, arguments.integer("seq_len", seq_len, 1)
        sizes = [source.num_tokens for source in inside.sources]
        tokens = arguments.tokens("tokens", self._budget or sum(sizes) if tokens is None else tokens, seq_len)
        if inside.phases:
            blend = Blend(inside.names, [inside.recipe(seq_len, seq_len)], {}, inside.order, seed=0, lanes=None)
            used = [rows * seq_len for rows in blend.drawn(tokens // seq_len)[0].tolist()]
        else:
            used = [tokens * size // sum(sizes) for size in sizes]
        return {
            name: {"share": own / max(1, sum(used)), "tokens": own, "epochs": own / max(1, size)}
            for name, own, size in zip(inside.names, used, sizes, strict=True)
        }

    def __repr__(self) -> str:
        return f"<Mixture of {len(self._inside.names)} source(s): {', '.join(map(repr, self._inside.names))}>"


def sources_of(data: Any, config: Config | None = None, storage_options: StorageOptions | None = None) -> Sources:
    """The inside of a `Mixture`, of a `Dataset`, of a mixture's file, or of whatever `open_dataset` takes."""
    if is_recipe(data):
        data = Mixture.from_file(data, config=config)
    return data._inside if isinstance(data, Mixture) else Sources([source_of(data, config, storage_options)], [], [])


def _warn_of_differences(layouts: Mapping[str, Layout]) -> None:
    """Compare the sources' tokenizers, BOS and EOS. Of another tool's shards, at most the EOS is known."""

    def warn(values: Mapping[str, Any], problem: str) -> None:
        if len(by_value := {value: name for name, value in values.items()}) > 1:
            (one, first), (other, second), *_ = by_value.items()
            message = f"the sources {first!r} and {second!r} {problem.format(one, other)}"
            warnings.warn(f"{message}. Unless you mean that, pretokenize one of them again.", RuntimeWarning, 4)

    ours = {name: layout for name, layout in layouts.items() if layout.tokenizer and layout.tokenizer.get("sha256")}
    records = {name: layout.tokenizer or {} for name, layout in ours.items()}
    if all("awkward_xxh3" in record for record in records.values()):
        problem = "have one vocabulary, but their tokenizers, or the versions of tokenizers, encode differently"
        warn({name: record["awkward_xxh3"] for name, record in records.items()}, problem)
    else:  # release 0.1.0 has recorded only the file
        problem = "have one vocabulary in different tokenizer.json files, which may encode differently"
        warn({name: record["sha256"] for name, record in records.items()}, problem)
    # Conversations record no BOS or EOS, because their chat template writes its own.
    texts = {name: layout for name, layout in ours.items() if not layout.masks}
    warn({name: layout.bos for name, layout in texts.items()}, "begin their documents differently (BOS {} and {})")
    ends = {name: layout.eos for name, layout in layouts.items() if name in texts or layout.eos is not None}
    warn(ends, "end their documents differently (EOS {} and {})")


def _phases(names: list[str], weights: Any) -> list[tuple[int, list[Fraction]]]:
    schedule = [(0, weights)] if isinstance(weights, Mapping) else weights
    if not (
        isinstance(schedule, list | tuple)
        and all(isinstance(item, list | tuple) and len(item) == 2 and isinstance(item[1], Mapping) for item in schedule)
    ):
        raise ArgumentTypeError(
            "weights must map the sources' names to numbers, or be a list of (first_position, weights) pairs"
        )
    starts = [arguments.integer("a first_position in weights", start) for start, _ in schedule]
    if starts[:1] != [0] or any(later <= earlier for earlier, later in itertools.pairwise(starts)):
        raise ArgumentError(f"the positions in a schedule of weights must start at 0 and rise, but they are {starts}")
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
