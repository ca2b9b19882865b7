"""Batches against plain NumPy."""

import dataclasses
import gc
import itertools

import numpy as np
import pytest
from effort import cases
from helpers import URING_PROBLEM, id_loader, ids, needs_uring, pretokenize, raises, take, write_bare, write_jsonl
from hypothesis import given, settings
from hypothesis import strategies as st

import plast_uring as pu
from plast_uring.engine import machine

WAYS = [("mmap", False)] + ([] if URING_PROBLEM else [("uring", False), ("uring", True)])


@settings(max_examples=cases(150, quick=50))
@given(st.data())
def test_any_loader_gives_what_numpy_gives(tmp_path_factory, data):
    draw = data.draw
    seq_len, batch_size, world_size = (
        draw(st.sampled_from([1, 3, 16, 257, 2048])),
        draw(st.integers(1, 5)),
        draw(st.integers(1, 3)),
    )
    global_batch = batch_size * world_size
    count = draw(st.integers(global_batch * seq_len + 1, 80 * seq_len))
    stored = draw(st.sampled_from(["u1", "u2", "u4", "i4", "i8"]))
    tokens = np.random.default_rng(count).integers(0, min(np.iinfo(stored).max, 2**31 - 1), count).astype(stored)
    dataset = write_bare(
        tmp_path_factory.mktemp("any"), tokens, sorted(draw(st.lists(st.integers(0, count), max_size=6)))
    )
    shifted, shuffle = draw(st.booleans()), draw(st.sampled_from([False, "full", "block"]))
    ending = draw(st.sampled_from([{}, {"drop_last": False}, {"repeat": True}]))
    dtype = draw(st.sampled_from([None, "int32"] + ([] if "drop_last" in ending else ["stored"])))
    first, second = ("inputs", "targets") if shifted else ("input_ids", "labels")
    options = dict(
        seq_len=seq_len, batch_size=batch_size, world_size=world_size, shuffle=shuffle, dtype=dtype, pad_id=7
    )
    options |= dict(
        output=[first, second, "sample_ids"], copy=draw(st.booleans()), seed=draw(st.integers(0, 9)), **ending
    )
    if shuffle == "block":
        options |= dict(block_samples=draw(st.integers(1, 9)), lanes=draw(st.none() | st.integers(1, 7)))
    samples = (count - shifted) // seq_len
    steps = samples // global_batch if not ending else -(-samples // global_batch)

    orders = []
    for backend, direct in WAYS:
        config = pu.Config(backend=backend, direct=direct, ring_size=draw(st.sampled_from([1, 200_000])))
        order = np.empty((2 * steps, world_size, batch_size), int)
        for rank in range(world_size):
            with pu.Loader(dataset, rank=rank, config=config, **options) as loader:
                batches = take(loader, 2 * steps) if "repeat" in ending else [*loader, *loader]
            assert len(batches) == 2 * steps
            for step, batch in enumerate(batches):
                order[step, rank] = batch["sample_ids"]
                real = batch["sample_ids"][:, None] >= 0
                at = np.where(real, batch["sample_ids"][:, None] * seq_len + np.arange(seq_len), 0)
                assert np.array_equal(batch[first], np.where(real, tokens[at], 7))
                assert np.array_equal(batch[second], np.where(real, tokens[at + shifted].astype(int), -100))
                assert batch[first].dtype == {None: "int64", "stored": stored}.get(dtype, dtype)
                assert batch[first].flags.c_contiguous and batch[second].flags.c_contiguous
        orders.append(order.ravel().tolist())
    assert all(order == orders[0] for order in orders)
    length = samples if "repeat" in ending else steps * global_batch
    for epoch in (orders[0][:length], orders[0][length : 2 * length]):
        real = epoch[:samples]
        assert len(set(real)) == min(length, samples) and min(real) >= 0 and max(real) < samples
        assert set(epoch[samples:]) <= {-1}
        assert shuffle or real == list(range(len(real)))


@pytest.mark.parametrize("shuffle", [False, "full", "block"])
def test_a_run_many_times_the_ring(tmp_path, config, shuffle):
    dataset = write_bare(tmp_path, np.arange(12_000_000, dtype="u4"), [5_000_001, 5_000_002])
    config = dataclasses.replace(config, ring_size="12MiB")
    with pu.Loader(dataset, seq_len=1024, batch_size=8, shuffle=shuffle, config=config) as loader:
        starts = []
        for inputs, targets in loader:
            assert np.array_equal(inputs, inputs[:, :1] + np.arange(1024)) and np.array_equal(targets, inputs + 1)
            starts += inputs[:, 0].tolist()
    assert len(set(starts)) == len(starts) == 11_999_999 // 1024 // 8 * 8


def test_the_defaults_are_shuffled_int64_pairs(counting):
    with pu.Loader(counting, seq_len=10, batch_size=4, backend="mmap") as loader:
        batch = next(iter(loader))
    assert type(batch) is tuple
    assert batch[0].dtype == batch[1].dtype == np.int64 and batch[0].shape == (4, 10)
    assert (batch[0][:, 0] // 10).tolist() == ids(id_loader(counting, shuffle="full", seed=0))[0] != [0, 1, 2, 3]


@pytest.mark.parametrize(("output", "steps"), [("pairs", 9), ("tokens", 10)])
def test_only_targets_take_one_token_more(tmp_path, output, steps):
    loader = id_loader(write_bare(tmp_path, np.arange(100, dtype="u2")), batch_size=1, output=output)
    assert len(loader) == len(list(loader)) == steps


def test_kept_batches_outlive_the_ring_and_belong_to_the_caller(counting, config):
    config = dataclasses.replace(config, ring_size=1)
    with pu.Loader(counting, seq_len=50, batch_size=2, shuffle=False, config=config) as loader:
        kept = list(loader)
    del loader
    gc.collect()
    for inputs, _ in kept:
        inputs[:] = 0
    assert np.array_equal(np.concatenate([targets for _, targets in kept]).ravel(), np.arange(1, 10_001))


def test_101_samples_on_4_ranks_are_each_evaluated_once(tmp_path):
    dataset = write_bare(tmp_path, np.arange(1011, dtype="u2"))
    options = dict(batch_size=8, world_size=4, drop_last=False, output=["targets", "sample_ids", "source_ids"])
    ranks = [list(id_loader(dataset, rank=rank, **options)) for rank in range(4)]
    assert [len(batches) for batches in ranks] == [4] * 4
    joined = {name: np.concatenate([b[name] for batches in ranks for b in batches]) for name in options["output"]}
    assert sorted(joined["sample_ids"]) == [-1] * 27 + list(range(101))
    assert np.array_equal(joined["source_ids"], np.where(joined["sample_ids"] < 0, -1, 0))
    assert sorted(joined["targets"].ravel()) == [-100] * 270 + list(range(1, 1011))


def test_padding_inputs_are_the_eos(tmp_path):
    dataset = pretokenize(write_jsonl(tmp_path / "a.jsonl", ["abcd"]), tmp_path / "out")
    ((inputs, targets),) = id_loader(dataset, seq_len=4, batch_size=2, output="pairs", drop_last=False)
    assert inputs.tolist() == [[97, 98, 99, 100], [256] * 4]
    assert targets.tolist() == [[98, 99, 100, 256], [-100] * 4]


def test_the_order_does_not_depend_on_batch_size_or_world_size(counting):
    whole = np.ravel(ids(id_loader(counting, batch_size=1000)))
    ranks = [ids(id_loader(counting, batch_size=5, rank=rank, world_size=8)) for rank in range(8)]
    assert np.array_equal(np.swapaxes(ranks, 0, 1).ravel(), whole)


def test_ranks_read_different_blocks(counting):
    options = dict(batch_size=5, world_size=4, shuffle="block", block_samples=10)
    blocks = [set(np.ravel(ids(id_loader(counting, rank=rank, **options))) // 10) for rank in range(4)]
    assert [len(own) for own in blocks] == [25] * 4 and len(set.union(*blocks)) == 100


def test_block_shuffle_makes_large_reads(tmp_path, config):
    dataset = write_bare(tmp_path, np.zeros(2**25, "u2"))
    with pu.Loader(dataset, seq_len=2048, batch_size=32, shuffle="block", config=config) as loader:
        take(loader, len(loader))
    stats = loader.stats()
    assert stats["bytes"] / stats["reads"] > 5 * 4096


def test_stats_count_what_happened(counting, config):
    with pu.Loader(counting, seq_len=100, batch_size=2, config=config) as loader:
        assert loader.stats()["reads"] == 0
        take(loader, 7)
    stats = loader.stats()
    assert (stats["backend"], stats["batches"]) == (config.backend, 7)
    assert stats["bytes"] >= 7 * 2 * 200 and stats["reads"] > 0 and stats["wait_seconds"] > 0
    assert stats["submit_calls"] > 0 or config.backend == "mmap"


@needs_uring
@pytest.mark.parametrize(("memory", "direct"), [(10**9, False), (30_000, True)])
def test_o_direct_is_chosen_for_data_too_large_to_cache(counting, monkeypatch, memory, direct):
    if machine.direct_alignment(counting._source.layout.shards[0].path) is None:
        pytest.skip("this filesystem has no O_DIRECT")
    monkeypatch.setattr(machine, "memory_limit", lambda: memory)
    with id_loader(counting, backend="uring") as loader:
        take(loader, 3)
    assert loader.stats()["direct_reads"] == direct * loader.stats()["reads"]


@pytest.mark.parametrize("advice", ["sequential", "random", "none"])
def test_advice_changes_no_batch(counting, config, advice):
    options = dict(backend=None, output="tokens")
    advised = id_loader(counting, config=dataclasses.replace(config, advice=advice), **options)
    assert np.array_equal(list(advised), list(id_loader(counting, config=config, **options)))


class TestZeroCopy:
    def test_batches_are_views_of_the_file_that_outlive_the_loader(self, tmp_path):
        dataset = write_bare(tmp_path, np.arange(1000, dtype="u2"), [500])
        with pu.Loader(dataset, seq_len=10, batch_size=4, shuffle=False, copy=False, dtype="stored") as loader:
            batches = list(loader)
            assert loader.backend == "mmap"
        del loader
        gc.collect()
        assert np.array_equal(np.ravel([targets for _, targets in batches]), np.arange(1, 961))
        assert [step for step, (inputs, _) in enumerate(batches) if inputs.flags.writeable] == [12]  # it spans shards
        with open(tmp_path / "part_0.bin", "r+b") as file:
            file.write(b"\x07\x01")
        assert batches[0][0][0, 0] == 0x107

    def test_a_rank_reads_only_its_own_rows(self, tmp_path):
        tokens = np.arange(2**16, dtype="u2")
        options = dict(seq_len=512, batch_size=2, shuffle=False, copy=False, dtype="stored", output="tokens")
        with pu.Loader(write_bare(tmp_path, tokens, []), rank=3, world_size=16, **options) as loader:
            batch = next(iter(loader))
            assert not batch.flags.writeable and np.array_equal([batch, *loader], tokens.reshape(4, 16, 2, 512)[:, 3])
        assert loader.stats()["bytes"] == loader.stats()["reads"] * batch.nbytes

    @pytest.mark.parametrize("options", [{"shuffle": True, "dtype": "stored"}, {"shuffle": False}])
    def test_otherwise_they_are_copies(self, counting, options):
        assert next(iter(id_loader(counting, output="tokens", copy=False, **options))).flags.writeable


class TestEpochs:
    def test_each_loop_is_the_next_epoch(self, counting):
        loader, other = id_loader(counting), id_loader(counting)
        first, second = ids(loader), ids(loader)
        other.set_epoch(1)
        assert first != second == ids(other) and loader.epoch == 2
        loader.set_epoch(0)
        assert ids(loader) == first

    @pytest.mark.parametrize("steps", [100, 125, 250])
    def test_a_loop_left_early_is_continued(self, counting, steps):
        loader = id_loader(counting)
        parts = [ids(itertools.islice(loader, steps)) for _ in range(6)]
        assert all(parts)
        seen = list(itertools.chain(*parts))
        assert seen == ids(take(id_loader(counting), len(seen)))

    def test_a_finished_loop_stays_finished(self, counting):
        loop = iter(id_loader(counting))
        assert len(list(loop)) == 250 and list(loop) == []

    def test_set_epoch_keeps_the_place_in_the_current_one(self, counting):
        loader = id_loader(counting)
        head = ids(take(loader, 3))
        loader.set_epoch(0)
        assert head + ids(loader) == ids(id_loader(counting))

    def test_repeat_runs_on_with_less_than_a_batch_of_data(self, tmp_path):
        loader = id_loader(write_bare(tmp_path, np.arange(30, dtype="u2")), batch_size=7, repeat=True)
        epochs = np.reshape(ids(itertools.islice(loader, 30)), (70, 3))
        assert (np.sort(epochs) == [0, 1, 2]).all() and len(np.unique(epochs, axis=0)) == 6 and loader.epoch == 70

    def test_seek_and_batch_at_count_within_the_epoch(self, counting, config):
        loader = id_loader(counting, output="tokens", backend=None, config=config)
        loader.set_epoch(3)
        epoch = []
        for step, batch in enumerate(loader):
            epoch.append(batch)
            if step % 83 == 0:  # includes the last
                assert np.array_equal(loader.batch_at(step), batch)
        assert len(epoch) == 250
        loader.set_epoch(3)
        for step in (200, 5, 6, 249, 0):
            loader.seek(step)
            assert np.array_equal(loader.batch_at(17), epoch[17])
            assert np.array_equal(next(iter(loader)), epoch[step])
        loader.seek(250)
        assert list(loader) == [] and loader.epoch == 4

    def test_an_endless_stream_can_be_sought_anywhere(self, counting):
        loader, other = id_loader(counting, batch_size=7, repeat=True), id_loader(counting, batch_size=7, repeat=True)
        expected = ids(take(other, 502))
        assert ids([loader.batch_at(500)]) == expected[500:501]
        loader.seek(500)
        assert ids(take(loader, 2)) == expected[500:]

    @pytest.mark.parametrize(("method", "step"), [("seek", -1), ("seek", 251), ("batch_at", 250), ("batch_at", -1)])
    def test_a_step_outside_the_epoch_is_refused(self, counting, method, step):
        with raises(IndexError, step):
            getattr(id_loader(counting), method)(step)


@pytest.mark.parametrize(
    ("options", "builtin", "words"),
    [
        ({"seq_len": 0}, ValueError, "seq_len"),
        ({"seq_len": 2.5}, TypeError, "seq_len"),
        ({"seq_len": 10**6}, ValueError, "too small"),
        ({"batch_size": True}, TypeError, "batch_size"),
        ({"batch_size": 126, "rank": 0, "world_size": 8}, ValueError, "fewer than one global batch"),
        ({"seed": -1}, ValueError, "seed"),
        ({"shuffle": "blocks"}, ValueError, "Did you mean 'block'"),
        ({"shuffle": None}, ValueError, "shuffle"),
        ({"shuffle": "full", "lanes": 2}, ValueError, "shuffle='block'"),
        ({"shuffle": "block", "lanes": 0}, ValueError, "lanes"),
        ({"shuffle": "block", "block_samples": 0}, ValueError, "block_samples"),
        ({"repeat": "no"}, TypeError, "repeat"),
        ({"output": "pair"}, ValueError, "'pairs'"),
        ({"output": ["input"]}, ValueError, "'inputs'"),
        ({"output": []}, ValueError, "empty"),
        ({"output": "tokens", "drop_last": False, "batch_size": 7}, ValueError, "padding rows"),
        ({"output": "pairs", "drop_last": False, "batch_size": 7, "dtype": "stored"}, ValueError, "-100"),
        ({"dtype": "float32"}, ValueError, "dtype"),
        ({"pad_id": -1}, ValueError, "pad_id"),
        ({"packing": "tight"}, ValueError, "packing"),
        ({"framework": "tensorflow"}, ValueError, "framework"),
        ({"device": "cuda"}, ValueError, "framework='torch'"),
        ({"backend": "aio"}, ValueError, "backend"),
        ({"config": 5}, TypeError, "config"),
        ({"rank": 2, "world_size": 2}, ValueError, "below world_size"),
    ],
)
def test_a_wrong_argument_is_named(counting, options, builtin, words):
    with raises(builtin, words):
        id_loader(counting, **options)


def test_settings_are_those_in_effect(counting, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    given = {"seq_len": 10, "batch_size": 4, "output": "pairs", "drop_last": True, "ignore_index": -1}
    found = {"rank": 1, "world_size": 2, "packing": "concat", "repeat": False, "order": 1}
    assert pu.Loader(counting, backend="mmap", **given).settings == given | found
    endless = pu.Loader(pu.Mixture({"a": counting}, {"a": 1}), backend="mmap", **given)
    assert endless.settings == given | found | {"repeat": True}
