"""Runs that are killed, and resumed with more data, other weights, lengths and ranks, against oracle.py."""

import collections
import functools
import itertools
import json
from typing import Any, NamedTuple

import numpy as np
import oracle
import pytest
from effort import EFFORT, cases
from helpers import counting_documents, take, write_documents
from hypothesis import event, given, note, settings
from hypothesis import strategies as st

import plast_uring as pu

NAMES = ["web", "code", "Math"]
SHARDS = 4
WINDOW = 8  # max_seq_len
FIELDS = ["inputs", "targets", "source_ids", "sample_ids"]


class Data(NamedTuple):
    dataset: Any
    documents: tuple[tuple[int, ...], ...]
    held_out: frozenset[int] = frozenset()  # the ids of its validation part


def one_of(*values):
    return st.sampled_from(values)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """For each name, its dataset before and after each append. No id occurs twice."""
    folder, rng, found = tmp_path_factory.mktemp("runs"), np.random.default_rng(0), {}
    for number, name in enumerate(NAMES):
        cuts = np.cumsum([30 - 8 * number, *rng.integers(1, 6, SHARDS - 1)]).tolist()
        documents = tuple(map(tuple, counting_documents(rng.integers(1, 12, cuts[-1]), first=1 + 1000 * number)))
        found[name] = [
            Data(write_documents(folder / f"{name}{n}", documents[:stop], cuts[:n]), documents[:stop])
            for n, stop in enumerate(cuts)
        ]
    return found


def documents_of(dataset):
    return tuple(tuple(dataset.document(i).tolist()) for i in range(dataset.num_documents))


@pytest.fixture(scope="module")
def training(corpus):
    """Likewise the training part of a seeded split."""

    def part(whole):
        train, validation = whole.dataset.split(6, 1, seed=5)
        return Data(train, documents_of(train), frozenset(itertools.chain(*documents_of(validation))))

    return {name: list(map(part, editions)) for name, editions in corpus.items()}


@functools.lru_cache(256)
def rows_of(documents, seq_len, packing, short_row):
    return oracle.rows_of(list(map(list, documents)), seq_len, packing, True, short_row)


def draw_schedule(draw, names):
    weights = st.lists(st.integers(0, 7), min_size=len(names), max_size=len(names)).filter(any)
    starts = [0, *sorted(draw(st.sets(st.integers(1, 120), max_size=2)))]
    return [(start, dict(zip(names, draw(weights), strict=True))) for start in starts]


@pytest.mark.parametrize("kind", ["dataset", "no weights", "weights"])
@pytest.mark.filterwarnings("ignore:.*(order=2|sizes that fit):RuntimeWarning")
@pytest.mark.timeout(180 * EFFORT)
@settings(max_examples=cases(25, quick=12), derandomize=EFFORT == 1, print_blob=True)
@given(data=st.data())
def test_any_chain_of_changes_gives_the_oracles_batches(corpus, training, kind, data):
    draw = data.draw
    corpus = training if draw(st.booleans(), label="split") else corpus
    held_out = {token for editions in corpus.values() for own in editions for token in own.held_out}
    packing = draw(one_of("concat", "concat", "concat", "best_fit", "pad"), label="packing")
    lengthens = packing == "concat" and draw(one_of(True, True, False), label="max_seq_len")
    repeat, drop_last = (True, True) if kind == "weights" else draw(one_of((False, True), (False, False), (True, True)))
    run = {"order": draw(one_of(2, 1), label="order"), "repeat": repeat, "drop_last": drop_last}
    run |= {"shuffle": draw(one_of("block", "full", False), label="shuffle"), "seed": draw(st.integers(0, 2**64 - 1))}
    run |= {name: draw(st.integers(1, 5)) if run["shuffle"] == "block" else None for name in ("block_samples", "lanes")}
    fields = FIELDS + draw(one_of([], ["position_ids"]), label="documents")
    short_row = packing == "concat" and run["order"] == 2 and not drop_last
    expected, names = oracle.Run(**run), NAMES[: 1 if kind == "dataset" else draw(st.integers(2, 3))]
    appends, seen, taken = dict.fromkeys(NAMES, 0), collections.defaultdict(list), []
    state = schedule = first_seq_len = None

    for _ in range(draw(st.integers(2, 5), label="legs")):
        if state and kind == "weights" and draw(one_of(False, False, True), label="a source joins"):
            names, schedule = NAMES, None
        if kind == "weights" and (schedule is None or draw(st.booleans(), label="other weights")):
            schedule = draw_schedule(draw, names)
        for name in names if state else ():
            appends[name] = min(SHARDS - 1, appends[name] + draw(one_of(0, 1, 2), label=f"appended to {name}"))
        today = {name: corpus[name][appends[name]] for name in names}
        left_out = draw(one_of([], [], [0], [1, 2, 9]), label="without")
        gone = [token for number in left_out for token in today["web"].documents[number]]
        datasets = {name: own.dataset.without(left_out * (name == "web")) for name, own in today.items()}
        source = datasets["web"] if kind == "dataset" else pu.Mixture(datasets, schedule)
        seq_len = draw(one_of(2, 4, 8), label="seq_len") if lengthens else WINDOW
        first_seq_len, parts = first_seq_len or seq_len, WINDOW // seq_len
        world_size, batch_size = draw(st.integers(1, 3), label="ranks"), draw(st.integers(1, 4), label="batch_size")
        options = run | {"seq_len": seq_len, "batch_size": batch_size, "world_size": world_size, "packing": packing}
        options |= {"max_seq_len": WINDOW if lengthens else None, "output": fields, "pad_id": 0}
        if state and draw(st.booleans(), label="the state settles the order"):
            options |= {"order": None, "max_seq_len": None, "lanes": None, "block_samples": None}

        windows = {name: len(rows_of(own.documents, WINDOW, packing, short_row)) for name, own in today.items()}
        phases = schedule and [(-(-start * first_seq_len // WINDOW), weights) for start, weights in schedule]
        expected.resume(today, windows, parts, phases)
        before, skipped, after = draw(
            st.tuples(one_of(3, 0, 1, 14), one_of(0, 0, 1, 9), one_of(2, 0, 25)), label="steps"
        )
        steps = [expected.step(batch_size * world_size) for _ in range(before + skipped + after)]
        expected.pass_over(itertools.chain(*steps[before : before + skipped]))
        del steps[before : before + skipped]

        states, got = set(), []
        for rank in range(world_size):
            note(f"rank {rank} from {state}")
            with pu.Loader(source, rank=rank, backend="mmap", config=pu.Config(ring_size="96KiB"), **options) as loader:
                if state:
                    loader.load_state_dict(json.loads(state))
                got.append(take(loader, before))
                loader.skip(skipped)
                got[-1] += take(loader, after)
                states.add(json.dumps(loader.state_dict()))
                assert loader.position == expected.rows_passed * seq_len // first_seq_len
                take(loader, draw(one_of(0, 2)))  # steps that the kill takes back
        (state,) = states

        for step, batches in zip(steps, zip(*got, strict=True), strict=True):
            ids, rows = [], []
            for window, part in (row or (None, 0) for row in step):
                own = rows_of(window.data.documents, seq_len, packing, short_row) if window else []
                is_real = window and (sample := window.number * parts + part) < len(own)
                ids.append((names.index(window.name), sample) if is_real else (-1, -1))
                rows.append(own[sample] if is_real else None)
            masks = "position_ids" in fields
            wanted = oracle.batch_of(rows, seq_len, packed=packing != "concat", mask=masks, pad_id=0)
            wanted["source_ids"], wanted["sample_ids"] = map(list, zip(*ids, strict=True))
            batch = {name: np.concatenate([own[name] for own in batches]).tolist() for name in fields}
            taken.append([[token for token in row if token] for row in wanted["inputs"]])
            is_gone = np.isin(wanted["inputs"], gone)
            wanted["targets"] = np.where(is_gone | np.isin(wanted["targets"], gone), -100, wanted["targets"]).tolist()
            wanted["inputs"] = np.where(is_gone, 0, wanted["inputs"]).tolist()
            assert batch == {name: wanted[name] for name in fields}
            assert held_out.isdisjoint(itertools.chain(*batch["inputs"], *batch["targets"]))
            for row, tokens in zip(step, taken[-1], strict=True):
                if row:
                    seen[row[0][:3]] += tokens

    def tokens_in(window, start=0, stop=1):
        pieces = rows_of(window.data.documents, WINDOW, packing, short_row)[window.number][0]
        return list(itertools.chain(*pieces))[round(start * WINDOW) : round(stop * WINDOW)]

    for window, start, stop in expected.passed_over:
        seen[window[:3]] += tokens_in(window, start, stop)
    for (name, epoch, own), tokens in seen.items():
        assert len(set(tokens)) == len(tokens), "a token came twice in an epoch"
        if expected.has_finished(name, epoch):
            count = len(rows_of(own.documents, WINDOW, packing, short_row))
            assert set(tokens) == {t for i in range(count) for t in tokens_in(oracle.Window(name, epoch, own, i))}
            event("an epoch of grown data" if own is not corpus[name][0] else "an epoch")

    inspector = pu.Inspector(source if kind == "dataset" else pu.Mixture(datasets))
    for number in draw(st.sets(st.integers(0, len(taken) - 1), max_size=2), label="inspected") if taken else ():
        rows = inspector.step(number, state=json.loads(state))["rows"]
        shown = [[token for piece in row["pieces"] for token in piece["ids"]] for row in rows]
        assert [row[: -1 if packing == "concat" else None] for row in shown] == taken[number]
