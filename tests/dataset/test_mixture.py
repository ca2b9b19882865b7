import json
import math

import numpy as np
import pytest
from helpers import counting_documents, needs, raises, take, write_bare, write_documents
from hypothesis import given
from hypothesis import strategies as st

import plast_uring as pu

OPTIONS = {"seq_len": 10, "batch_size": 4, "backend": "mmap", "output": ["source_ids", "sample_ids", "input_ids"]}


def mix(data, weights, **options):
    names = weights if isinstance(weights, dict) else weights[0][1]
    config = pu.Config(ring_size="96KiB")
    return pu.Loader(pu.Mixture(dict.fromkeys(names, data), weights), config=config, **OPTIONS | options)


def drawn(loader, steps):
    """The sources and the samples of the next rows."""
    batches = take(loader, steps)
    return [np.concatenate([batch[name] for batch in batches]) for name in ("source_ids", "sample_ids")]


@given(st.lists(st.floats(1e-4, 1) | st.just(0), min_size=2, max_size=9).filter(any), st.sampled_from([1, 1, 40]))
def test_shares_hold_over_any_stretch(counting, weights, copies):
    weights = np.tile(weights, copies)
    small = counting.split(1, 99)[0]
    sources, _ = drawn(mix(small, {str(i): weight for i, weight in enumerate(weights)}, batch_size=2000), 1)
    ahead = np.cumsum(np.eye(len(weights))[sources] - weights / weights.sum(), axis=0)
    worst = ahead.max(0, initial=0) - ahead.min(0, initial=0)
    assert worst.max() <= math.ceil(math.log2(len(weights))) + 1e-6 and not worst[weights == 0].any()


def test_it_says_whether_it_has_weights(counting):
    assert pu.Mixture({"web": counting}, {"web": 1}).has_weights and not pu.Mixture({"web": counting}).has_weights


def test_the_order_is_pinned_and_does_not_depend_on_how_it_is_written(counting):
    for weights in ({"web": 0.7, "code": 0.2, "math": 0.1}, {"math": 1, "web": 7, "code": np.float32(2)}):
        loader = mix(counting, weights, seed=3)
        sources, samples = drawn(loader, 3)
        assert "".join(list(weights)[source][0] for source in sources) == "wwcwmwwcwwww"
        assert samples[:6].tolist() == [246, 509, 261, 750, 891, 555]
        assert loader.batch_at(10**15)["sample_ids"].tolist() == [921, 101, 391, 535]


def test_shares_are_of_tokens_whatever_the_documents(tmp_path):
    short = write_documents(tmp_path / "short", [[1] * 10] * 500)
    long = write_documents(tmp_path / "long", [[70_000] * 1000] * 7, dtype="uint32")
    mixture = pu.Mixture({"short": tmp_path / "short", "long": long}, {"short": 50, "long": 50})
    loader = pu.Loader(mixture, seq_len=100, batch_size=10, output="tokens", dtype="stored", backend="mmap")
    tokens = np.array(take(loader, 14))
    assert tokens.dtype == "uint32" and (tokens == 1).sum() == (tokens == 70_000).sum() == 7000
    assert loader.stats()["sources"] == {
        "short": {"samples": 70, "tokens": 7000, "epochs": 7000 / short.num_tokens},
        "long": {"samples": 70, "tokens": 7000, "epochs": 1},
    }


def test_a_source_that_runs_out_starts_a_new_shuffle(counting):
    sources, samples = drawn(mix(counting, {"a": 3, "b": 1}, batch_size=500), 8)
    epochs = [*samples[sources == 0].reshape(3, 1000), samples[sources == 1]]
    assert all(sorted(epoch) == list(range(1000)) for epoch in epochs)
    assert all((epochs[0] == other).sum() < 10 for other in epochs[1:])


def test_a_schedule_changes_the_shares_in_mid_batch_and_seeks(counting):
    schedule = [(0, {"a": 1, "b": 0}), (10, {"a": 1, "b": 1}), (30, {"a": 0, "b": 1})]
    loader = mix(counting, schedule, shuffle=False)
    sources, samples = drawn(loader, 10)
    assert [part.sum() for part in np.split(sources, [10, 30])] == [0, 10, 10]
    assert samples[sources == 0].tolist() == samples[sources == 1].tolist() == list(range(20))
    loader.seek(7)
    loader.set_epoch(5)  # trainers call this
    assert drawn(loader, 3)[1].tolist() == samples[28:].tolist()


@given(st.lists(st.tuples(st.lists(st.integers(0, 5), min_size=3, max_size=3), st.integers(0, 9)), max_size=5))
def test_weights_may_change_at_each_resume(counting, legs):
    """The third source joins after the first leg."""
    state, seen = None, {name: [] for name in "abc"}
    for number, (shares, steps) in enumerate([([1, 2, 0], 3), *legs]):
        weights = dict(zip("abc" if number else "ab", [shares[0] + (not any(shares)), *shares[1:]], strict=False))
        loader = mix(counting, weights, batch_size=3 + number)
        if state:
            loader.load_state_dict(json.loads(state))
        for batch in take(loader, steps):
            for source, sample in zip(batch["source_ids"], batch["sample_ids"], strict=True):
                assert weights["abc"[source]] > 0
                seen["abc"[source]].append(sample)
        state = json.dumps(loader.state_dict())
        again = mix(counting, weights, batch_size=3 + number)
        again.load_state_dict(json.loads(state))
        np.testing.assert_equal(drawn(again, 2), drawn(loader, 2))
    for name, samples in seen.items():
        assert samples == drawn(mix(counting, {name: 1}, batch_size=400), 1)[1][: len(samples)].tolist()


def test_steps_under_former_weights_cannot_be_sought(counting):
    before, same, other = (mix(counting, {"a": 1, "b": b}) for b in (1, 1, 9))
    batches = take(before, 5)
    for loader in (same, other):
        loader.load_state_dict(before.state_dict())
    np.testing.assert_equal(same.batch_at(2), batches[2])
    with raises(IndexError, "other weights"):
        other.seek(4)


def test_states_that_do_not_fit_are_refused(counting):
    loader, plain = mix(counting, {"a": 1, "b": 1}), pu.Loader(counting, repeat=True, **OPTIONS)
    take(loader, 3)
    state, swapped = loader.state_dict(), pu.Mixture({"a": counting, "b": counting.split(1, 1)[0]}, {"a": 1, "b": 1})
    for other, given_state, words in (
        (mix(counting, {"a": 1, "c": 1}), state, "'b'"),
        (pu.Loader(swapped, **OPTIONS), state, "source 'b' comes from other data"),
        (mix(counting, {"a": 1, "b": 1}, seed=1), state, "seed"),
        (plain, state, "a mixture"),
        (loader, plain.state_dict(), "a single dataset"),
        (loader, state | {"position": 13}, "damaged"),
        (loader, state | {"sources": [["a"]]}, "damaged"),
    ):
        with raises(ValueError, words):
            other.load_state_dict(given_state)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_source_may_be_added_through_a_distributed_checkpoint(counting, tmp_path):
    needs("torch")
    import torch.distributed.checkpoint as checkpoint

    before, after = mix(counting, {"a": 1, "b": 1}), mix(counting, {"a": 1, "b": 1, "c": 1})
    take(before, 5)
    checkpoint.save({"data": before}, checkpoint_id=tmp_path)
    checkpoint.load({"data": after}, checkpoint_id=tmp_path)
    assert [source["samples"] for source in after.stats()["sources"].values()] == [10, 10, 0]


@pytest.mark.parametrize(
    ("weights", "words"),
    [
        ({"a": 1}, "lack the source 'b'"),
        ({"a": 1, "b": 1, "bb": 1}, "'bb'"),
        ({"a": 0, "b": 0}, "all 0"),
        *(({"a": 1, "b": bad}, "'b'") for bad in (-1, math.nan, math.inf, "1", None, True)),
        ([1, 2], "must map"),
        ([], "start at 0"),
        ([(5, {"a": 1, "b": 1})], "start at 0"),
        ([(0, {"a": 1, "b": 1}), (0, {"a": 1, "b": 2})], "rise"),
        ([(0, {"a": 1, "b": 1}), (9, {"a": 1})], "from position 9"),
    ],
)
def test_bad_weights(counting, weights, words):
    with raises(ValueError, words):
        pu.Mixture({"a": counting, "b": counting}, weights)


def test_bad_sources_are_refused_before_the_first_batch(tmp_path, counting):
    one, other = (write_documents(tmp_path / name, counting_documents([5]), vocabulary=name) for name in "ab")
    with raises(ValueError, "'one'", "'other'", "tokenizers"):
        pu.Mixture({"one": one, "bare": counting, "other": other}, {"one": 1, "bare": 1, "other": 0})
    with raises(ValueError, "too small", tmp_path / "a"):
        pu.Loader(pu.Mixture({"one": one, "bare": counting}, {"one": 0, "bare": 1}), **OPTIONS)


@pytest.mark.parametrize("packing", ["concat", "best_fit"])
def test_a_bad_id_is_named_in_its_own_source(tmp_path, packing):
    tokens = np.arange(200, dtype="i2") % 7
    tokens[123] = -5
    write_bare(tmp_path / "bad", tokens, [100])
    bad = pu.open_dataset(tmp_path / "bad", dtype="i2", eos=6).split(1, 3)[1]
    wide = write_documents(tmp_path / "wide", [[70_000] * 100], dtype="uint32")
    loader = pu.Loader(pu.Mixture({"wide": wide, "bad": bad}, {"wide": 1, "bad": 1}), packing=packing, **OPTIONS)
    with raises(ValueError, "part_1.bin has the id -5 at token 23"):
        take(loader, 100)
