"""A loader's place in its order, as plain JSON."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .. import arguments
from ..errors import ArgumentError, StateError
from ..order import Cursor, Schedule

VERSION = 1
_REMEDY = "Pass what state_dict() returned."


class SourceIdentity(NamedTuple):
    """What decides the samples of one dataset."""

    data: str
    tokens: int
    samples: int
    plan: str | None


class Identity(NamedTuple):
    """What decides the samples of a run."""

    seq_len: int
    packing: str
    sources: Sequence[SourceIdentity]
    names: Sequence[str]  # of a mixture's sources


def save(cursor: Cursor, schedule: Schedule, identity: Identity) -> dict[str, Any]:
    """Nothing here depends on the rank."""
    block = schedule.shuffle == "block"
    data = identity.sources[0]._asdict()
    if identity.names:
        # Lists, because torch's distributed checkpoints would want the keys of a dict to stay the same.
        entries = zip(identity.names, schedule.drawn(cursor.position), identity.sources, strict=True)
        data = {"sources": sorted([name, drawn, *source] for name, drawn, source in entries)}
    return {
        "version": VERSION,
        **data,
        "seq_len": identity.seq_len,
        "packing": identity.packing,
        "seed": schedule.seed,
        "shuffle": schedule.shuffle,
        "repeat": schedule.repeat,
        "block_samples": schedule.block_samples if block else None,
        "lanes": schedule.lanes if block else None,
        "epoch": cursor.epoch,
        "position": cursor.position,
    }


def load(state: Any, schedule: Schedule, identity: Identity, *, any_shuffle: bool) -> tuple[Cursor, Schedule]:
    """Check a state against this loader, and return the place and the order that it stands for."""
    with damage():
        check_version(state, VERSION)
        if "text" in state:
            refuse(["it comes from a TextStream"])
        if any_shuffle and state["shuffle"] in ("full", "block"):
            schedule = dataclasses.replace(schedule, shuffle=state["shuffle"])
        if ("sources" in state) != bool(identity.names):
            refuse([f"it comes from {'a mixture' if 'sources' in state else 'a single dataset'}"])
        own = save(Cursor(0, 0), schedule, identity)
        settings = [
            f"{name} is {state[name]!r} in the state and {own[name]!r} here"
            for name in ("seq_len", "seed", "shuffle", "packing", "repeat")
            if state[name] != own[name]
        ]
        if identity.names:
            cursor = Cursor(0, arguments.integer("position", state["position"]))
            drawn = _drawn(state["sources"], identity, settings, cursor.position)
            schedule = schedule.going_on_from(cursor.position, drawn)
        else:
            saved = SourceIdentity(*(state[key] for key in SourceIdentity._fields))
            _compare(saved, identity.sources[0], "it", settings)
            position = arguments.integer("position", state["position"], 0, schedule.num_samples - schedule.repeat)
            cursor = Cursor(arguments.integer("epoch", state["epoch"]), position)
        if schedule.shuffle == "block":
            block_samples, lanes = (arguments.integer(name, state[name], 1) for name in ("block_samples", "lanes"))
            schedule = dataclasses.replace(schedule, block_samples=block_samples, lanes=lanes)
        return cursor, schedule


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


def _drawn(entries: Any, identity: Identity, settings: list[str], position: int) -> list[int]:
    """The rows that each of this mixture's sources has given. A new one has given none."""
    drawn, own = dict.fromkeys(identity.names, 0), dict(zip(identity.names, identity.sources, strict=True))
    if not isinstance(entries, list | tuple) or not all(
        isinstance(entry, list | tuple) and len(entry) == 2 + len(SourceIdentity._fields) and isinstance(entry[0], str)
        for entry in entries
    ):
        raise ArgumentError("its sources have the wrong form")
    for name, rows, *source in entries:
        if name not in own:
            raise StateError(
                f"the state has the source {name!r}, and this mixture has not. A source keeps its name for a whole "
                "run; to stop using it, give it the weight 0."
            )
        _compare(SourceIdentity(*source), own[name], f"its source {name!r}", settings)
        drawn[name] = arguments.integer(f"the count of {name!r}", rows)
    refuse(settings)
    if sum(drawn.values()) != position:
        raise ArgumentError("the counts of its sources do not add up to its position")
    return list(drawn.values())


def _compare(saved: SourceIdentity, own: SourceIdentity, subject: str, settings: list[str]) -> None:
    if saved.data != own.data:
        refuse([*settings, f"{subject} comes from other data ({saved.tokens} tokens there, {own.tokens} here)"])
    refuse(settings)
    if saved.plan != own.plan:
        refuse([f"{subject} has the same tokens in other documents: the index or eos has changed"])
    if saved.samples != own.samples:
        counts = f"{subject} had {saved.samples} samples and this output makes {own.samples}"
        refuse([f"{counts}, because a sample with targets takes one token more"])


def refuse(differences: list[str]) -> None:
    if differences:
        raise StateError(
            f"the state does not fit this loader: {'; '.join(differences)}. "
            "Make the loader as it was when the state was saved, or start without the state."
        )
