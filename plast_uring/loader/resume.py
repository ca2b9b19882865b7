"""Resuming from a state: compare it with today's data and arguments, and take in the changes that are allowed."""

import dataclasses
from collections.abc import Sequence

from .. import arguments
from ..dataset import Source
from ..errors import ArgumentError, StateError
from ..order import Cursor, Edition, History, MixedSchedule, Schedule
from . import state
from .samples import PACKINGS
from .settings import Settings
from .state import Size, State, refuse
from .steps import START, Steps, edition_of, keeps_short_rows, mixed, samples_for


def packed_as(steps: Steps, saved: State) -> Steps:
    """For packing="auto": switch to the state's packing, unless "auto" already gives the same rows."""
    _compare_kind(steps, saved)
    settings = dataclasses.replace(steps.settings, packing="auto")
    if saved.packing in PACKINGS and not _packs_alike(steps, settings, saved):
        settings = dataclasses.replace(settings, packing=saved.packing)
    try:
        return steps if settings.packing == steps.settings.packing else Steps.of(steps.data, settings)
    except ArgumentError as error:
        raise state.misfit(
            [f"packing is {saved.packing!r} in the state"], f"That packing does not work here: {error}"
        ) from None


def _packs_alike(steps: Steps, settings: Settings, saved: State) -> bool:
    named = zip(steps.schedule.names, steps.data.sources, strict=True)
    own = {settings.packing_for(source.layout.masks) for name, source in named if name in saved.sizes}
    return saved.packing == settings.packing or own == {saved.packing}


def resumed(steps: Steps, saved: State, *, same_weights: bool = False, spread: int = 0) -> tuple[Steps, Cursor]:
    """The steps with which a run goes on from a state, and the cursor at which it goes on.

    With `same_weights`, the weights in the state are kept, and today's are ignored. `spread` is for a DataLoader's
    workers: each loads a state of its own, up to that many steps from this one, and all must arrive at the same order.
    """
    data, settings = steps.data, steps.settings
    _compare_kind(steps, saved)
    window = saved.max_seq_len or saved.seq_len
    differences = _differences(steps, saved, window)
    if spread and saved.seq_len != settings.seq_len:
        differences.append("seq_len cannot change when a DataLoader has workers")
    sizes = [saved.sizes.get(name, []) for name in steps.schedule.names]
    found = [[_recognised(steps, source, size, differences) for size in own] for source, own in enumerate(sizes)]
    refuse(differences)

    order, sources = settings.order or saved.order, list(data.sources)
    sources += [own for editions in found for own in editions if own not in data.sources]
    samples = steps.samples
    if (
        sources != list(samples.sources)
        or len({keeps_short_rows(data, settings, own) for own in (order, steps.order)}) > 1
    ):
        samples = samples_for(sources, data, settings, steps.output, order)
    parts, editions = window // settings.seq_len, []
    for source, (own, known) in enumerate(zip(sizes, found, strict=True)):
        numbers = [source if one is sources[source] else sources.index(one) for one in known]
        editions.append([edition_of(samples, n, parts, size.first_epoch) for n, size in zip(numbers, own, strict=True)])
        for size, edition in zip(own, editions[-1], strict=True):
            _compare_samples(size, edition, samples.plans[edition.number], _subject(steps, source))
    today = [edition_of(samples, source, parts, 0) for source in range(len(sizes))]

    schedule = dataclasses.replace(
        settings.schedule(saved.shuffle, saved.block_samples or steps.schedule.block_samples, repeat=saved.repeat),
        lanes=saved.lanes or steps.schedule.lanes,
        editions=[own or [new] for own, new in zip(editions, today, strict=True)],
        names=steps.schedule.names,
        parts=parts,
    )
    saved_parts, reweighted_at = window // saved.seq_len, 0
    if data.phases:
        schedule, cursor = _reweighted(steps, saved, schedule, order, same_weights)
        reweighted_at = min(cursor.position, schedule.blend.recipes[-1].start * parts)
    else:
        with state.damage():
            rows = schedule.epochs.size(saved.cursor.epoch) // parts * saved_parts
            arguments.integer("position", saved.cursor.position, 0, rows - saved.repeat)
        cursor = schedule.recut(saved.cursor, saved_parts)
    schedule = _grown(schedule, cursor, today, spread)

    if saved.history is None:
        history = History.begun(schedule, cursor, is_whole=cursor == START)
    else:
        history = saved.history.going_on(schedule, saved.history.step_at(schedule, saved.cursor), cursor)
    steps = Steps(
        *(data, settings, steps.output, samples, schedule, order),
        first_seq_len=saved.first_seq_len,
        max_seq_len=saved.max_seq_len or settings.max_seq_len,
        history=history,
        is_resumed=True,
        reweighted_at=reweighted_at,
    )
    steps.check_size()
    steps.check_padding(cursor)
    return steps, cursor


def _compare_kind(steps: Steps, saved: State) -> None:
    if saved.is_mixture != bool(steps.names):
        refuse([f"it comes from {'a mixture' if saved.is_mixture else 'a single dataset'}"])
    if (saved.recipes is not None) != bool(steps.data.phases):
        refuse([f"it comes from a mixture {'without' if saved.recipes is None else 'with'} weights"])
    for name in sorted(saved.sizes.keys() - set(steps.schedule.names)):
        raise StateError(
            f"the state has the source {name!r}, but this mixture does not. A source cannot be renamed or removed "
            "during a run. To stop using it, give it the weight 0."
        )
    for source, name in enumerate(steps.schedule.names):
        if name in saved.sizes and (name in saved.masked) != (name in steps.masked):
            if name in saved.masked:
                subject = _subject(steps, source)
                refuse([f"{subject} had loss masks, but the data here has none or is opened with mask=None"])
            raise state.misfit(
                [
                    f"{_subject(steps, source)} had no loss masks, but the data here has some (release 0.1.0 ignored "
                    "masks)"
                ],
                "To go on as before, open the data with mask=None. To apply the masks, start without the state.",
            )
    if saved.recipes is None:
        refuse(
            [
                f"it lacks {name!r}, and only a mixture with weights can gain sources during a run"
                for name in steps.names
                if name not in saved.sizes
            ]
        )


def _differences(steps: Steps, saved: State, window: int) -> list[str]:
    settings = steps.settings
    own: dict[str, object] = {"seed": settings.seed, "repeat": steps.schedule.repeat}
    if not _packs_alike(steps, settings, saved):
        own["packing"] = steps.packing
    if settings.shuffle is not True or saved.shuffle not in ("full", "block"):
        own["shuffle"] = steps.schedule.shuffle
    if settings.order and steps.data.phases:  # without weights, the orders differ only in their samples
        own["order"] = settings.order
    if settings.max_seq_len not in (None, window):
        own["max_seq_len"] = settings.max_seq_len
    differences = [
        f"{name} is {getattr(saved, name)!r} in the state and {value!r} here"
        for name, value in own.items()
        if getattr(saved, name) != value
    ]
    longest = saved.max_seq_len or settings.max_seq_len
    if saved.seq_len != settings.seq_len and (longest is None or longest % settings.seq_len):
        rule = (
            f"must divide max_seq_len, {longest}" if longest else "can change only in a run that began with max_seq_len"
        )
        differences.append(f"seq_len is {saved.seq_len} in the state and {settings.seq_len} here, and {rule}")
    return differences


def _subject(steps: Steps, source: int) -> str:
    return f"its source {steps.names[source]!r}" if steps.names else "it"


def _recognised(steps: Steps, source: int, size: Size, differences: list[str]) -> Source:
    """Find the source that a state's `size` describes: today's, or today's as it was before an append."""
    today, held = steps.data.sources[source], [steps.samples.sources[e.number] for e in steps.schedule.editions[source]]
    for own in [today, *held]:
        if own.fingerprint == size.data:
            return own
    other = f"{_subject(steps, source)} comes from other data ({size.tokens} tokens there, {today.num_tokens} here)"
    try:
        earlier = today.before_append(size.tokens)
    except StateError as error:
        raise state.misfit([*differences, other], str(error)) from None
    for own in earlier:
        if own.fingerprint == size.data:
            return own
    raise state.misfit([*differences, other])


def _compare_samples(size: Size, edition: Edition, plan: str | None, subject: str) -> None:
    if size.plan != plan:
        refuse(
            [
                f"{subject} has the same tokens, but they are packed into other rows here, because the index of "
                "documents, eos, bos or too_long has changed"
            ]
        )
    if size.samples != edition.windows:
        refuse(
            [
                f"{subject} had {size.samples} samples and this loader makes {edition.windows}. Either only one of "
                "the two outputs has targets, for which a sample takes one token more, or only one of the two "
                "loaders has order=2 with drop_last=False, which keeps the last, short row"
            ]
        )


def _reweighted(
    steps: Steps, saved: State, schedule: Schedule, order: int, same_weights: bool
) -> tuple[MixedSchedule, Cursor]:
    """Apply today's weights from the first window that is not yet begun. Each source goes on where it stopped."""
    window = saved.max_seq_len or saved.seq_len
    recipe, recipes, before = steps.data.recipe(saved.first_seq_len, window), saved.recipes, saved.drawn_before
    if not recipes:  # only the counts tell whether today's weights held from the start
        recipes, position = [recipe], saved.cursor.position
        drawn = mixed(schedule, recipes, {}, order).blend.drawn(position).sum(axis=0).tolist()
        if drawn != [saved.drawn.get(name, 0) for name in steps.names]:
            recipes, before = [recipe._replace(start=position)], saved.drawn
    own = mixed(schedule, recipes, before, order)
    cursor = own.recut(Cursor(0, saved.cursor.position), window // saved.seq_len)
    if not same_weights and recipe[1:] != recipes[-1][1:]:
        start = own.windows_begun(cursor)
        own = mixed(schedule, [*(r for r in recipes if r.start < start), recipe._replace(start=start)], before, order)
    return own, cursor


def _grown(schedule: Schedule, cursor: Cursor, today: Sequence[Edition], spread: int) -> Schedule:
    """Add an edition for each source that has grown. It takes effect with that source's next epoch."""
    editions, begun = list(schedule.editions), schedule.epochs_begun(cursor)
    total, rows = schedule.epochs.total(cursor), spread * schedule.global_batch
    for source, (own, new) in enumerate(zip(schedule.editions, today, strict=True)):
        if own[-1].number != new.number:
            editions[source] = [
                *(e for e in own if e.first_epoch < begun[source]),
                new._replace(first_epoch=begun[source]),
            ]
            ends = (max(schedule.known_from, total - rows), total + rows)
            if spread and len({schedule.epochs_begun(schedule.at(end))[source] for end in ends}) > 1:
                raise StateError(
                    "the data has grown, and the state lies so near the end of an epoch that a DataLoader's workers "
                    "could disagree on which epoch is in progress. Resume from another checkpoint."
                )
    return dataclasses.replace(schedule, editions=editions)
