"""What order 2 promises of a mixture, and the warnings of order 1."""

import itertools
import math

import numpy as np
import pytest
from helpers import raises, take, write_bare
from hypothesis import given, settings
from hypothesis import strategies as st
from servers import on

import plast_uring as pu

FOUR = {"web": 0.5, "code": 0.25, "books": 0.15, "math": 0.1}
LOCKING = [({"a": 1, "b": 1}, 1, 8), ({"a": 0.8, "b": 0.15, "c": 0.05}, 4, 40)]  # with a batch size and ranks


def mix(data, weights, **options):
    options = {"seq_len": 10, "backend": "mmap", "output": ["source_ids", "sample_ids"], "order": 2} | options
    return pu.Loader(pu.Mixture(dict.fromkeys(weights, data), weights), **options)


def sources(loader, steps):
    with loader:
        return np.array([batch["source_ids"] for batch in take(loader, steps)])


def worst(rows, shares):
    """The most that any source is off over any stretch of the first axis, for each place along the others."""
    ahead = np.cumsum(np.eye(len(shares))[rows] - shares, axis=0)
    return (ahead.max(0, initial=0) - ahead.min(0, initial=0)).max()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"shuffle": "full"}, [514, 515, 1502, 1503, 764, 765, 2930, 2931]),
        ({"shuffle": "block", "block_samples": 4, "lanes": 3}, [3916, 1919, 291, 3917, 466, 3546, 2818, 467]),
    ],
)
def test_the_order_is_pinned(counting, options, expected):
    batch = mix(counting, FOUR, batch_size=8, seed=3, max_seq_len=20, **options).batch_at(10**12)
    assert (1000 * batch["source_ids"] + batch["sample_ids"]).tolist() == expected


@settings(max_examples=25)
@given(st.lists(st.floats(1e-3, 1) | st.just(0), min_size=2, max_size=9).filter(any), st.integers(2, 40))
def test_the_stated_bounds_hold(counting, weights, lanes):
    shares, depth = np.array(weights) / sum(weights), math.ceil(math.log2(len(weights))) + 1e-6
    weights = {str(i): weight for i, weight in enumerate(weights)}
    assert worst(sources(mix(counting, weights, batch_size=3000), 1)[0], shares) <= 3 * depth
    turns = sources(mix(counting, weights, batch_size=100 * lanes, shuffle="block", lanes=lanes), 1).reshape(-1, lanes)
    assert worst(turns, shares) <= depth and worst(turns.T, shares) <= depth


@pytest.mark.parametrize("shuffle", ["full", "block", False])
@pytest.mark.parametrize(("weights", "batch_size", "world_size"), LOCKING)
def test_every_rank_sees_every_source(counting, shuffle, weights, batch_size, world_size):
    rows = sources(mix(counting, weights, batch_size=batch_size * world_size, shuffle=shuffle), 1500)
    by_rank = rows.reshape(-1, world_size, batch_size)
    for source, weight in enumerate(np.array(list(weights.values())) / sum(weights.values())):
        assert (by_rank == source).mean(axis=(0, 2)) == pytest.approx(weight, rel=0.2)


@pytest.mark.parametrize(("weights", "batch_size", "world_size"), LOCKING)
def test_order_1_says_once_that_it_locks_ranks_to_sources(counting, weights, batch_size, world_size):
    options = {"batch_size": batch_size, "world_size": world_size, "rank": 1}
    loader = mix(counting, weights, order=None, **options)
    with pytest.warns(RuntimeWarning, match="spread unevenly over the ranks.*order=2"):
        take(loader, 1)
    take(loader, 1)
    take(mix(counting, weights, order=1, **options | {"batch_size": 20}), 1)

    state, loader = mix(counting, weights, **options).state_dict(), mix(counting, weights, order=None, **options)
    loader.load_state_dict(state)
    assert take(loader, 1) and loader.state_dict()["order"] == 2
    with raises(ValueError, "order is 2 in the state and 1 here"):
        mix(counting, weights, order=1, **options).load_state_dict(state)


@on("http")
@pytest.mark.parametrize("options", [{}, {"max_seq_len": 256}, {"weights": None}], ids=str)
def test_one_rank_of_32_fetches_its_share(site, tmp_path, options):
    write_bare(tmp_path / "local", np.arange(2**19 + 700, dtype="u4"))
    data = {name: pu.open_dataset(site.put(tmp_path / "local", name), dtype="u4", format="raw") for name in FOUR}
    options = {"seq_len": 128, "batch_size": 1, "block_samples": 16, "rank": 5, "world_size": 32, **options}
    mixture = pu.Mixture(data, options.pop("weights", FOUR))
    config = pu.Config(cache_dir=tmp_path / "cache", ring_size="16KiB", fetch_ahead="16KiB")
    site.proxy.take()
    with pu.Loader(mixture, config=config, order=2, **options) as loader:
        used = sum(inputs.size * 4 for inputs, _ in itertools.islice(loader, 256))
    assert 1 <= sum(request.bytes for request in site.proxy.take()) / used <= 1.5


@on("http")
def test_order_1_says_that_it_fetches_too_much(site, tmp_path):
    local = write_bare(tmp_path / "local", np.arange(2**15, dtype="u4"))
    remote = pu.open_dataset(site.put(tmp_path / "local"), dtype="u4", format="raw")
    options = {"batch_size": 8, "block_samples": 8, "rank": 0, "world_size": 4, "order": 1, "shuffle": "block"}
    weights = {"web": 0.7, "code": 0.3}
    with mix(remote, weights, **options) as loader, pytest.warns(RuntimeWarning, match="times its share.*order=2"):
        iter(loader)
    iter(mix(local, weights, **options))
    iter(mix(remote, weights, **options | {"world_size": 2}))


def test_a_global_batch_that_does_not_fit_the_lanes_is_named(counting):
    def resume(world_size):
        pu.Loader(counting, world_size=world_size, **options).load_state_dict(state)

    options = {"seq_len": 10, "batch_size": 2, "shuffle": "block", "rank": 0}
    state = pu.Loader(counting, world_size=32, **options).state_dict()
    with pytest.warns(RuntimeWarning, match="64 lanes.*up to 31 ranks.*sizes that fit: 2, 4, 8, 16, 32, 64"):
        resume(31)
    resume(16)
