"""Growing, jumping, lengthening and evaluating, one at a time. test_any_run.py chains them."""

import json

import numpy as np
import pytest
from helpers import (
    counting_documents,
    id_loader,
    ids,
    needs,
    pretokenize,
    raises,
    take,
    write_bare,
    write_documents,
    write_jsonl,
)

import plast_uring as pu

IN_VERSION_1 = {"data", "tokens", "samples", "plan", "sources", "seq_len", "packing", "seed", "shuffle", "repeat"}
IN_VERSION_1 |= {"block_samples", "lanes", "epoch", "position"}


def as_version_1(state):
    return {key: value for key, value in state.items() if key in IN_VERSION_1} | {"version": 1}


def resumed(data, state, **options):
    loader = id_loader(data, **options)
    loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


def shown(data, loader, step, **options):
    rows = pu.Inspector(data).step(step, state=loader.state_dict(), **options)["rows"]
    return [-1 if row["sample"] is None else row["sample"] for row in rows]


@pytest.fixture(scope="module")
def appended(tmp_path_factory):
    """A dataset before and after an append."""
    folder = tmp_path_factory.mktemp("appended")
    before = pretokenize(write_jsonl(folder / "a.jsonl", ["old " * n for n in range(1, 20)]), folder / "tokens")
    new = write_jsonl(folder / "b.jsonl", ["new " * n for n in range(1, 12)])
    return before, pretokenize(new, folder / "tokens", append=True)


@pytest.mark.parametrize("packing", ["concat", "best_fit"])
def test_a_state_of_version_1_loads_after_an_append(appended, packing):
    options = {"packing": packing, "batch_size": 1}
    old, new = (id_loader(data, **options) for data in appended)
    take(old, 7)
    grown = resumed(appended[1], as_version_1(old.state_dict()), **options)
    assert len(grown) == len(old) < len(new) and ids(grown) == ids(old)
    new.set_epoch(1)
    assert len(grown) == len(new) and ids(grown) == ids(new) and grown.position == len(old) + len(new)
    with raises(ValueError, "other data"):
        resumed(appended[0], grown.state_dict(), **options)


@pytest.mark.parametrize("options", [{}, {"copy": False, "dtype": "stored"}], ids=str)
def test_bare_shards_grow_in_stored_order(tmp_path, options):
    tokens, options = np.arange(305, dtype="u2"), options | {"output": "tokens", "shuffle": False, "repeat": True}
    old = id_loader(write_bare(tmp_path / "old", tokens[:205], [100]), **options)
    take(old, 2)
    grown = resumed(write_bare(tmp_path / "new", tokens, [100, 205]), old.state_dict(), **options)
    assert np.ravel(take(grown, 12)).tolist() == [*range(80, 200), *range(300), *range(60)]
    with raises(ValueError, "other data"):
        resumed(write_bare(tmp_path / "other", tokens[::-1], [100, 205]), old.state_dict(), **options)


def test_a_split_that_has_moved_is_refused(appended):
    state = id_loader(appended[0].split(9, 1)[0]).state_dict()
    with raises(ValueError, "now selects other documents", "seed=0"):
        resumed(appended[1].split(9, 1)[0], state)


@pytest.mark.parametrize("ending", [{}, {"drop_last": False}, {"repeat": True}], ids=str)
@pytest.mark.parametrize("steps", [0, 5, 142, 143, 300])
def test_a_position_leads_other_ranks_to_the_same_rows(counting, ending, steps):
    options = {"shuffle": "block", "block_samples": 3, "lanes": 7, **ending}
    walked, skipped = (id_loader(counting, batch_size=7, **options) for _ in range(2))
    take(walked, steps)
    skipped.skip(steps)
    others = [id_loader(counting, batch_size=1, rank=rank, world_size=7, **options) for rank in (0, 6)]
    for other in others:
        other.seek(samples=walked.position)
        assert other.position == skipped.position == walked.position
    expected = ids(take(walked, 3))
    assert ids(take(skipped, 3)) == expected
    assert np.hstack([ids(take(other, 3)) for other in others]).tolist() == [[row[0], row[6]] for row in expected]
    assert shown(counting, others[0], steps) == shown(counting, skipped, 0) == expected[0]


def test_a_position_is_not_guessed_under_block_shuffle(counting):
    loader = id_loader(counting, shuffle="block")
    with raises(ValueError, "lanes="):
        loader.seek(samples=8)
    loader.load_state_dict(loader.state_dict())
    loader.seek(samples=8)
    assert ids(take(loader, 1)) == ids([loader.batch_at(2)])
    for bad in (
        loader.seek,
        lambda: loader.seek(1, samples=4),
        lambda: loader.seek(samples=-1),
        lambda: loader.skip(-1),
    ):
        with raises(ValueError):
            bad()


def test_going_back_undoes_the_history(counting):
    loader = id_loader(counting)
    steps = ids(take(loader, 3))
    loader = resumed(counting, loader.state_dict(), batch_size=6)
    steps += ids(take(loader, 2))
    mark, early = loader.position, loader.state_dict()
    loader.skip(10)
    steps += ids(take(loader, 2))
    loader.set_epoch(2)
    steps += ids(take(loader, 1))
    assert [shown(counting, loader, step) for step in range(8)] == steps
    loader.seek(samples=mark)
    assert loader.state_dict() == early and early.keys() == id_loader(counting).state_dict().keys()


def test_a_position_under_earlier_weights_has_their_rows(counting):
    def mixture(weight):
        return pu.Mixture({"a": counting, "b": counting}, {"a": 1, "b": weight})

    before = id_loader(mixture(1))
    steps = ids(take(before, 5))
    after = resumed(mixture(9), before.state_dict())
    steps += ids(take(after, 5))
    after.seek(samples=8)
    assert ids(take(resumed(mixture(9), after.state_dict()), 8)) == ids(take(after, 8)) == steps[2:]
    with raises(IndexError, "0.1.0"):
        resumed(mixture(9), as_version_1(before.state_dict())).seek(samples=8)


def test_steps_before_a_state_of_version_1_need_their_batch_size(counting):
    old = id_loader(counting)
    steps = ids(take(old, 3))
    new = resumed(counting, as_version_1(old.state_dict()), batch_size=5)
    steps += ids(take(new, 2))
    assert [shown(counting, new, step, batch_size=4) for step in range(5)] == steps
    for options, words in (({}, "batch_size"), ({"batch_size": 5}, "different batch size")):
        with raises(ValueError, words):
            shown(counting, new, 1, **options)


@pytest.mark.parametrize("shuffle", [{"shuffle": "full"}, {"shuffle": "block", "block_samples": 2}], ids=str)
def test_from_4096_to_32768_tokens(tmp_path, shuffle):
    data = write_bare(tmp_path, np.arange(2**21, dtype="u4"))
    options = {"output": "tokens", "max_seq_len": 2**15, **shuffle}
    short = id_loader(data, seq_len=2**12, batch_size=3, **options)
    batches = take(short, 21)
    long = resumed(data, short.state_dict(), seq_len=2**15, batch_size=1, **options)
    passed_over = (long.position - short.position) * 2**12
    seen = np.concatenate([batch.ravel() for batch in [*batches, *long]])
    assert np.bincount(seen).max() == 1 and len(seen) + passed_over == 2**21 == long.position * 2**12
    assert 0 < passed_over < 2**15 * (3 if shuffle["shuffle"] == "block" else 1)


def test_lengths_that_do_not_fit_are_refused(counting):
    state = id_loader(counting, max_seq_len=40).state_dict()
    for words, make in (
        ("multiple of seq_len", lambda: id_loader(counting, max_seq_len=25)),
        ("concat", lambda: id_loader(counting, max_seq_len=20, packing="pad")),
        ("Lower max_seq_len", lambda: id_loader(counting, max_seq_len=20_000)),
        ("must divide max_seq_len, 40", lambda: resumed(counting, state, seq_len=80)),
        ("max_seq_len is 40 in the state", lambda: resumed(counting, state, seq_len=20, max_seq_len=80)),
        ("began with max_seq_len", lambda: resumed(counting, id_loader(counting).state_dict(), seq_len=20)),
    ):
        with raises(ValueError, words):
            make()


@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"shuffle": "block"}, {"max_seq_len": 30}], ids=str)
def test_an_evaluation_scores_every_token_once(tmp_path, options):
    sources = {
        name: write_documents(tmp_path / name, counting_documents(lengths, first))
        for name, lengths, first in (("b", [40, 7, 58], 1), ("a", [4], 1000), ("c", [21], 2000))
    }
    options = options | {"output": ["inputs", "targets", "source_ids"], "drop_last": False, "world_size": 2}
    loaders = [id_loader(pu.Mixture(sources), rank=rank, **options) for rank in range(2)]
    for epoch in (1, 2):
        batches = [batch for loader in loaders for batch in loader]
        targets, source_ids = (np.concatenate([batch[name] for batch in batches]) for name in ("targets", "source_ids"))
        scored = [sorted(targets[(source_ids == i)[:, None] & (targets != -100)].tolist()) for i in range(3)]
        assert scored == [[*range(2, 106)], [1001, 1002, 1003], [*range(2001, 2021)]]
        assert len(batches) == 2 * len(loaders[0])
        assert loaders[0].stats()["sources"]["b"] == {"samples": 11 * epoch, "tokens": 104 * epoch, "epochs": epoch}


@pytest.mark.parametrize("options", [{}, {"copy": False, "dtype": "stored"}], ids=str)
def test_the_short_row_of_a_part_ends_with_it(tmp_path, options):
    part = write_bare(tmp_path, np.arange(1, 155, dtype="i4")).split(1, 1)[0]
    options = options | {"shuffle": False, "drop_last": False, "order": 2}
    labels = np.ravel([batch["labels"] for batch in id_loader(part, output=["labels"], **options)])
    assert labels.tolist() == [*range(1, 78), -100, -100, -100]
    with raises(ValueError, "short", "no field to mark the padding"):
        id_loader(part, output="tokens", **options)


def test_weights_are_no_evaluation(counting):
    sources = {"a": counting, "b": counting}
    with pytest.warns(RuntimeWarning, match=r"Mixture\(sources\)"):
        state = id_loader(pu.Mixture(sources, {"a": 1, "b": 1}), drop_last=False).state_dict()
    with raises(ValueError, "with weights"):
        resumed(pu.Mixture(sources), state)
    with raises(ValueError, "lacks 'b'"):
        resumed(pu.Mixture(sources), id_loader(pu.Mixture({"a": counting})).state_dict())


@pytest.mark.parametrize(
    "change",
    [
        {"history": []},
        {"history": [[0, 0, 0, 0, 1, True]]},
        {"weights": [[0, ["a"], [[0, "x"]]]]},
        {"weights": [[0, ["z"], [[0, "1"]]]]},
        {"earlier_sizes": [["a", 0, "x", 1, 1, None]]},
        {"max_seq_len": 15},
        {"order": 3},
    ],
    ids=str,
)
def test_a_damaged_history_is_refused(counting, change):
    mixture = pu.Mixture({"a": counting}, {"a": 1})
    with raises(ValueError, "damaged"):
        resumed(mixture, id_loader(mixture).state_dict() | change)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_distributed_checkpoints_carry_the_history(appended, tmp_path):
    needs("torch")
    import torch.distributed.checkpoint as checkpoint

    first, second, third = id_loader(appended[0]), id_loader(appended[1], batch_size=3), id_loader(appended[1])
    take(first, 2)
    checkpoint.save({"data": as_version_1(first.state_dict())}, checkpoint_id=tmp_path / "1")
    planner = checkpoint.DefaultLoadPlanner(allow_partial_load=True)
    checkpoint.load({"data": second}, checkpoint_id=tmp_path / "1", planner=planner)
    assert second.position == 8
    second.skip(1)
    checkpoint.save({"data": second}, checkpoint_id=tmp_path / "2")
    checkpoint.load({"data": third}, checkpoint_id=tmp_path / "2")
    assert third.position == 11 and third.state_dict()["earlier_sizes"] == second.state_dict()["earlier_sizes"] != []
