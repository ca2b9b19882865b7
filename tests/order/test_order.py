import collections
import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plast_uring.order import locate
from plast_uring.order._shuffle import sample_ids


def order(count, shuffle="full", seed=0, epoch=0, block=1, lanes=1, first=0, length=None):
    length = count if length is None else length
    return sample_ids(shuffle, count, seed, block, lanes, epoch, first, 1, length, 0, False)[0]


def chi_square_z(counts):
    """About standard normal if all cells are equally likely."""
    counts = np.asarray(counts, float).ravel()
    freedom = counts.size - 1
    return (((counts - counts.mean()) ** 2).sum() / counts.mean() - freedom) / math.sqrt(2 * freedom)


def test_orders_never_change():
    """Saved states depend on these. If this fails, mend the code, not the numbers."""
    assert order(10).tolist() == [2, 8, 1, 9, 7, 6, 5, 0, 3, 4]
    assert order(10, seed=1).tolist() == [1, 9, 4, 8, 5, 3, 0, 2, 7, 6]
    assert order(10, epoch=1).tolist() == [0, 6, 7, 3, 5, 9, 2, 1, 8, 4]
    assert order(5000, seed=7, length=5).tolist() == [851, 1340, 2896, 4722, 3217]
    assert order(2**40 + 3, seed=2**64 - 1, epoch=9, first=2**39, length=3).tolist() == [
        664334633935,
        641464237410,
        564275103055,
    ]
    assert order(23, "block", block=4, lanes=2).tolist() == [
        *[2, 16, 1, 18, 3, 19, 0, 17, 8, 12, 11, 13, 9, 15, 10, 14],
        *[5, 7, 4, 20, 21, 6, 22],
    ]
    assert order(10**10, "block", seed=3, block=64, lanes=256, first=10**10 - 3, length=3).tolist() == [
        5477848709,
        4869252588,
        8348838926,
    ]


def test_small_sizes_are_permutations():
    for count in [*range(1, 300), 2047, 2048, 2049, 4096, 100_003]:
        assert np.array_equal(np.sort(order(count, seed=count)), np.arange(count))


@settings(max_examples=300)
@given(st.integers(1, 3000), st.integers(1, 70), st.integers(1, 40), st.integers(0, 2**64 - 1))
def test_each_lane_walks_whole_blocks(count, block, lanes, seed):
    samples = order(count, "block", seed, block=block, lanes=lanes)
    assert np.array_equal(np.sort(samples), np.arange(count))
    dealt = count // (block * lanes) * block * lanes
    blocks = (samples[:dealt] // block).reshape(-1, block, lanes)
    assert (blocks == blocks[:, :1]).all()
    for lane in range(lanes):
        assert len(set(samples[dealt + lane :: lanes] // block)) <= 3


@pytest.mark.parametrize("count", [2, 3, 4, 5, 6])
def test_every_order_of_a_few_samples_is_equally_likely(count):
    seen = collections.Counter(tuple(order(count, seed=seed)) for seed in range(30_000))
    assert len(seen) == math.factorial(count)
    assert chi_square_z(list(seen.values())) < 4.5


@pytest.mark.parametrize("count", [16, 17, 100, 2048, 2049, 10**6])
def test_the_first_two_samples_are_independent(count):
    first, second = np.array([order(count, seed=seed, length=2) for seed in range(30_000)]).T
    for values, size in ((first, count), ((second - first) % count - 1, count - 1)):
        bins = max(b for b in range(2, 2049) if size % b == 0)
        assert chi_square_z(np.bincount(values % bins, minlength=bins)) < 4.5


@pytest.mark.parametrize("count", [200_000, 2**24, 2**32 + 1, 10**12, 2**61])
def test_large_orders_look_random(count):
    samples = order(count, seed=5, length=200_000)
    assert len(np.unique(samples)) == len(samples)
    assert samples.min() >= 0 and samples.max() < count
    high, low = (samples / count * 32).astype(int), samples % 32
    position = np.arange(len(samples))
    for a, b in [(high, position * 32 // len(samples)), (low, position % 32)] + [
        (part[lag:], part[:-lag]) for part in (high, low) for lag in (1, 2, 32, 256, 4096)
    ]:
        assert chi_square_z(np.bincount(a * 32 + b, minlength=1024)) < 4.5


@pytest.mark.parametrize("shuffle", ["full", "block"])
def test_neighbouring_seeds_and_epochs_are_unrelated(shuffle):
    orders = [order(50_000, shuffle, seed, epoch, block=10, lanes=4) for seed in (7, 8) for epoch in (0, 1)]
    for one, other in itertools.combinations(orders, 2):
        assert (one == other).sum() < 30
        assert abs(np.corrcoef(one, other)[0, 1]) < 0.06


def test_blocks_are_shuffled_inside_each_in_its_own_way():
    places = order(64 * 4 * 50, "block", block=64, lanes=4).reshape(50, 64, 4).transpose(0, 2, 1).reshape(-1, 64) % 64
    assert len({tuple(row) for row in places}) == 200


@given(st.data())
def test_extents_cover_their_spans_in_stream_order(data):
    sizes = data.draw(st.lists(st.integers(0, 9), min_size=1, max_size=150).filter(sum))
    starts, offsets = np.cumsum([0, *sizes]), np.arange(len(sizes)) * 6
    total, spans, expected = int(starts[-1]), [], []
    for _ in range(data.draw(st.integers(0, 12))):
        start = data.draw(st.integers(0, total - 1))
        length = data.draw(st.integers(1, total - start))
        spans.append((start, length, 2 * len(expected)))
        expected += range(start, start + length)
    slot = np.full(len(expected), -1)
    widths = np.full(len(sizes), 2)
    for file, offset, length, place in locate(np.array(spans, np.int64).reshape(-1, 3), starts, offsets, widths):
        first = starts[file] + (offset - offsets[file]) // 2
        assert starts[file] <= first < first + length // 2 <= starts[file + 1]
        slot[place // 2 : (place + length) // 2] = np.arange(first, first + length // 2)
    assert slot.tolist() == expected


def test_extents_are_sorted_so_that_neighbours_can_merge():
    tokens = np.random.default_rng(0).integers(0, 2**45, 5000)
    spans = np.stack([tokens, np.ones_like(tokens), np.arange(5000)], 1)
    extents = locate(spans, np.array([0, 2**45]), np.array([0]), np.array([1]))
    assert np.array_equal(extents[:, 1], np.sort(tokens))
    assert np.array_equal(tokens[extents[:, 3]], extents[:, 1])
