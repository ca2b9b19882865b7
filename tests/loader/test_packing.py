"""Document boundaries, packing and splits."""

import collections
import itertools
import json
import os
import pickle
import shutil
import subprocess
import time

import numpy as np
import oracle
import pytest
from effort import cases
from helpers import URING_PROBLEM, counting_documents, needs, python_command, raises, take, write_bare, write_documents
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from lockstep import reader_first

import plast_uring as pu
from plast_uring import order
from plast_uring.dataset import documents as documents_module
from plast_uring.deliver.host import HostBatches
from plast_uring.loader.samples import indexes
from plast_uring.order import Packer

EOS = 0


def load(data, seq_len=8, batch_size=1, **options):
    return pu.Loader(data, seq_len=seq_len, batch_size=batch_size, **{"shuffle": False, "backend": "mmap", **options})


@st.composite
def sources(draw, folder, first_id):
    """A dataset and its documents: with an index and perhaps empty documents, or bare with a separator."""
    lengths = draw(st.lists(st.integers(0, 4) | st.integers(1, 30), min_size=4, max_size=25))
    dtype = draw(st.sampled_from(["uint16", "uint32"]))
    documents = counting_documents([*lengths, 14], first_id + (70_000 if dtype == "uint32" else 0))
    if draw(st.booleans()):
        cuts = draw(st.sets(st.sampled_from([i for i, length in enumerate(lengths[:-1], 1) if length] or [None])))
        return write_documents(folder, documents, sorted(cuts - {None}), dtype, EOS), documents
    documents = [[*document, EOS] for document in documents[:-1]] + documents[-1:]
    tokens = np.array(list(itertools.chain(*documents)), dtype)
    write_bare(folder, tokens, sorted(draw(st.lists(st.integers(0, len(tokens)), max_size=4))))
    return pu.open_dataset(folder, dtype=dtype, format="raw", eos=EOS), documents


@settings(max_examples=cases(150, quick=50))
@given(st.data())
@pytest.mark.filterwarnings("ignore:.*(never ends|order=2|sizes that fit):RuntimeWarning")
def test_any_combination_equals_the_oracle_and_resumes_on_other_ranks(tmp_path_factory, data):
    folder, draw = tmp_path_factory.mktemp("any"), data.draw
    datasets, corpora = zip(
        *(draw(sources(folder / str(n), 1 + 1000 * n)) for n in range(draw(st.integers(1, 3)))), strict=True
    )
    names = [f"source {n}" for n in range(len(datasets))]
    mixed = len(datasets) > 1
    source = datasets[0]
    if mixed:
        source = pu.Mixture(dict(zip(names, datasets, strict=True)), {n: draw(st.integers(1, 5)) for n in names})
    fields = [*draw(st.sets(st.sampled_from(oracle.ALL_FIELDS[:8]), min_size=1)), "source_ids", "sample_ids"]
    seq_len, packing = draw(st.integers(1, 12)), draw(st.sampled_from(["concat", "best_fit", "pad"]))
    mask, limit = draw(st.sampled_from([None, True, False])), draw(st.sampled_from([None, 100]))
    backend = "mmap" if URING_PROBLEM else draw(st.sampled_from(["mmap", "uring"]))
    options = {"output": fields, "packing": packing, "mask_boundaries": mask, "max_segments": limit, "pad_id": 7}
    options |= {"shuffle": draw(st.sampled_from([False, "full", "block"])), "drop_last": False, "backend": backend}
    options |= {
        "dtype": draw(st.sampled_from(["int32", "int64"])),
        "config": pu.Config(direct=draw(st.booleans()), ring_size="96KiB"),
    }
    if options["shuffle"] == "block":
        options["block_samples"] = 2
    if mask is None:
        mask = not {"position_ids", "segment_ids", "cu_seqlens", "max_seqlen"}.isdisjoint(fields)
    rows = [oracle.rows_of(corpus, seq_len, packing, "targets" in fields) for corpus in corpora]

    def ids_of(batch):
        """After checking that the batch holds what its ids say."""
        batch = oracle.as_lists(batch)
        ids = list(zip(batch.pop("source_ids"), batch.pop("sample_ids"), strict=True))
        chosen = [None if sample < 0 else rows[number][sample] for number, sample in ids]
        expected = oracle.batch_of(chosen, seq_len, packed=packing != "concat", mask=mask, pad_id=7, max_segments=limit)
        assert batch == {name: expected[name] for name in batch}
        return ids

    with load(source, seq_len, 6, **options) as loader:
        steps = min(len(loader), 12) if mixed else len(loader)
        states = [json.dumps(loader.state_dict())]
        unbroken = []
        for batch in itertools.islice(loader, steps):
            unbroken.append(ids_of(batch))
            states.append(json.dumps(loader.state_dict()))
        assert ids_of(loader.batch_at(steps - 1)) == unbroken[-1]
    for number, of_source in enumerate(rows):
        drawn = [sample for step in unbroken for which, sample in step if which == number]
        epochs = [drawn[at : at + len(of_source)] for at in range(0, len(drawn), len(of_source))]
        assert all(len(set(epoch)) == len(epoch) for epoch in epochs) and (mixed or len(drawn) == len(of_source))

    done, world_size, shares = draw(st.integers(0, steps - 1)), draw(st.sampled_from([2, 3])), []
    for rank in range(world_size):
        with load(source, seq_len, 6 // world_size, rank=rank, world_size=world_size, **options) as loader:
            loader.load_state_dict(json.loads(states[done]))
            shares.append([ids_of(batch) for batch in itertools.islice(loader, steps - done)])
    assert [list(itertools.chain(*step)) for step in zip(*shares, strict=True)] == unbroken[done:]


def test_boundaries_come_from_the_index_and_not_from_the_eos(tmp_path):
    data = write_documents(tmp_path / "data", [[5, 6, 9], [7, 9, 8, 4, 9], [1, 9]], eos=9)
    assert oracle.as_lists(load(data, output=oracle.ALL_FIELDS[1:8]).batch_at(0)) == {
        "input_ids": [[5, 6, 9, 7, 9, 8, 4, 9]],
        "targets": [[6, 9, -100, 9, 8, 4, 9, -100]],
        "labels": [[-100, 6, 9, -100, 9, 8, 4, 9]],
        "position_ids": [[0, 1, 2, 0, 1, 2, 3, 4]],
        "segment_ids": [[1, 1, 1, 2, 2, 2, 2, 2]],
        "cu_seqlens": [0, 3, 8],
        "max_seqlen": 5,
    }
    inputs, targets = load(data, 4, packing="pad").batch_at(0)
    assert (inputs.tolist(), targets.tolist()) == ([[5, 6, 9, 9]], [[6, 9, -100, -100]])  # the real EOS is a target


def test_best_fit_loses_nothing(tmp_path):
    data = write_documents(tmp_path / "data", counting_documents([1, 7, 8, 9, 25]))
    inputs, targets = load(data, batch_size=7, packing="best_fit").batch_at(0)
    assert sorted(inputs[inputs > 0]) == list(range(1, 51))
    assert set(range(1, 51)) - set(targets.flat) == {1, 2, 9, 17, 25, 26, 34, 42, 50}


def rows_of_best_fit_decreasing(lengths, seq_len):
    """Over the whole corpus, with a count of rows for each amount of room."""
    rooms, rows = np.zeros(seq_len + 1, int), int((lengths // seq_len).sum())
    for length, count in sorted(collections.Counter((lengths % seq_len).tolist()).items(), reverse=True):
        for _ in range(count if length else 0):
            room = length + int((rooms[length:] > 0).argmax())
            if not rooms[room]:
                room, rows = seq_len, rows + 1
            else:
                rooms[room] -= 1
            rooms[room - length] += 1
    return rows


@pytest.mark.parametrize(
    ("seq_len", "typical", "arrange"),
    [(256, 60, np.copy), (256, 150, np.copy), (256, 3000, np.copy), (1024, 3, np.copy), (256, 100, np.sort)],
)
def test_groups_pad_within_a_point_of_the_whole_corpus(seq_len, typical, arrange):
    lengths = np.ceil(np.random.default_rng(1).lognormal(np.log(typical), 0.7, 150_000)).astype(np.int64)
    groups = []
    packer = Packer(seq_len, True, lambda records, entries: groups.append(len(entries)))
    packer.add(np.cumsum(arrange(lengths)))
    packer.flush()
    ours, best = (
        lengths.sum() / (rows * seq_len) for rows in (packer.rows, rows_of_best_fit_decreasing(lengths, seq_len))
    )
    assert len(groups) > 1 and max(groups) <= 2**16 + 256 and ours > best - 0.01


@pytest.mark.parametrize("seq_len", [1, 63, 64, 4095, 4096, 2**18 - 1, 2**18, 2**20])
def test_long_rows_are_packed_as_the_oracle_packs_them(seq_len):
    lengths = np.ceil(seq_len * np.random.default_rng(seq_len).random(120) ** 4).astype(np.int64)
    ends, parts = np.cumsum(lengths), []
    packer = order.Packer(seq_len, True, lambda *group: parts.extend(part.tobytes() for part in group))
    packer.add(ends)
    packer.flush()
    plan, rows = np.frombuffer(b"".join(parts), np.uint8), np.arange(packer.rows)[None]
    table = np.array([[plan.ctypes.data, packer.record_bytes, packer.rows, 0, ends[-1], 1]])
    spans, first, _, _ = order.unpack(table, np.zeros_like(rows), rows, seq_len, seq_len)
    found = np.split(np.searchsorted(ends, spans[:, 0], "right"), first[1:-1])
    assert [row.tolist() for row in found] == oracle.best_fit_decreasing(lengths.tolist(), seq_len)


def test_a_plan_of_many_groups_keeps_every_token_and_is_pinned(tmp_path, monkeypatch):
    monkeypatch.setattr(documents_module, "_WINDOW", 1000)
    lengths = np.arange(70_000) ** 2 % 3 + 1
    data = write_documents(tmp_path / "data", counting_documents(lengths), [1000, 3000, 68_001], "uint32")
    loader = load(data, 7, 512, packing="best_fit", output=["input_ids", "position_ids"], shuffle=True, drop_last=False)
    tokens, positions = (np.concatenate(field) for field in zip(*(batch.values() for batch in loader), strict=True))
    assert np.array_equal(np.sort(tokens[tokens > 0]), np.arange(1, lengths.sum() + 1))
    assert np.array_equal(np.sort(tokens[(tokens > 0) & (positions == 0)]), np.cumsum([1, *lengths[:-1]]))
    assert (loader.state_dict()["plan"], tokens[0, 1:3].tolist()) == ("0c09833541d48cd3", [40313, 40314])


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAST_URING_CACHE_DIR", str(tmp_path / "cache"))
    return write_documents(tmp_path / "data", counting_documents([3, 5, 2, 11, 1, 6, 4, 8] * 4), [10])


def test_a_plan_is_made_once_and_outside_the_dataset(data, tmp_path, monkeypatch):
    before = sorted(os.listdir(tmp_path / "data"))
    code = """
        import fcntl, os, sys, time, plast_uring as pu
        from plast_uring.dataset import documents
        ends, flock, arrivals = documents.ends, fcntl.flock, sys.argv[2]
        def arrive(*args):
            open(f"{arrivals}/{os.getpid()}", "w").close()
            flock(*args)
        def scan_once_all_have_missed_the_plan(data):
            print("scanned")
            while len(os.listdir(arrivals)) < 3:
                time.sleep(0.01)
            return ends(data)
        fcntl.flock, documents.ends = arrive, scan_once_all_have_missed_the_plan
        pu.Loader(sys.argv[1], seq_len=8, batch_size=1, packing="best_fit", backend="mmap").batch_at(0)
    """
    (tmp_path / "arrivals").mkdir()
    command = python_command(code, tmp_path / "data", tmp_path / "arrivals")
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(3)]
    assert sorted((rank.communicate()[0], rank.returncode) for rank in ranks) == [(b"", 0), (b"", 0), (b"scanned\n", 0)]
    monkeypatch.setattr(documents_module, "ends", None)
    loader = load(data, packing="best_fit")
    np.testing.assert_equal(list(pickle.loads(pickle.dumps(loader))), list(loader))
    assert sorted(os.listdir(tmp_path / "data")) == before


def test_an_abandoned_draft_of_a_plan_is_removed_and_one_in_use_is_not(data, tmp_path):
    (plans := tmp_path / "cache/plans").mkdir(parents=True)
    for name in ("old", "new"):
        (plans / f"{name}.unfinished").touch()
    os.utime(plans / "old.unfinished", (0, 0))
    load(data, packing="best_fit")
    assert [path.stem for path in plans.glob("*.unfinished")] == ["new"]


def test_a_plan_with_damage_in_any_field_is_made_again(data, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda fd: None)
    loader = load(data, packing="best_fit")
    state, expected = loader.state_dict(), list(loader)
    (path,) = (tmp_path / "cache/plans").glob("*.v?")
    content = path.read_bytes()
    for at in range(0, len(content), 5):  # which meets each field of the trailer
        path.unlink()
        path.write_bytes(content[:at] + bytes([content[at] ^ 1 << at % 8]) + content[at + 1 :])
        loader = load(data, packing="best_fit")
        loader.load_state_dict(state)
        np.testing.assert_equal(list(loader), expected)


@pytest.mark.parametrize("damage", [lambda file: file.truncate(0), lambda file: file.write(bytes(40))])
def test_a_plan_that_is_damaged_in_mid_run_is_made_again(data, tmp_path, damage):
    loader = load(data, packing="best_fit")
    expected = [loader.batch_at(step) for step in range(len(loader))]
    with open(*(tmp_path / "cache/plans").glob("*.v?"), "r+b") as file:
        damage(file)
    np.testing.assert_equal(list(loader), expected)


def test_a_plan_whose_folder_is_deleted_while_it_is_made(data, tmp_path, monkeypatch):
    ends, folders = documents_module.ends, [tmp_path / "cache"]
    monkeypatch.setattr(documents_module, "ends", lambda data: (folders and shutil.rmtree(folders.pop())) or ends(data))
    assert list(load(data, packing="best_fit")) and not folders


@pytest.mark.parametrize("packing", ["concat", "best_fit"])
def test_a_damaged_index_never_gives_a_wrong_boundary(data, tmp_path, packing):
    options = {"packing": packing, "output": ["input_ids", "position_ids"]}
    expected, path = list(load(data, **options)), tmp_path / "data/shard_00000.idx"
    content = path.read_bytes()
    for at in range(34 + 12 * 10):
        path.write_bytes(content[:at] + bytes([content[at] ^ 1 << at % 8]) + content[at + 1 :])
        os.utime(path, ns=(at, at))
        batches = []
        with raises(ValueError, path, "damaged"):
            batches.extend(load(tmp_path / "data", **options))
        np.testing.assert_equal(batches, expected[: len(batches)])


def test_an_index_that_is_truncated_in_mid_run_is_an_error(tmp_path):
    data = write_documents(tmp_path / "data", counting_documents([5] * 10_000))
    loader = load(data, 500, 10, output=["position_ids"], repeat=True, config=pu.Config(ring_size=1))
    take(loader, 2)
    os.truncate(tmp_path / "data/shard_00000.idx", 100)
    with raises(ValueError, "shard_00000.idx", "truncated"):
        take(loader, 1000)


def test_more_shards_than_may_be_mapped(tmp_path, monkeypatch):
    monkeypatch.setattr(indexes, "_MAX_MAPPINGS", 4)
    data = write_documents(tmp_path / "data", counting_documents([3] * 100), range(2, 100, 2))
    for batch in load(data, output=["input_ids", "position_ids"], shuffle=True):
        assert (batch["position_ids"] == np.minimum((batch["input_ids"] - 1) % 3, np.arange(8))).all()


def test_the_limit_on_mapped_indexes_counts_all_loaders(tmp_path, monkeypatch):
    monkeypatch.setattr(indexes, "_MAX_MAPPINGS", 64)
    monkeypatch.setattr(indexes, "_held", {})
    data = write_documents(tmp_path / "data", counting_documents([8] * 200), range(1, 200))
    loaders = [load(data, output=["position_ids"], shuffle=True) for _ in range(4)]
    for loader in loaders:
        assert all((batch["position_ids"] == np.arange(8)).all() for batch in loader)
    with open("/proc/self/maps") as maps:
        assert 0 < sum(str(tmp_path) in line and ".idx" in line for line in maps) <= 64


def test_a_state_from_other_documents_is_refused(tmp_path):
    write_bare(tmp_path, np.arange(100, dtype="u2") % 7)
    one, other = (load(pu.open_dataset(tmp_path, dtype="u2", eos=eos), packing="pad") for eos in (5, 6))
    with raises(ValueError, "packed into other rows"):
        other.load_state_dict(one.state_dict())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"packing": "best_fit", "output": "tokens"}, "no field to mark the padding"),
        ({"packing": "pad", "dtype": "stored"}, "-100"),
        ({"mask_boundaries": True, "dtype": "stored"}, "-100"),
        ({"output": "transformers", "dtype": "uint32"}, "-100"),
        ({"output": ["position_ids"], "dtype": "uint16", "seq_len": 70_000}, "too small for position_ids"),
        ({"output": ["cu_seqlens"], "batch_size": 4, "max_segments": 3}, "whole batch"),
        ({"mask_boundaries": "yes"}, "True or False"),
    ],
)
def test_what_cannot_be_marked_is_refused(data, options, words):
    with raises(ValueError, words):
        load(data, **options)


@pytest.mark.parametrize("options", [{"packing": "pad"}, {"output": ["segment_ids"]}, {"mask_boundaries": True}])
def test_data_without_documents_asks_for_the_eos(counting, options):
    with raises(ValueError, "eos="):
        load(counting, **options)


def test_a_slow_consumer_gets_the_same_batches_ready_made(data, monkeypatch):
    ready, fields = [], HostBatches.fields
    options = {"output": oracle.ALL_FIELDS, "repeat": True, "shuffle": True, "batch_size": 2}
    expected = take(load(data, **options), 60)
    monkeypatch.setattr(
        HostBatches, "fields", lambda self, step: ready.append(step in self._ready) or fields(self, step)
    )
    reader_first(monkeypatch)
    with load(data, **options) as loader:  # a sleep may take longer, and that only makes the consumer slower
        batches = [(time.sleep(0.003), batch)[1] for batch in itertools.islice(loader, 60)]
    np.testing.assert_equal(batches, expected)
    assert any(ready)


@pytest.mark.parametrize("packing", ["concat", "best_fit"])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_transformers_model_has_the_loss_of_the_documents_one_by_one(data, packing, attention):
    transformers, torch = needs("transformers"), needs("torch")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=200, initializer_range=0.5, attn_implementation=attention, **sizes)
    model = transformers.LlamaForCausalLM(config).eval()
    batch = load(data, 13, 12, packing=packing, output="transformers", framework="torch").batch_at(0)
    rows = oracle.rows_of([data.document(i).tolist() for i in range(32)], 13, packing, False)[:12]
    pieces = [torch.tensor([piece]) for row, _, _ in rows for piece in row if len(piece) > 1]
    with torch.no_grad():
        total = sum(model(piece, labels=piece).loss * (piece.numel() - 1) for piece in pieces)
        expected = total / sum(piece.numel() - 1 for piece in pieces)
        torch.testing.assert_close(model(**batch).loss, expected)
        assert not torch.isclose(model(batch["input_ids"], labels=batch["labels"]).loss, expected, rtol=1e-3)


def test_jit_compiles_once(data):
    traces = []
    step = needs("jax").jit(lambda batch: traces.append(batch))
    fields = [name for name in oracle.ALL_FIELDS if name != "max_seqlen"]
    for batch in load(data, 8, 3, output=fields, packing="best_fit", max_segments=12, framework="jax", drop_last=False):
        assert batch["cu_seqlens"].dtype == "int32"
        step(batch)
    assert len(traces) == 1


@given(st.data())
def test_splits_are_consecutive_and_keep_documents_whole(tmp_path_factory, data):
    whole, documents = data.draw(sources(tmp_path_factory.mktemp("split") / "data", 1))
    shares = data.draw(st.lists(st.integers(1, 4), min_size=2, max_size=3))
    try:
        parts = whole.split(*(share / sum(shares) for share in shares))
    except ValueError as error:
        assume("would be empty" not in str(error))
        raise
    ends = np.cumsum([part.num_tokens for part in parts])
    assert set(ends) <= set(np.cumsum([len(document) for document in documents]))
    assert np.abs(ends - np.cumsum(shares) * whole.num_tokens / sum(shares)).max() <= 32
    assert [token for part in parts for token in part.read(0, part.num_tokens)] == list(itertools.chain(*documents))
    if whole.num_documents is not None:
        assert [part.document(i).tolist() for part in parts for i in range(part.num_documents)] == documents
    pieces = []
    for part in parts:
        for batch in load(part, 40, packing="pad", output=["input_ids", "segment_ids"]):
            pieces.append(batch["input_ids"][batch["segment_ids"] > 0].tolist())
        for copy in (True, False):
            tokens = [batch.item() for batch in load(part, 1, output="tokens", dtype="stored", copy=copy)]
            assert tokens == part.read(0, part.num_tokens).tolist()
    assert pieces == [document for document in documents if document]


def test_splits_are_other_data_and_refuse_doubtful_shares(counting):
    train, validation = counting.split(1, 1)
    assert (train.num_tokens, validation.split(0.25, 0.75)[1].read(0, 1).tolist()) == (5004, [6255])
    with raises(ValueError, "other data"):
        load(validation).load_state_dict(load(train).state_dict())
    with raises(IndexError):
        train.read(0, 5005)
    for shares in ((), (0.9,), (0.5, 0.2), (1.5, -0.5), (1, 0), ("a", "b"), (float("nan"), 1), (1e-9, 1)):
        with raises(ValueError):
            counting.split(*shares)
