"""The saved state of a `TextStream`: where each of one rank's lanes stands, as plain JSON."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from .. import arguments
from ..errors import ArgumentError, StateError
from ..loader.state import check_version, damage, refuse
from ..order import Schedule
from ..tokenizer import Tokenizer, loading
from . import dealing
from .files import Files
from .lane import Mark
from .rows import Progress
from .walk import Place

VERSION = 1
MAX_LANES = 2**20


def _settings(files: Files, tokenizer: Tokenizer, schedule: Schedule, seq_len: int) -> dict[str, Any]:
    settings = {"seq_len": seq_len, "seed": schedule.seed, "shuffle": schedule.shuffle}
    markers = {"bos": tokenizer.bos, "eos": tokenizer.eos, "special_tokens": tokenizer.special_tokens}
    reading = {name: value for name, value in dataclasses.asdict(files.reading).items() if name != "fields"}
    return {**settings, **markers, **reading}


def save(files: Files, tokenizer: Tokenizer, schedule: Schedule, seq_len: int, progress: Progress) -> dict[str, Any]:
    """One rank's state. `marks` has a list for each lane: its number and, once it has given a row, its `Mark`."""
    marks = progress.marks(seq_len).items()
    return {
        "version": VERSION,
        "text": files.fingerprint,
        "files": len(files.paths),
        "bytes": files.stored_bytes,
        "tokenizer": tokenizer.fingerprint,
        "awkward_xxh3": tokenizer.awkward_xxh3,
        "declarations": tokenizer.undeclared is not None,
        **_settings(files, tokenizer, schedule, seq_len),
        "lanes": schedule.lanes,
        "position": progress.position,
        "marks": [[lane, *mark.place, *mark[1:]] if mark else [lane] for lane, mark in marks],
    }


def tokenizer_for(given: Any, tokenizer: Tokenizer) -> Tokenizer:
    """The tokenizer with which a state goes on.

    Release 0.1.0 ignored what the files beside a `tokenizer.json` declare. A stream that began so keeps ignoring them.
    """
    first = given[0] if isinstance(given, list | tuple) and given else given
    if not isinstance(first, Mapping) or first.get("declarations"):
        return tokenizer
    plain = loading.without_declarations(tokenizer)
    return plain if plain.fingerprint == first.get("tokenizer") and plain.dtype() == tokenizer.dtype() else tokenizer


def load(given: Any, files: Files, tokenizer: Tokenizer, schedule: Schedule, seq_len: int) -> tuple[Schedule, Progress]:
    """Restore this rank's lanes from its own state, or from a list of the states of several ranks."""
    states = given if isinstance(given, list | tuple) and given else [given]
    marks: dict[int, Mark | None] = {}
    with damage():
        for state in states:
            _check(state, files, tokenizer, _settings(files, tokenizer, schedule, seq_len))
            lanes = arguments.integer("lanes", state["lanes"], 1, MAX_LANES)
            position = arguments.integer("position", state["position"])
            if (lanes, position) != (states[0]["lanes"], states[0]["position"]):
                raise StateError(
                    f"the states do not belong together: they are at positions {states[0]['position']} and "
                    f"{position}, with {states[0]['lanes']} and {lanes} lanes. Pass states that the ranks of one run "
                    "saved after the same step."
                )
            if not isinstance(state["marks"], list | tuple):
                raise ArgumentError("its marks have the wrong form")
            for entry in state["marks"]:
                lane, mark = _mark(entry, lanes, position)
                if marks.setdefault(lane, mark) != mark:
                    raise ArgumentError(f"lane {lane} is recorded at two different places")
    if lanes % schedule.world_size:
        raise StateError(
            f"the state has {lanes} lanes, which {schedule.world_size} ranks cannot share equally. Resume on a number "
            f"of ranks that divides {lanes}, or start without the state."
        )
    own = dealing.lanes_of(schedule.rank, schedule.world_size, lanes, schedule.batch_size)
    if missing := [lane for lane in own if lane not in marks]:
        raise StateError(
            f"the state lacks lane {missing[0]}, which rank {schedule.rank} of {schedule.world_size} reads. Each rank "
            "of a TextStream has a state of its own: pass the list of the states of all ranks."
        )
    return dataclasses.replace(schedule, lanes=lanes), Progress.at(position, {lane: marks[lane] for lane in own})


def _check(state: Any, files: Files, tokenizer: Tokenizer, settings: dict[str, Any]) -> None:
    if isinstance(state, Mapping) and "seq_len" in state and "text" not in state:  # those count versions of their own
        refuse(["it comes from token shards, not from a TextStream"])
    check_version(state, VERSION)
    state = {"special_tokens": "text", "separator": None} | state  # 0.1.0 had no choice
    differences = [
        f"{name} is {state[name]!r} in the state and {value!r} here"
        for name, value in settings.items()
        if state[name] != value
    ]
    if state["text"] != files.fingerprint:
        differences.append(
            f"it comes from other text, or a file has changed or was renamed ({state['files']} file(s) with "
            f"{state['bytes']} bytes there, {len(files.paths)} with {files.stored_bytes} here)"
        )
    if state["tokenizer"] != tokenizer.fingerprint and not any(d[:4] in ("bos ", "eos ") for d in differences):
        differences.append("it was made with another tokenizer")
    elif state.get("awkward_xxh3", tokenizer.awkward_xxh3) != tokenizer.awkward_xxh3:
        differences.append(
            "it was made with a tokenizer, or a version of tokenizers, that encodes some text differently"
        )
    refuse(differences)


def _mark(entry: Any, lanes: int, position: int) -> tuple[int, Mark | None]:
    if not isinstance(entry, list | tuple) or len(entry) not in (1, len(Place._fields) + len(Mark._fields)):
        raise ArgumentError("its marks have the wrong form")
    lane = arguments.integer("a lane", entry[0], 0, lanes - 1)
    if (len(entry) > 1) != (lane < position):
        raise ArgumentError(f"the mark of lane {lane} does not fit its position")
    if len(entry) == 1:
        return lane, None
    *place, document = (arguments.integer(f"a place of lane {lane}", number) for number in entry[1:-2])
    return lane, Mark(Place(*place), document, arguments.integer("a mark's tokens", entry[-2], 1), str(entry[-1]))
