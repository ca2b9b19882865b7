"""Loading data with loss masks. test_any_loader.py compares its batches with the oracle's in all combinations."""

import json
import pickle

import masked
import numpy as np
import oracle
import pytest
from fake_cupy import Gpu
from helpers import raises, take
from rigs import Double, refusing_a_wrong_kernel
from servers import on

import plast_uring as pu

DOCUMENTS, MASKS = masked.conversations(0, 60, 70)
SMALL = {"seq_len": 70, "batch_size": 3}
FIELDS = [*oracle.ALL_FIELDS, *oracle.LOSS_FIELDS]


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return masked.write_native(tmp_path_factory.mktemp("chat") / "data", DOCUMENTS, MASKS, shard_size=1000)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return masked.write_native(tmp_path_factory.mktemp("text") / "data", masked.conversations(1, 20, 200)[0], None)


def check(batches, documents=None):
    rows = oracle.rows_of(documents or oracle.with_masks(DOCUMENTS, MASKS), 70, "best_fit", True)
    for batch in batches:
        ids = batch["sample_ids"].tolist()
        expected = oracle.batch_of([rows[i] for i in ids], 70, packed=True, mask=True, pad_id=3, loss_of="targets")
        assert oracle.as_lists(batch) == expected | {"sample_ids": ids, "source_ids": [0] * len(ids)}
        assert type(batch["num_targets"]) is int


@pytest.mark.parametrize("framework", ["cupy", "torch", "jax"])
def test_a_gpu_applies_the_masks_in_one_launch(chat, framework, monkeypatch):
    rig = Double(framework, Gpu(seed=1), monkeypatch)
    with pu.Loader(chat, output=FIELDS, **SMALL, **rig.options) as loader:
        rig.gpu.calls.clear()
        batches = take(loader, 8)
        assert sum(name == "launch" for _, name in rig.gpu.calls) == 8
    check(rig.fetch(batches))


@pytest.mark.parametrize(
    ("right", "wrong", "field"),
    [
        ("(bit == NEXT_BIT)", "0", "targets"),
        ("bit != NO_BIT", "bit == NEXT_BIT", "labels"),
        ("e)1;", "e)2;", "loss_mask"),
    ],
)
def test_a_kernel_that_gets_masks_wrong_is_refused_at_once(chat, monkeypatch, right, wrong, field):
    with refusing_a_wrong_kernel(monkeypatch, right, wrong, field):
        pu.Loader(chat, output=FIELDS, framework="cupy", **SMALL)


@on("http")
@pytest.mark.parametrize("name", ["plast_uring u2", "arrow assistant_masks padded"])
def test_masks_come_from_a_url(site, tmp_path, name):
    url = site.put(masked.WRITERS[name](tmp_path / "data", DOCUMENTS, MASKS))
    data = pu.open_dataset([f"{url}/0.arrow", f"{url}/1.arrow"] if name.startswith("arrow") else url, eos=3)
    with pu.Loader(data, output=FIELDS, **SMALL) as loader:
        check(take(pickle.loads(pickle.dumps(loader)), 5))


def test_a_seeded_part_keeps_its_masks(chat):
    part = pu.open_dataset(chat).split(2, 1, seed=0)[0]
    numbers = [DOCUMENTS.index(part.document(i).tolist()) for i in range(part.num_documents)]
    with pu.Loader(part, output=FIELDS, **SMALL) as loader:
        check(list(loader), oracle.with_masks([DOCUMENTS[i] for i in numbers], [MASKS[i] for i in numbers]))


def test_a_document_that_is_too_long_is_never_split(tmp_path):
    documents = [[4, 5], [6, 7, 8, 9], [10, 11, 12, 13, 14]]
    data = masked.write_native(tmp_path / "data", documents, [[0, 1], [0, 0, 1, 1], [1, 0, 0, 1, 1]])
    options = {"seq_len": 3, "batch_size": 1, "shuffle": False, "output": ["labels"]}
    with raises(ValueError, "2 document(s)", "the longest has 5 tokens", "too_long='drop'"):
        pu.Loader(data, **options)
    for too_long, rows in (("drop", [[-100, 5, -100]]), ("truncate", [[-100, 5, -100], [-100, -100, 8]])):
        with pu.Loader(data, too_long=too_long, **options) as loader:
            assert [batch["labels"][0].tolist() for batch in loader] == rows
    with raises(ValueError, "too_long has changed"):
        pu.Loader(data, too_long="drop", **options).load_state_dict(loader.state_dict())
    with raises(ValueError, "leaves nothing"):
        pu.Loader(data, too_long="drop", **options | {"seq_len": 1})


def test_an_output_must_show_the_mask(chat, tmp_path):
    for output in ("tokens", ["input_ids", "segment_ids"]):
        with raises(ValueError, "loss masks", "mask=None"):
            pu.Loader(chat, output=output, packing="concat", **SMALL)
    with raises(ValueError, "-100", "uint16"):
        pu.Loader(chat, packing="concat", dtype="stored", **SMALL)
    assert next(iter(pu.Loader(chat, dtype="stored", ignore_index=65535, **SMALL)))[1].max() == 65535
    web = masked.write_datatrove(tmp_path, DOCUMENTS, MASKS)
    for options in ({"output": "tokens"}, {"dtype": "stored"}):
        with pytest.warns(RuntimeWarning, match="loss will count all tokens"):
            loader = pu.Loader(web, **options, **SMALL)
        plain = pu.Loader(pu.open_dataset(web, mask=None), **options, **SMALL)
        np.testing.assert_equal(list(loader), list(plain))
        assert loader.state_dict() == plain.state_dict()


@pytest.mark.parametrize("name", ["parquet labels padded", "olmo"])
def test_a_state_from_before_masks_were_read_needs_mask_none(tmp_path, name):
    folder = masked.WRITERS[name](tmp_path, DOCUMENTS, MASKS)
    with pu.Loader(pu.open_dataset(folder, mask=None), **SMALL) as loader:
        take(loader, 2)
        state = loader.state_dict() | {"version": 1}
        del state["masked"], state["too_long"]
        following = take(loader, 1)
    with raises(ValueError, "0.1.0", "mask=None"):
        pu.Loader(folder, **SMALL).load_state_dict(state)
    with pu.Loader(pu.open_dataset(folder, mask=None), **SMALL) as loader:
        loader.load_state_dict(state)
        np.testing.assert_equal(take(loader, 1), following)
        with raises(ValueError, "had loss masks"):
            loader.load_state_dict(pu.Loader(folder, **SMALL).state_dict())


@pytest.mark.parametrize(("name", "packing"), [("text", "best_fit"), ("text", "pad"), ("chat", "concat")])
@pytest.mark.parametrize("framework", ["numpy", "cupy"])
def test_a_states_packing_beats_auto(request, monkeypatch, name, packing, framework):
    data, rig = request.getfixturevalue(name), Double("cupy", Gpu(), monkeypatch)
    with pu.Loader(data, packing=packing, **SMALL) as first, pu.Loader(data, framework=framework, **SMALL) as loader:
        at_start, own = loader.state_dict(), rig.fetch(take(loader, 2))
        take(first, 2)
        loader.load_state_dict(first.state_dict())
        np.testing.assert_equal(rig.fetch(take(loader, 3)), take(first, 3))
        assert loader.state_dict() == first.state_dict()
        loader.load_state_dict(at_start)
        np.testing.assert_equal(rig.fetch(take(loader, 2)), own)
        with raises(ValueError, "packing is"):
            first.load_state_dict(at_start)


def test_chat_that_joins_a_run_on_text_stays_whole_and_is_counted(chat, text):
    options = SMALL | {"output": ["inputs", "targets", "source_ids"]}
    with pu.Loader(pu.Mixture({"text": text}, {"text": 1}), **options) as loader:
        take(loader, 2)
        state = json.loads(json.dumps(loader.state_dict()))
    with pu.Loader(pu.Mixture({"text": text, "chat": chat}, {"text": 1, "chat": 2}), **options) as loader:
        loader.load_state_dict(state)
        batches, stats = take(loader, 23), loader.stats()
        assert (state["packing"], loader.state_dict()["packing"]) == ("concat", "auto")
    inputs, targets, sources = (np.concatenate([batch[name] for batch in batches]) for name in options["output"])
    assert (targets[sources == 0] != -100).all()
    rows = [masked.flat(pieces) for pieces, _, _ in oracle.rows_of(DOCUMENTS, 70, "best_fit", True)]
    assert all(row in [own + [3] * (70 - len(own)) for own in rows] for row in inputs[sources == 1].tolist())
    trained = [int((targets[sources == number] != -100).sum()) for number in (0, 1)]
    assert [own["trained_tokens"] for own in stats["sources"].values()] == trained
    assert stats["trained_tokens"] == sum(trained)


def test_text_on_the_fly_has_the_loss_fields(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "abc"}\n' * 50)
    output = ["loss_mask", "labels", "position_ids", "num_targets"]
    with pu.Loader(pu.TextStream(tmp_path, tokenizer="bytes"), seq_len=8, batch_size=1, output=output) as loader:
        (batch,) = take(loader, 1)
    assert batch["loss_mask"].tolist() == (batch["labels"] != -100).tolist() == [[0, 1, 1, 1] * 2]
    assert batch["num_targets"] == 6
