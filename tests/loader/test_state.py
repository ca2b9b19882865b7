import json
import shutil

import numpy as np
import pytest
from helpers import (
    counting_documents,
    id_loader,
    ids,
    pretokenize,
    raises,
    run_quietly,
    take,
    write_bare,
    write_documents,
    write_jsonl,
)
from tools import small_ring

import plast_uring as pu

SHUFFLES = [{"shuffle": False}, {"shuffle": "full"}, {"shuffle": "block", "block_samples": 3}]


def through_json(loader):
    return json.loads(json.dumps(loader.state_dict()))


@pytest.mark.parametrize("shuffle", SHUFFLES)
@pytest.mark.parametrize("ending", [{}, {"drop_last": False}, {"repeat": True}])
@pytest.mark.pairwise
def test_resuming_at_every_step_gives_the_rest(counting, config, shuffle, ending):
    def make():
        options = dict(seq_len=200, batch_size=7, output="pairs", backend=None, config=small_ring(config))
        return id_loader(counting, **options, **shuffle, **ending)

    expected = take(make(), 24)
    chained = make()
    for step in range(24):
        resumed = make()
        resumed.load_state_dict(through_json(chained))
        assert resumed.state_dict() == chained.state_dict()
        chained.load_state_dict(resumed.state_dict())
        assert np.array_equal(take(resumed, 24 - step), expected[step:])
        take(chained, 1)


@pytest.mark.parametrize("shuffle", SHUFFLES)
@pytest.mark.parametrize("world_size", [1, 2, 3, 8])
def test_a_state_resumes_on_any_world_size(counting, shuffle, world_size):
    def group(size):
        return [id_loader(counting, batch_size=24 // size, rank=r, world_size=size, **shuffle) for r in range(size)]

    def global_batches(loaders, steps):
        return np.concatenate([ids(take(loader, steps)) for loader in loaders], axis=1)

    before, after = group(4), group(world_size)
    global_batches(before, 13)
    assert all(loader.state_dict() == before[0].state_dict() for loader in before)
    for loader in after:
        loader.load_state_dict(through_json(before[3]))
    assert np.array_equal(global_batches(after, 60), global_batches(before, 60))


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_another_global_batch_goes_on_in_the_same_order(counting, shuffle):
    before = id_loader(counting, batch_size=10, **shuffle)
    take(before, 5)
    after = id_loader(counting, batch_size=7, drop_last=False, shuffle=bool(shuffle["shuffle"]))
    after.load_state_dict(before.state_dict())
    assert np.ravel(ids(after)).tolist() == [*np.ravel(ids(before)).tolist(), -1, -1]


@pytest.mark.parametrize("step", [100, 250])
def test_a_trainer_that_calls_set_epoch_repeats_nothing(counting, step):
    """Also from a checkpoint at the very last step, where the first loop has nothing left."""
    unbroken, resumed = id_loader(counting), id_loader(counting)
    take(unbroken, step)
    resumed.load_state_dict(unbroken.state_dict())
    seen = []
    for epoch in range(2):
        resumed.set_epoch(epoch)
        seen += ids(resumed)
    assert seen == ids(take(unbroken, 500 - step))


def test_a_state_of_version_1_keeps_its_meaning(counting):
    state = {
        "version": 1,
        "data": "b7c03d263ea1a21a02da3d4bd67666d6",
        "tokens": 10007,
        "seq_len": 10,
        "packing": "concat",
        "samples": 1000,
        "plan": None,
        "seed": 5,
        "shuffle": "block",
        "repeat": False,
        "block_samples": 8,
        "lanes": 4,
        "epoch": 1,
        "position": 40,
    }
    loader = id_loader(counting, seed=5)
    loader.load_state_dict(state)
    assert loader.state_dict().items() >= (state | {"version": 2}).items()
    assert ids(take(loader, 2)) == [[659, 361, 310, 493], [656, 365, 308, 489]]


@pytest.mark.parametrize(
    "change", [{"seq_len": 11}, {"seed": 1}, {"shuffle": False}, {"shuffle": "block"}, {"repeat": True}]
)
def test_other_settings_are_refused_by_name(counting, change):
    loader = id_loader(counting, **change)
    before = loader.state_dict()
    with raises(ValueError, *change):
        loader.load_state_dict(id_loader(counting).state_dict())
    assert loader.state_dict() == before


def test_shuffle_true_does_not_take_a_stored_order(counting):
    with raises(ValueError, "shuffle"):
        id_loader(counting).load_state_dict(id_loader(counting, shuffle=False).state_dict())


def test_an_output_with_another_number_of_samples_is_refused(tmp_path):
    dataset = write_bare(tmp_path, np.arange(100, dtype="u2"))
    with raises(ValueError, "10 samples", "9"):
        id_loader(dataset, output="pairs").load_state_dict(id_loader(dataset, output="tokens").state_dict())


def test_a_state_that_would_bring_unmarked_padding_is_refused(counting):
    before = id_loader(counting, batch_size=3)
    take(before, 1)
    with raises(ValueError, "padding rows"):
        id_loader(counting, output="tokens", drop_last=False).load_state_dict(before.state_dict())


@pytest.mark.parametrize("kind", ["ours", "bare"])
def test_data_is_known_by_content_not_by_place(tmp_path, kind):
    def make(name, text):
        if kind == "bare":
            return write_bare(tmp_path / name, np.frombuffer(text.encode(), "u1").astype("u2"))
        return pretokenize(write_jsonl(tmp_path / "in.jsonl", [text]), tmp_path / name)

    state = id_loader(make("one", "a" * 9000)).state_dict()
    shutil.copytree(tmp_path / "one", tmp_path / "moved", copy_function=shutil.copyfile)
    moved = id_loader(pu.open_dataset(tmp_path / "moved", dtype="u2"))
    moved.load_state_dict(state)
    assert moved.state_dict() == state
    with raises(ValueError, "other data"):
        id_loader(make("two", "a" * 4000 + "b" + "a" * 4999)).load_state_dict(state)


@pytest.mark.parametrize(
    ("change", "words"),
    [({"version": 3}, "Upgrade"), ({"position": 1001}, "position"), ({"epoch": -1}, "epoch"), ({"lanes": 0}, "lanes")],
)
def test_a_damaged_or_newer_state_is_refused(counting, change, words):
    loader = id_loader(counting, shuffle="block")
    with raises(ValueError, words):
        loader.load_state_dict(loader.state_dict() | change)


def test_a_state_may_gain_keys_within_its_version(counting):
    before, after = id_loader(counting), id_loader(counting)
    take(before, 3)
    after.load_state_dict(before.state_dict() | {"from_a_later_release": 1})
    assert after.state_dict() == before.state_dict()


def test_a_plan_of_a_newer_version_is_not_used(tmp_path):
    data, config = write_documents(tmp_path / "a", counting_documents([3, 7, 5, 5] * 4)), pu.Config(cache_dir=tmp_path)
    state = id_loader(data, packing="best_fit", config=config).state_dict()
    (plan,) = tmp_path.glob("plans/*.v2")
    good = plan.read_bytes()
    plan.write_bytes(good.replace(b"plast_uring plan\2", b"plast_uring plan\3")[:-8] + bytes(8))
    assert id_loader(data, packing="best_fit", config=config).state_dict() == state and plan.read_bytes() == good


@pytest.mark.parametrize("state", [None, [], {}, {"version": 1}])
def test_something_else_is_no_state(counting, state):
    with raises(ValueError, "state_dict()"):
        id_loader(counting).load_state_dict(state)


def test_other_processes_agree_on_order_and_state(counting):
    code = """
        import sys, random, numpy, plast_uring as pu
        from helpers import *
        random.seed(); numpy.random.seed()
        loader = id_loader(pu.open_dataset(sys.argv[1], dtype="u2"), output="tokens")
        print(take(loader, 3)[2].tolist(), loader.state_dict())
    """
    loader = id_loader(counting, output="tokens")
    expected = f"{take(loader, 3)[2].tolist()} {loader.state_dict()}\n"
    folder = counting._source.layout.shards[0].path.rpartition("/")[0]
    assert {run_quietly(code, folder, env={"PYTHONHASHSEED": seed}) for seed in "12"} == {expected}
