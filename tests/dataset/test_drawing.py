"""Seeded `split` and `take`: whole documents from all over a dataset."""

import itertools
import json

import numpy as np
import oracle
import pytest
from effort import cases
from helpers import counting_documents, pretokenize, raises, take, texts_of, write_bare, write_documents, write_jsonl
from hypothesis import given, settings
from hypothesis import strategies as st

import plast_uring as pu
from plast_uring.dataset.selection import Selection
from plast_uring.formats.native import megatron_index


def documents_of(data):
    return [data.document(i).tolist() for i in range(data.num_documents)]


def tokens_of(data):
    return data.read(0, data.num_tokens)


def places(data):
    """Of a dataset whose tokens count up."""
    return 1 + np.count_nonzero(np.diff(tokens_of(data)) != 1)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """40,000 documents whose lengths have a long tail, in one shard. Each token is its own number."""
    lengths = np.random.default_rng(0).lognormal(0.7, 1.1, 40_000).astype(int) + 1
    return write_documents(tmp_path_factory.mktemp("large") / "data", counting_documents(lengths), dtype="uint32")


@given(st.lists(st.booleans(), min_size=1).filter(any), st.data())
def test_a_selection_counts_as_a_list_of_its_numbers_does(chosen, data):
    numbers = np.flatnonzero(chosen)
    selection, outer = Selection(numbers, np.ones(len(numbers))), np.arange(len(chosen) + 1)
    assert selection.outer_of(np.arange(len(numbers))).tolist() == numbers.tolist()
    assert selection.count_before(outer).tolist() == numbers.searchsorted(outer).tolist()
    assert selection.has(outer).tolist() == [*chosen, False]
    start, stop = sorted(data.draw(st.lists(st.integers(0, len(numbers)), min_size=2, max_size=2)))
    ranges = [range(first, first + count) for _, first, count in selection.ranges(start, stop)]
    assert list(itertools.chain(*ranges)) == numbers[start:stop].tolist()


@pytest.mark.parametrize("shares", [(99, 1), (0.5, 0.3, 0.2), (1, 0, 9)])
def test_each_part_has_its_share_from_hundreds_of_places(large, shares):
    parts = large.split(*shares, seed=3)
    assert np.array_equal(np.sort(np.concatenate(list(map(tokens_of, parts)))), tokens_of(large))
    assert sum(part.num_documents for part in parts) == large.num_documents
    for part, share in zip(parts, shares, strict=True):
        assert part.num_tokens == pytest.approx(large.num_tokens * share / sum(shares), rel=0.02)
        assert share == 0 or places(part) >= 256
    quarters = np.histogram(tokens_of(parts[-1]), 4, (0, large.num_tokens))[0]
    assert quarters.min() > parts[-1].num_tokens / 8
    assert not np.array_equal(tokens_of(large.split(*shares, seed=4)[-1]), tokens_of(parts[-1]))


def test_a_seed_always_draws_the_same(large):
    assert large.split(0.99, 0.01, seed=0)[1].read(0, 3).tolist() == large.split(99, 1, seed=0)[1].read(0, 3).tolist()
    drawn = [large.split(99, 1, seed=0)[1], large.take("2k", seed=0)]
    assert [(part.num_documents, part.num_tokens, int(tokens_of(part).sum())) for part in drawn] == [
        (408, 1673, 138529491),
        (488, 2001, 169351183),
    ]


def test_a_smaller_take_lies_inside_a_larger_one(large):
    sizes = [300, 301, 2000, "10k", "0.1M", large.num_tokens]
    takes = [large.take(size, seed=1) for size in sizes]
    assert all(set(tokens_of(small)) <= set(tokens_of(big)) for small, big in itertools.pairwise(takes))
    assert [part.num_tokens for part in takes[2:]] == pytest.approx([2000, 10**4, 10**5, large.num_tokens], rel=0.02)
    assert places(takes[3]) >= 256


def test_opening_reads_few_entries_and_then_none(large, monkeypatch):
    read, span = [], megatron_index.Index.span
    monkeypatch.setattr(megatron_index.Index, "span", lambda index, i: read.append(i) or span(index, i))
    monkeypatch.setattr(megatron_index.Index, "boundaries", None)
    first = large.split(1, 1, seed=77)[0].num_tokens
    assert 256 < len(read) < 8 * 256
    read.clear()
    assert large.split(1, 1, seed=77)[0].num_tokens == first and read == []


def test_appending_moves_no_document(tmp_path):
    texts = [f"{number} " + "x" * (number % 17) for number in range(3000)]
    old = pretokenize(write_jsonl(tmp_path / "a.jsonl", texts[:1000]), tmp_path / "out", shard_size=8000)
    before = [texts_of(part) for part in old.split(9, 1, seed=5)]
    new = pretokenize(write_jsonl(tmp_path / "b.jsonl", texts[1000:]), tmp_path / "out", shard_size=8000, append=True)
    after = [texts_of(part) for part in new.split(9, 1, seed=5)]
    assert all(later[: len(earlier)] == earlier for earlier, later in zip(before, after, strict=True))
    earlier, later = old.split(9, 1, seed=5)[1]._source, new.split(9, 1, seed=5)[1]._source
    assert earlier.fingerprint in [source.fingerprint for source in later.before_append(earlier.num_tokens)]
    assert sorted(after[0] + after[1]) == sorted(texts) and 270 < len(after[1]) < 330


def test_small_shards_still_give_a_small_share(tmp_path):
    data = write_documents(tmp_path / "data", counting_documents([5] * 3000), range(10, 3000, 10))
    assert 60 < data.split(97, 3, seed=0)[1].num_documents < 120  # though no shard has enough for one


@settings(max_examples=cases(40, quick=20))
@given(
    lengths=st.lists(st.sampled_from([3, 0, 1, 2, 9, 40]), min_size=25, max_size=60),
    indexed=st.booleans(),
    packing=st.sampled_from(["concat", "concat", "best_fit", "pad"]),
    shuffle=st.sampled_from([False, "full", "block"]),
    again=st.sampled_from([None, "range", "split", "take"]),
    seed=st.integers(0, 9),
)
def test_a_part_is_a_dataset_of_its_documents(tmp_path_factory, lengths, indexed, packing, shuffle, again, seed):
    folder, lengths = tmp_path_factory.mktemp("part"), [7] * 12 + lengths + [1]
    written = [[*document[:-1], 0] if document else [] for document in counting_documents(lengths)]
    if indexed:
        data = write_documents(folder / "data", written, [5, 6], eos=0)
    else:
        write_bare(folder, np.array(list(itertools.chain(*written)), "u2"), [30, 31])
        data = pu.open_dataset(folder, dtype="u2", format="raw", eos=0)
    part = data.split(1, 4, seed=seed)[1]
    if again == "take":
        part = part.take(part.num_tokens * 3 // 4, seed=seed)
    elif again:
        part = part.split(1, 2, seed=seed if again == "split" else None)[1]
    tokens = tokens_of(part)
    documents = [own.tolist() for own in np.split(tokens, np.flatnonzero(tokens == 0) + 1)[:-1]]
    remaining = iter(written)
    assert all(document in remaining for document in documents) and sum(map(len, documents)) == len(tokens)
    assert not indexed or list(filter(None, documents_of(part))) == documents
    assert pu.Inspector(part).lengths()["documents"] == (part.num_documents or len(documents))

    rows, options = oracle.rows_of(documents, 5, packing, True), {"seq_len": 5, "batch_size": 2, "packing": packing}
    options |= {"shuffle": shuffle, "drop_last": False, "output": oracle.ALL_FIELDS, "pad_id": 0}
    seen = []
    with pu.Loader(part, backend="mmap", **options) as loader:
        for batch in map(oracle.as_lists, loader):
            ids = batch.pop("sample_ids")
            expected = [None if sample < 0 else rows[sample] for sample in ids]
            expected = oracle.batch_of(expected, 5, packed=packing != "concat", mask=True, pad_id=0, max_segments=None)
            assert batch == expected | {"source_ids": batch["source_ids"]}
            seen += [sample for sample in ids if sample >= 0]
    assert sorted(seen) == list(range(len(rows)))


def test_parts_mix_with_other_data_and_resume(large, counting, config):
    train, val = large.split(9, 1, seed=0)
    sources = {"bare": counting.split(1, 1, seed=2)[0], "val": val, "whole": counting}
    options = {"seq_len": 20, "batch_size": 8, "output": ["inputs", "source_ids", "sample_ids"], "config": config}
    with pu.Loader(pu.Mixture(sources, dict.fromkeys(sources, 1)), **options) as loader:
        for batch in take(loader, 20):
            for row, source, sample in zip(*batch.values(), strict=True):
                assert np.array_equal(row, list(sources.values())[source].read(20 * sample, 20 * sample + 20))
    state = json.loads(json.dumps(pu.Loader(val, **options).state_dict()))
    pu.Loader(large.split(9, 1, seed=0)[1], **options).load_state_dict(state)
    for other in (train, large.split(9, 1, seed=1)[1], large.split(9, 1)[1]):
        with raises(ValueError, "other data"):
            pu.Loader(other, **options).load_state_dict(state)


def test_stored_order_with_views_asked_for(counting):
    part = counting.split(1, 1, seed=0)[0]
    options = {"seq_len": 7, "batch_size": 3, "shuffle": False, "output": "tokens", "dtype": "stored", "copy": False}
    got = np.ravel(list(pu.Loader(part, **options)))
    assert np.array_equal(got, tokens_of(part)[: len(got)]) and len(got) > part.num_tokens - 21


def test_a_remote_part_fetches_little_else(site, tmp_path):
    tokens = np.arange(2**20, dtype="u4")
    local = write_bare(tmp_path / "local", tokens).split(15, 1, seed=0)[1]
    part = pu.open_dataset(site.put(tmp_path / "local"), dtype="u4", format="raw").split(15, 1, seed=0)[1]
    options = {"seq_len": 64, "batch_size": 4, "shuffle": "block"}
    with pu.Loader(part, config=pu.Config(cache_dir=tmp_path / "cache"), **options) as loader:
        np.testing.assert_equal(list(loader), list(pu.Loader(local, **options)))
    assert sum(path.stat().st_size for path in (tmp_path / "cache").rglob("*")) < 2 * 4 * part.num_tokens


def test_a_slice_has_the_documents_with_those_numbers(tmp_path, counting):
    documents = counting_documents([3, 0, 0, 5, 2, 7, 1])
    data = write_documents(tmp_path / "data", documents, cuts=[2, 4])
    for start, stop in itertools.combinations(range(8), 2):
        if any(documents[start:stop]):
            part = data.slice(start, stop)
            assert [part.document(i).tolist() for i in range(part.num_documents)] == documents[start:stop]
            assert part.read(0, part.num_tokens).tolist() == list(itertools.chain(*documents[start:stop]))
    assert data.slice(3, 7).slice(1, 2).document(0).tolist() == documents[4]
    for start, stop in [(2, 2), (4, 3), (0, 8)]:
        with raises(IndexError, f"documents {start} up to {stop}", "the 7 of"):
            data.slice(start, stop)
    with raises(ValueError, "all empty"):
        data.slice(1, 3)
    with raises(ValueError, "does not record where documents end", "split"):
        counting.slice(0, 1)


def test_mistakes(large):
    with raises(ValueError, "'10 billion'", "'10B'"):
        large.take("10 billion")
    with raises(ValueError, "cannot be taken", "Take fewer"):
        large.take("1T")
    with raises(ValueError, "would be empty"):
        large.split(10**9, 1, seed=0)
    with raises(ValueError, "too small"):
        pu.Loader(large.split(1, 0, seed=0)[1], seq_len=4, batch_size=1)
