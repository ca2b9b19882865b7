"""`without`: the same batches, with padding and no loss in the place of some documents."""

import pickle

import masked
import numpy as np
import pytest
from effort import cases
from helpers import counting_documents, pretokenize, raises, take, write_bare, write_documents, write_jsonl
from hypothesis import given, settings
from hypothesis import strategies as st

import plast_uring as pu
from plast_uring.dataset import leaving_out

PAIRS = ["inputs", "targets", "loss_mask", "num_targets", "sample_ids"]
LABELS = ["input_ids", "labels", "position_ids", "cu_seqlens"]


def expected(batch, gone, pad_id):
    """From the batch of the whole dataset, whose ids all differ. `gone` has the ids that are left out."""
    batch = dict(batch)
    name = "inputs" if "inputs" in batch else "input_ids"
    is_gone = np.isin(batch[name], gone)
    batch[name] = np.where(is_gone, pad_id, batch[name])
    if "labels" in batch:
        batch["labels"] = np.where(is_gone | np.pad(is_gone[:, :-1], ((0, 0), (1, 0))), -100, batch["labels"])
    else:
        batch["targets"] = np.where(is_gone | np.isin(batch["targets"], gone), -100, batch["targets"])
        batch |= {"loss_mask": batch["targets"] != -100, "num_targets": (batch["targets"] != -100).sum()}
    return batch


def compare(whole, less, gone, **options):
    options = {"seq_len": 8, "batch_size": 2, "pad_id": 0, "output": PAIRS} | options
    options["config"] = pu.Config(ring_size="96KiB")
    with pu.Loader(whole, **options) as before, pu.Loader(less, **options) as after:
        for old, new in zip(take(before, 12), take(after, 12), strict=True):
            np.testing.assert_equal(dict(new), expected(old, gone, options["pad_id"]))
        assert before.state_dict() == after.state_dict()


@settings(max_examples=cases(40, quick=20))
@given(st.integers(0, 2**32), st.data())
def test_any_documents_of_any_data_become_padding(tmp_path_factory, seed, data):
    rng, folder = np.random.default_rng(seed), tmp_path_factory.mktemp("without")
    documents = counting_documents(rng.integers(1, data.draw(st.sampled_from([4, 20, 200])), 120))
    packing = data.draw(st.sampled_from(["concat", "best_fit", "pad"]))
    if data.draw(st.booleans()):
        masks = [rng.random(len(document)) < 0.7 for document in documents]
        whole = pu.open_dataset(masked.write_datatrove(folder, documents, masks), dtype="uint16")
    else:
        whole = write_documents(
            folder / "data", documents, [1, 50, 51], data.draw(st.sampled_from(["uint16", "uint32"]))
        )
    whole = data.draw(st.sampled_from([whole, whole.split(1, 3)[1], whole.split(1, 3, seed=1)[1]]))
    numbers = rng.integers(0, whole.num_documents, data.draw(st.sampled_from([0, 1, 20, 300])))
    less = pickle.loads(pickle.dumps(whole.without(numbers[::2]).without(numbers[1::2].tolist())))
    gone = [token for number in numbers for token in whole.document(number)]
    for number in range(0, whole.num_documents, 9):
        assert np.array_equal(less.mask(number), whole.mask(number) & (number not in numbers))
    if data.draw(st.booleans()):
        other = write_documents(folder / "other", counting_documents([30] * 9, 50_000), dtype="uint32")
        whole, less = (pu.Mixture({"a": other, "b": own}, {"a": 1, "b": 2}) for own in (whole, less))
    options = {
        "seq_len": st.sampled_from([1, 7, 16]),
        "output": st.sampled_from([PAIRS, LABELS]),
        "pad_id": st.sampled_from([0, 65_000, 300_000]),
        "shuffle": st.sampled_from([False, "full", "block"]),
        "mask_boundaries": st.booleans(),
        "backend": st.sampled_from(["auto", "mmap"]),
    }
    compare(whole, less, gone, packing=packing, **data.draw(st.fixed_dictionaries(options)))


@pytest.mark.parametrize("entries", [1, 10**6], ids=["looked up", "scanned"])
def test_at_a_url(tmp_path, site, monkeypatch, entries):
    monkeypatch.setattr(leaving_out, "_ENTRIES_PER_LOOKUP", entries)
    monkeypatch.setattr(leaving_out.documents, "_WINDOW", 4)
    documents = counting_documents([*range(1, 12), 0, *range(12, 20)])
    write_documents(tmp_path / "data", documents, [9])
    whole, numbers = pu.open_dataset(site.put(tmp_path / "data")), {0, 8, 11, 13, 19}
    compare(whole, whole.without(numbers), [token for number in numbers for token in documents[number]])


def test_it_holds_for_the_epoch_that_began_before_an_append(tmp_path):
    old = pretokenize(write_jsonl(tmp_path / "a.jsonl", ["a" * 30, "b" * 30] * 5), tmp_path / "data")
    new = pretokenize(write_jsonl(tmp_path / "b.jsonl", ["b" * 30, "c" * 30]), tmp_path / "data", append=True)
    loader = pu.Loader(new.without([1, 3, 5, 7, 9, 10]), seq_len=8, batch_size=1)
    take(before := pu.Loader(old, seq_len=8, batch_size=1), 1)
    loader.load_state_dict(before.state_dict())
    for letters in ("a", "ac"):
        assert {chr(token) for batch in loader for token in np.ravel(batch) if 0 <= token < 128} == set(letters)


def test_mistakes_are_refused(tmp_path):
    data = write_documents(tmp_path / "data", counting_documents([9] * 9))
    for given_, error, words in (
        ([9], IndexError, "no document 9"),
        ([-1], IndexError, "no document -1"),
        ([True, False], TypeError, "flatnonzero"),
        ([1.5], TypeError, "numbers"),
        (3, TypeError, "list"),
        ("3", TypeError, "list"),
    ):
        with raises(error, words):
            data.without(given_)
    for options, words in (
        ({"output": "tokens"}, "no field to mark the padding"),
        ({"dtype": "uint16"}, "cannot hold"),
    ):
        with raises(ValueError, words):
            pu.Loader(data.without([0]), seq_len=4, batch_size=1, **options)
    with raises(pu.PlastError, "does not record", "Convert"):
        write_bare(tmp_path / "bare", np.arange(9, dtype="u2")).without([0])
