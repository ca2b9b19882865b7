"""A loader's saved state: its place in the order, and how it got there, as plain JSON.

    epoch, position              where the next step begins, in rows of the current `seq_len` within that epoch
    data, tokens, samples, plan  what identifies the dataset (see `Size`)
    sources                      the same for a mixture: for each source also its name and the rows that it has given
    earlier_sizes                the same for each source before an append, with the first epoch that had more
    masked                       the sources whose loss masks have shaped their rows
    weights                      each set of a mixture's weights, with the window from which it held
    drawn_before_weights         what each source had given before the first of those sets
    history                      a `Leg` for each change of batch size or length, and for each jump
    history_is_whole             False if the run began under release 0.1.0, which counted no steps
    the others                   the loader's arguments that decide the order

The set of keys never changes during a run, and no value holds a dict. torch's distributed checkpoints need both.
"""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .. import arguments
from ..errors import ArgumentError, StateError
from ..order import Cursor, History, Leg, Recipe

VERSION = 2
ORDERS = 2
_REMEDY = "Pass what state_dict() returned."
LONE = ""  # the name of a dataset that is in no mixture


class Size(NamedTuple):
    """What decides the samples of one source, from an epoch on."""

    first_epoch: int
    data: str
    tokens: int
    samples: int  # windows of `max_seq_len`, if there is one
    plan: str | None


class State(NamedTuple):
    """A parsed state. Nothing in it depends on the rank."""

    is_mixture: bool
    sizes: dict[str, list[Size]]  # of each source, oldest first
    drawn: dict[str, int]  # the rows that each source of a mixture with weights has given
    seq_len: int
    first_seq_len: int
    max_seq_len: int | None
    packing: str  # "auto" if the sources differ in it
    too_long: str
    masked: list[str]  # the sources whose masks have shaped their samples
    seed: int
    shuffle: str | bool
    repeat: bool
    order: int
    block_samples: int | None
    lanes: int | None
    cursor: Cursor
    recipes: list[Recipe] | None  # None without weights. Version 1 recorded none, so its list is empty
    drawn_before: dict[str, int]  # the windows that were given before the first recipe
    history: History | None  # version 1 recorded none


_PLAIN = ("seq_len", "packing", "seed", "shuffle", "repeat", "block_samples", "lanes")
_NEW = ("first_seq_len", "max_seq_len", "order", "too_long", "masked")
_SIZE = (str, int, int, str | None)  # the types of a `Size` after its epoch


def write(state: State) -> dict[str, Any]:
    assert state.history is not None
    sizes = sorted(state.sizes.items())
    data: dict[str, Any] = {"sources": [[name, state.drawn.get(name, 0), *own[-1][1:]] for name, own in sizes]}
    return {
        "version": VERSION,
        **(data if state.is_mixture else dict(zip(Size._fields[1:], state.sizes[LONE][-1][1:], strict=True))),
        **{name: getattr(state, name) for name in (*_PLAIN, *_NEW)},
        **state.cursor._asdict(),
        "earlier_sizes": [
            [name, later.first_epoch, *size[1:]] for name, own in sizes for size, later in itertools.pairwise(own)
        ],
        "weights": [
            [start, list(names), [[first, *map(str, weights)] for first, weights in phases]]
            for start, names, phases in state.recipes or ()
        ],
        "drawn_before_weights": sorted(map(list, state.drawn_before.items())),
        "history": [list(leg) for leg in state.history.legs],
        "history_is_whole": state.history.is_whole,
    }


def read(given: Any) -> State:
    """Parse a state, and check its form. resume.py checks whether it fits the data."""
    with damage():
        check_version(given, VERSION)
        if "text" in given:
            refuse(["it comes from a TextStream"])
        is_mixture, plain = "sources" in given, {name: given[name] for name in _PLAIN}
        seq_len = arguments.integer("seq_len", given["seq_len"], 1)
        recipes: list[Recipe] | None
        if given["version"] == 1:
            given = {**given, "first_seq_len": seq_len, "max_seq_len": None, "order": 1, "earlier_sizes": []}
            given |= {"too_long": "error", "masked": []}
            recipes, drawn_before, history = [] if is_mixture else None, {}, None
        else:
            recipes = _recipes(given) or None
            drawn_before = {name: count for name, count in _table(given, "drawn_before_weights", str, int)}
            legs = _table(given, "history", int, int, int, int, int, bool)
            history = History(tuple(map(Leg._make, legs)), bool(given["history_is_whole"]))
        if is_mixture:
            sources = _table(given, "sources", str, int, *_SIZE)
        else:
            sources = _table({"data": [[LONE, 0, *map(given.__getitem__, Size._fields[1:])]]}, "data", str, int, *_SIZE)
        earlier, sizes = _table(given, "earlier_sizes", str, int, *_SIZE), {}
        for name, _, *today in sources:
            own = [entry[1:] for entry in earlier if entry[0] == name]
            firsts, identities = [0, *(entry[0] for entry in own)], [*(entry[1:] for entry in own), today]
            sizes[name] = [Size(first, *identity) for first, identity in zip(firsts, identities, strict=True)]
        if given["shuffle"] == "block":
            plain |= {name: arguments.integer(name, given[name], 1) for name in ("block_samples", "lanes")}
        state = State(
            is_mixture=is_mixture,
            sizes=sizes,
            drawn={name: rows for name, rows, *_ in sources},
            first_seq_len=arguments.integer("first_seq_len", given["first_seq_len"], 1),
            max_seq_len=given["max_seq_len"] and arguments.integer("max_seq_len", given["max_seq_len"], seq_len),
            order=arguments.integer("order", given["order"], 1, ORDERS),
            cursor=Cursor(*(arguments.integer(name, given[name]) for name in Cursor._fields)),
            too_long=given["too_long"],
            masked=_names(given, "masked"),
            recipes=recipes,
            drawn_before=drawn_before,
            history=history,
            **plain,
        )
        _check_sense(state)
        return state


def _table(given: Mapping[str, Any], key: str, *kinds: Any) -> Sequence[Any]:
    """A list of rows whose cells have these types. No number is negative."""
    rows = given[key]
    if not isinstance(rows, list | tuple) or not all(
        isinstance(row, list | tuple)
        and len(row) == len(kinds)
        and all(map(isinstance, row, kinds))
        and all(0 <= cell <= arguments.MAX_INT for cell in row if isinstance(cell, int))
        for row in rows
    ):
        raise ArgumentError(f"its {key!r} has the wrong form")
    return rows


def _names(given: Mapping[str, Any], key: str) -> list[str]:
    if not isinstance(given[key], list | tuple) or not all(isinstance(name, str) for name in given[key]):
        raise ArgumentError(f"its {key!r} has the wrong form")
    return list(given[key])


def _recipes(given: Mapping[str, Any]) -> list[Recipe]:
    """Weights are written as digits, since they may need more than 64 bits."""
    recipes = []
    for start, names, phases in _table(given, "weights", int, list | tuple, list | tuple):
        rows = _table({"weights": phases}, "weights", int, *[str] * len(names))
        if not (rows and all(weight.isdecimal() for row in rows for weight in row[1:])):
            raise ArgumentError("its 'weights' has the wrong form")
        recipes.append(Recipe(start, list(names), [(first, list(map(int, weights))) for first, *weights in rows]))
    return recipes


def _check_sense(state: State) -> None:
    def rise(numbers: Sequence[int]) -> bool:
        return bool(numbers) and numbers[0] == 0 and all(a < b for a, b in itertools.pairwise(numbers))

    window = state.max_seq_len or state.seq_len
    legs = state.history.legs if state.history else [Leg(0, 0, 0, 1, 1, True)]
    if window % state.seq_len or window % state.first_seq_len:
        raise ArgumentError("its seq_len or first_seq_len does not divide its max_seq_len")
    if not rise([leg.step for leg in legs]) or not all(leg.global_batch and leg.parts for leg in legs):
        raise ArgumentError("its history is out of order")
    if not all(
        rise([size.first_epoch for size in own]) and all(s.samples for s in own) for own in state.sizes.values()
    ):
        raise ArgumentError("its sizes are out of order")
    if state.recipes is not None and sum(state.drawn.values()) != state.cursor.position:
        raise ArgumentError("the counts of its sources do not add up to its position")
    for _, names, phases in state.recipes or ():
        if not (names and all(name in list(state.sizes) for name in names) and rise([first for first, _ in phases])):
            raise ArgumentError("its weights do not fit its sources")


def check_version(state: Any, version: int) -> None:
    if not isinstance(state, Mapping) or "version" not in state:
        raise StateError(f"this is not a loader's state. {_REMEDY}")
    if arguments.integer("version", state["version"], 1) > version:
        raise StateError(
            f"the state has version {state['version']}, and this release reads up to {version}. Upgrade plast_uring."
        )


@contextlib.contextmanager
def damage() -> Iterator[None]:
    """Report a missing or wrong entry of a state."""
    try:
        yield
    except KeyError as error:
        raise StateError(f"the state is damaged: it lacks {error}. {_REMEDY}") from None
    except ArgumentError as error:
        raise StateError(f"the state is damaged: {error}. {_REMEDY}") from None


def refuse(differences: list[str]) -> None:
    if differences:
        raise misfit(differences)


def misfit(differences: list[str], remedy: str | None = None) -> StateError:
    remedy = remedy or "Make the loader as it was when the state was saved, or start without the state."
    return StateError(f"the state does not fit this loader: {'; '.join(differences)}. {remedy}")
