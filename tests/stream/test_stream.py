"""Text on the fly: its tokens, its order, its ranks and its states."""

import collections
import copy
import gzip
import itertools
import json
import os
import random
import resource
import shutil
import threading
import tracemalloc
from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
import oracle
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
import xxhash
from fake_cupy import Gpu
from helpers import FIXTURES, id_loader, needs, pretokenize, raises, run_quietly, take, texts_of, write_jsonl
from inline import inline_jobs  # noqa: F401
from rigs import Double, Real
from servers import on

import plast_uring as pu
from plast_uring.stream import dealing, files, walk, window_cache
from plast_uring.stream import rows as row_maker
from plast_uring.stream.lane import Lane
from plast_uring.text import lines, opening, parquet
from plast_uring.tokenizer import encoders


def documents(count, longest=60, tag="", seed=0):
    rng = random.Random(seed)
    return [f"{tag}{i} é " + rng.randbytes(rng.randrange(longest // 2)).hex() for i in range(count)]


def write(path, texts, group_rows=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"id": range(len(texts)), "text": texts}), path, row_group_size=group_rows)
    elif path.suffix == ".csv":
        path.write_text("text\n" + "".join(f"{text}\n" for text in texts))
    else:
        write_jsonl(path, texts)
        if path.suffix == ".gz":
            path.write_bytes(gzip.compress(path.read_bytes(), 1, mtime=0))
    return path


def stream(source, **options):
    return pu.TextStream(source, **{"tokenizer": "bytes", **options})


def loader(data, **options):
    data = data if isinstance(data, pu.TextStream) else stream(data)
    return pu.Loader(data, **{"seq_len": 50, "batch_size": 4, "output": "tokens", **options})


def first(data, steps, state=None, **options):
    with loader(data, **options) as made:
        if state is not None:
            made.load_state_dict(json.loads(json.dumps(state)))
        return np.array(take(made, steps))


def lane_texts(batches):
    """The finished documents of each lane, where each row of a batch has a lane to itself."""
    rows = np.transpose(batches, (1, 0, 2)).reshape(batches.shape[1], -1)
    return [
        np.where(row == 256, 0, row).astype("u1").tobytes().decode(errors="replace").split("\0")[:-1] for row in rows
    ]


def tokens_in(texts):
    return sum(len(text.encode()) + 1 for text in texts)


@pytest.fixture
def small_cuts(monkeypatch):
    """So that a little text has many pieces and windows."""
    monkeypatch.setattr(files, "PIECE_BYTES", 700)
    monkeypatch.setattr(files, "WINDOW_SIZE", 500)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder, texts = tmp_path_factory.mktemp("stream"), documents(600)
    for number, name in enumerate(["1.jsonl", "2.jsonl.gz", "3.parquet", "4.csv"]):
        write(folder / name, texts[150 * number :][:150], 7)
    return folder, texts


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Tokenizers with one vocabulary. It has no way to spell "x", and the second makes all letters small."""
    folder = tmp_path_factory.mktemp("tokenizers")
    vocabulary = {token: i for i, token in enumerate(["<s>", "</s>", *"abcdef0123456789é ", "ab", "00"])}
    model = {"type": "BPE", "vocab": vocabulary | {"far": 70_000}, "merges": ["a b", "0 0"]}
    for name, normalizer in (("plain", None), ("lower", {"type": "Lowercase"})):
        (folder / f"{name}.json").write_text(json.dumps({"version": "1.0", "normalizer": normalizer, "model": model}))
    return folder


def test_one_lane_in_stored_order_gives_the_batches_of_pretokenize(corpus, trained, tmp_path, small_cuts):
    source = [corpus[0], write(tmp_path / "odd.jsonl", ["", "ab", "xx", "a</s>b", "x"])]
    options = {"tokenizer": trained / "plain.json", "bos": "<s>", "eos": "</s>"}
    shape = {"seq_len": 33, "batch_size": 3, "shuffle": False, "output": oracle.ALL_FIELDS}
    data = pretokenize(source, tmp_path / "out", **options)
    with (
        pu.Loader(data, backend="mmap", **shape) as stored,
        loader(stream(source, **options), lanes=1, **shape) as made,
    ):
        assert isinstance(made, pu.Loader)
        np.testing.assert_equal(take(made, len(stored)), list(stored))
    twice = first(stream(source, **options), 2, lanes=1, shuffle=False, batch_size=1, seq_len=data.num_tokens)
    assert twice.tolist() == [[data.read(0, data.num_tokens).tolist()]] * 2


@pytest.mark.parametrize("name", ["mds_text", "litdata_text_arrow", "parquet_text_zephon_index"])
def test_other_tools_text(name, tmp_path):
    data = pretokenize(FIXTURES / name / "data", tmp_path)
    batch = first(FIXTURES / name / "data", 1, batch_size=1, seq_len=data.num_tokens)
    assert sorted(lane_texts(batch)[0]) == sorted(texts_of(data))


@pytest.mark.filterwarnings("ignore:the lanes of this TextStream")
@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("lanes", [2, 7])
@pytest.mark.parametrize("few", [0, 64])
def test_every_epoch_has_every_document_once(corpus, small_cuts, monkeypatch, shuffle, lanes, few):
    """A lane's epochs are told apart by its states."""
    monkeypatch.setattr(files, "_FEW_FILES", few)
    seen = collections.defaultdict(list)
    with loader(corpus[0], batch_size=lanes, seq_len=5, shuffle=shuffle) as made:
        batches, epochs = [], []
        while not epochs or min(epochs[-1]) < 2:
            batches.append(next(iter(made)))
            epochs.append([mark[1] for mark in made.state_dict()["marks"]])
    for lane, texts in enumerate(lane_texts(np.array(batches))):
        start = 0
        for text in texts:  # each is longer than a row, so the row in which it begins ends within it
            seen[epochs[start // 5][lane]].append(text)
            start += tokens_in([text])
    assert sorted(seen[0]) == sorted(seen[1]) == sorted(corpus[1])
    assert seen[0] != seen[1]


LAYOUTS = {
    "one file": {"a.jsonl": 3000},
    "one compressed file": {"a.jsonl.gz": 3000},
    "one row group": {"a.parquet": 3000},
    "very unequal files": {"a.jsonl.gz": 2900, "b.jsonl": 1, "c.parquet": 95, "d.csv": 4, "e.jsonl": 0},
    "many files": {f"{i}.jsonl": 1500 if i == 7 else 15 for i in range(100)},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_document_comes_far_more_often_than_another(tmp_path, layout):
    texts = []
    for name, count in LAYOUTS[layout].items():
        texts += (some := documents(count, tag=name))
        write(tmp_path / name, some)
    batches = first(tmp_path, 30, batch_size=16, seq_len=tokens_in(texts) // 160)  # three epochs
    for steps, allowed in ((8, {0, 1}), (12, {1, 2}), (30, {2, 3, 4})):
        counts = collections.Counter(itertools.chain(*lane_texts(batches[:steps])))
        assert set(counts) <= set(texts)
        assert {counts[text] for text in texts} <= allowed


def test_fewer_documents_than_lanes_come_equally_often_with_a_warning(tmp_path):
    texts = ["a" * 200, "bb", "c" * 30]
    with pytest.warns(RuntimeWarning, match="uneven shares"):
        batches = first(write(tmp_path / "a.jsonl", texts), 10, batch_size=6, seq_len=800)
    counts = collections.Counter(itertools.chain(*lane_texts(batches)))
    assert set(counts) == set(texts)
    assert max(counts.values()) < 1.3 * min(counts.values())


def test_a_seed_keeps_its_order(tmp_path, monkeypatch):
    """With the real cuts, and with other values for all that is only tuning."""
    texts = [f"{i:05d}" + "abcdefghij"[i % 10] * (i * 7919 % 1999) for i in range(7500)]
    write(tmp_path / "a.jsonl", texts[:2500])
    (tmp_path / "b.csv").write_text("text\n" + "\n".join(texts[2500:5000]))
    write(tmp_path / "c.jsonl", texts[5000:5100])
    source = stream(tmp_path)
    for _ in range(2):
        batches = first(source, 7, seq_len=200_000, seed=5)
        assert [int(some[0][:5]) for some in lane_texts(batches)] == [2134, 2621, 3180, 1411]
        assert xxhash.xxh3_64_hexdigest(batches.astype("<u2").tobytes()) == "d5bedf0f035e95e9"
        for module, name in [(lines, "BATCH_BYTES"), (window_cache, "_KEPT_SIZE"), (row_maker, "_CHUNK_TOKENS")]:
            monkeypatch.setattr(module, name, 77_777)
        monkeypatch.setattr(window_cache, "_SET_ASIDE_SIZE", 1)
        monkeypatch.setattr(row_maker, "_READING_THREADS", 1)
        monkeypatch.setattr(row_maker, "_CHARACTERS_PER_TOKEN", 1)
    parquet_batches = first(FIXTURES / "parquet_text_zephon_index/data", 9, seed=5)
    assert xxhash.xxh3_64_hexdigest(parquet_batches.astype("<u2").tobytes()) == "733b7a619669fb3b"
    assert lane_texts(first(source, 1, seq_len=5000, seed=6))[0][0] != lane_texts(batches)[0][0]


@pytest.mark.parametrize("lanes", [None, 6, 24, 18])
def test_global_batches_do_not_depend_on_the_world_size(corpus, small_cuts, lanes):
    source = stream(corpus[0])
    whole = first(source, 12, batch_size=12, lanes=lanes)
    for size in (2, 3, 6):
        ranks = [first(source, 12, batch_size=12 // size, lanes=lanes, rank=r, world_size=size) for r in range(size)]
        np.testing.assert_equal(np.concatenate(ranks, axis=1), whole)


def test_position_p_is_the_next_row_of_its_lane_whatever_the_batch_size(corpus):
    rows = first(corpus[0], 10, batch_size=6).reshape(60, -1)
    for batch_size in (1, 4, 15):
        with loader(corpus[0], batch_size=batch_size, lanes=6, output=["input_ids", "sample_ids"]) as made:
            batches = take(made, 60 // batch_size)
        ids = np.concatenate([batch["sample_ids"] for batch in batches])
        assert sorted(ids) == list(range(60))
        np.testing.assert_equal(np.concatenate([batch["input_ids"] for batch in batches]), rows[ids])


@pytest.mark.parametrize(("output", "lanes"), [("tokens", 2), ("pairs", 5)])
@pytest.mark.filterwarnings("ignore:the lanes of this TextStream.*get uneven")
def test_resume_at_every_step_and_again(corpus, small_cuts, monkeypatch, output, lanes):
    monkeypatch.setattr(row_maker, "_MAX_CHUNK_STEPS", 4)
    source, options = stream(corpus[0]), {"seq_len": 290, "batch_size": 3, "output": output}
    with loader(source, lanes=lanes, **options) as made:
        states, batches = zip(*((made.state_dict(), next(iter(made))) for _ in range(40)), strict=True)
    assert max(mark[1] for mark in states[-1]["marks"]) > 0
    for step, state in enumerate(states[:-3]):
        with loader(source, **options) as made:
            made.load_state_dict(json.loads(json.dumps(state)))
            made.set_epoch(3)
            assert made.state_dict() == state
            np.testing.assert_equal(take(made, 3), batches[step : step + 3])
            assert made.state_dict() == states[step + 3]


def test_resume_where_a_row_ends_with_its_document(tmp_path):
    path = write(tmp_path / "a.jsonl", [f"{i:09d}" for i in range(99)])
    with loader(path, seq_len=10) as made:
        take(made, 3)
        state, twin, rest = made.state_dict(), copy.deepcopy(made), take(made, 40)
        made.load_state_dict(state)
        np.testing.assert_equal([take(made, 40), take(twin, 40)], [rest, rest])


def test_resume_on_other_world_sizes_and_in_another_place(corpus, small_cuts, tmp_path):
    source, states = stream(corpus[0]), []
    for rank in range(4):
        with loader(source, batch_size=6, rank=rank, world_size=4) as made:
            take(made, 9)
            states.append(made.state_dict())
    rest, moved = first(source, 15, batch_size=24)[9:], stream(shutil.copytree(corpus[0], tmp_path / "moved"))
    for size in (1, 2, 3, 8):
        ranks = [first(moved, 6, states[::-1], batch_size=24 // size, rank=r, world_size=size) for r in range(size)]
        np.testing.assert_equal(np.concatenate(ranks, axis=1), rest)
    np.testing.assert_equal(first(moved, 6, states[2], batch_size=6, rank=2, world_size=4), rest[:, 12:18])
    wider = first(moved, 3, states, batch_size=48)  # each lane gives two rows to a step
    np.testing.assert_equal(wider.reshape(3, 24, 2, 50).transpose(0, 2, 1, 3).reshape(rest.shape), rest)
    for state, size, part in [
        (states[1], 4, "states of all ranks"),
        (states[:3], 1, "states of all ranks"),
        (states, 5, "divides 24"),
        ([*states[:3], states[3] | {"position": 240}], 1, "after the same step"),
    ]:
        with raises(ValueError, part):
            loader(source, batch_size=6, rank=0, world_size=size).load_state_dict(state)


def test_a_state_that_does_not_fit_is_refused(corpus, trained, counting, tmp_path):
    folder = shutil.copytree(corpus[0], tmp_path / "copy")
    words = {"tokenizer": trained / "plain.json", "eos": 1, "bos": None}
    with loader(stream(folder, **words)) as made:
        take(made, 2)
        state = made.state_dict()

    def refused(part, state=state, text={}, **options):  # noqa: B006
        with raises(ValueError, part), loader(stream(folder, **words | text), **options) as made:
            made.load_state_dict(state)
            take(made, 1)

    refused("seed is 0", seed=1)
    refused("seq_len is 50", seq_len=51)
    refused("shuffle is 'block'", shuffle=False)
    refused("eos is 1", text={"eos": 0})
    refused("another tokenizer", text={"tokenizer": trained / "lower.json"})
    refused("token shards", id_loader(counting).state_dict())
    refused("Upgrade", state | {"version": 2})
    refused("not a loader's state", [])
    refused("damaged", {name: value for name, value in state.items() if name != "marks"})
    refused("damaged", state | {"marks": [mark[:1] for mark in state["marks"]]})
    refused("now gives other tokens", state | {"marks": [[*mark[:-1], "0"] for mark in state["marks"]]})
    with raises(ValueError, "from a TextStream"):
        id_loader(counting).load_state_dict(state)
    (folder / "4.csv").write_text((folder / "4.csv").read_text().replace("a", "b"))
    refused("a file has changed")


def test_a_file_that_changes_during_a_run_is_an_error(tmp_path):
    path = write(tmp_path / "a.jsonl", documents(99))
    source = stream(path)
    write(path, documents(99, seed=1))
    with raises(ValueError, path, "changed"):
        first(source, 1)


@pytest.fixture
def reads(monkeypatch):
    """The paths that are opened, with the bytes that are read from each."""
    counts = collections.Counter()

    class Counting(opening.io.FileIO):
        def readinto(self, out):
            counts[self.name] += (count := super().readinto(out))
            return count

    monkeypatch.setattr(opening, "open_stored", lambda path: opening.io.BufferedReader(Counting(path), 2**16))
    return counts


def test_of_many_files_only_those_in_progress_are_read(tmp_path, reads):
    for number in range(80):
        write(tmp_path / f"{number}.jsonl", documents(300, tag=f"{number}-"))
    with loader(tmp_path, batch_size=2, seq_len=500) as made:
        take(made, 600)
        state = made.state_dict()
    assert len(reads) > 40
    reads.clear()
    with loader(tmp_path, batch_size=1, seq_len=500) as made:
        made.load_state_dict(state)
        take(made, 1)
    assert 2 <= len(reads) <= 20


@pytest.mark.parametrize("scan", [False, True])
def test_parquet_gives_up_only_its_text_and_is_read_one_group_ahead(tmp_path, reads, monkeypatch, scan):
    texts, rng, path = [str(i) * 2**20 for i in range(6)], random.Random(0), tmp_path / "a.parquet"
    table = pa.table({"other": [rng.randbytes(2**21) for _ in texts], "meta": [{"body": text} for text in texts]})
    pq.write_table(table, path, row_group_size=1, compression="none", write_statistics=False)
    options = pyarrow.dataset.ParquetFragmentScanOptions(
        pre_buffer=True, cache_options=pa.CacheOptions(prefetch_limit=1)
    )
    source = stream(path, text_column="meta.body", scan_options=options if scan else None)
    asked, second, real = [], threading.Event(), parquet.Footer.read

    def batches(footer, first_row, stop, eager):
        yield from real(footer, first_row, stop, eager=eager)
        asked.append(first_row)
        if len(asked) == 2:
            second.set()

    monkeypatch.setattr(parquet.Footer, "read", batches)
    reads.clear()
    with loader(source, batch_size=1, shuffle=False) as made:
        assert bytes(take(made, 1)[0][0].tolist()) == texts[0].encode()[:50]
        second.wait()
    assert asked == [0, 1]
    assert 2 * 2**20 < reads[str(path)] < 2.5 * 2**20


@pytest.mark.parametrize(("sizes", "ahead"), [([500, 500, 500], 1), ([500, 9, 0, 500, 500], 3), ([500] + [9] * 9, 4)])
def test_a_lane_reads_on_past_short_portions_but_not_far(small_cuts, sizes, ahead):
    def at_once(function, *args):
        (future := Future()).set_result(function(*args))
        return future

    portions = iter([walk.Portion(walk.Place(), "", ["a" * size], size) for size in sizes])
    assert Lane(portions, None, SimpleNamespace(submit=at_once)).next_texts(1) == ["a" * 500]
    assert len(list(portions)) == len(sizes) - 1 - ahead


def test_more_lanes_than_files_may_be_open(tmp_path, small_cuts, monkeypatch):
    for number in range(90):
        write(tmp_path / f"{number}.{['jsonl.gz', 'csv', 'parquet'][number % 3]}", documents(70, tag=f"{number}-"))
    source, limits = stream(tmp_path), resource.getrlimit(resource.RLIMIT_NOFILE)
    expected, held = first(source, 12, batch_size=90), len(os.listdir("/proc/self/fd"))
    monkeypatch.setattr(opening, "HEAD_BYTES", 512)  # so that a file takes many reads
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (40, 40))
    resource.setrlimit(resource.RLIMIT_NOFILE, (held + 40, limits[1]))
    try:
        np.testing.assert_equal(first(source, 12, batch_size=90), expected)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_scan_options_reach_pyarrow(corpus):
    options = pyarrow.dataset.ParquetFragmentScanOptions
    expected = first(corpus[0], 120)
    np.testing.assert_equal(first(copy.deepcopy(stream(corpus[0], scan_options=options())), 120), expected)
    with raises(ValueError, "3.parquet"):
        first(stream(corpus[0], scan_options=options(thrift_string_size_limit=1)), 120)


def test_lanes_decode_a_compressed_file_once_and_in_bounded_memory(tmp_path, reads, monkeypatch):
    monkeypatch.setattr(window_cache, "_KEPT_SIZE", 2**20)
    monkeypatch.setattr(window_cache, "_SET_ASIDE_SIZE", 2**17)
    for module, name in [(files, "WINDOW_SIZE"), (lines, "BATCH_BYTES"), (row_maker, "_CHUNK_TOKENS")]:
        monkeypatch.setattr(module, name, 2**16)
    path = write(tmp_path / "a.jsonl.gz", [f"{i} " + "abc " * 250 for i in range(6000)])
    source = stream(path)
    reads.clear()
    tracemalloc.start()
    try:
        with loader(source, batch_size=8, seq_len=2**12, dtype="stored") as made:
            collections.deque(itertools.islice(made, 150), 0)
        assert tracemalloc.get_traced_memory()[1] < 4 * 2**20 < 150 * 8 * 2**12
    finally:
        tracemalloc.stop()
    assert reads[str(path)] < 1.5 * path.stat().st_size


def test_lanes_that_share_a_long_file_of_uneven_documents_go_through_it_once(tmp_path, monkeypatch):
    """One that has a long document falls many windows behind. The sizes are scaled down."""
    for module, name in [(files, "WINDOW_SIZE"), (window_cache, "_KEPT_SIZE")]:
        monkeypatch.setattr(module, name, getattr(module, name) >> 8)
    monkeypatch.setattr(row_maker, "_MAX_CHUNK_STEPS", 4)  # so that no lane reads ahead into its next epoch
    rng, passes, real = random.Random(0), [], files.windows
    texts = [f"{i:05d}" + "a" * int(rng.lognormvariate(3, 1.5)) for i in range(9000)]
    source = stream(write(tmp_path / "a.jsonl.gz", texts))
    monkeypatch.setattr(files, "windows", lambda *args: passes.append(1) or real(*args))
    with loader(source, batch_size=8, seq_len=tokens_in(texts) // 8 // 400) as made:
        batches = np.array(take(made, 230))
    seen = list(itertools.chain(*lane_texts(batches)))
    assert len(set(seen) & set(texts)) == len(seen) > 4000
    assert passes == [1]


def test_any_stretch_of_a_long_piece_keeps_getting_its_due():
    turns, rng, got = dealing.Turns(), np.random.default_rng(0), np.zeros(7)
    for _ in range(400):
        sizes = rng.lognormal(5, 0.5, 70).astype(np.int64)
        taken = turns.take(sizes)
        chosen = np.array([dealing.Turns.within(taken, dealing.of_lane(lane, 7, 0), 12345) for lane in range(7)])
        assert (chosen.sum(axis=0) == 1).all()
        got += chosen @ sizes
    assert np.ptp(got) < 0.015 * got.mean()  # by chance it would be about 0.05


def test_a_bad_row_stops_at_its_window_and_the_run_can_go_on(tmp_path, small_cuts):
    texts = documents(200)
    path = write(tmp_path / "a.jsonl", [*texts[:150], None, *texts[150:]])
    options = {"batch_size": 1, "shuffle": False}
    with loader(path, **options) as made:
        batches = []
        for _ in range(2):
            with raises(ValueError, path, "line 151", "null", "on_error='skip'"):
                batches.extend(made)
        state = made.state_dict()
    assert len(batches) * 50 > tokens_in(texts[:130])
    with loader(stream(path, on_error="skip"), **options) as made:
        made.load_state_dict(state)
        with pytest.warns(RuntimeWarning, match="bad row of .*a.jsonl") as caught:
            batches += take(made, 400)
        assert (len(caught), made.stats()["bad_rows"]) == (1, 1)
    assert lane_texts(np.array(batches))[0][:400] == texts * 2


def test_a_cut_compressed_file_is_an_error(tmp_path):
    path = write(tmp_path / "a.jsonl.gz", documents(9000))
    path.write_bytes(path.read_bytes()[:-10])
    with raises(ValueError, path, "cut off"):
        first(stream(path, on_error="skip"), 100, seq_len=2000)


@pytest.mark.parametrize("texts", [[], ["", ""], ["xx"], [None]], ids=str)
def test_a_corpus_without_tokens_is_an_error(tmp_path, trained, texts):
    path = write(tmp_path / "a.jsonl", texts)
    with raises(ValueError, path, "no document"):
        first(stream(path, tokenizer=trained / "plain.json", eos=1, bos=None, on_error="skip"), 1)


@pytest.mark.parametrize("mask", [True, False])
def test_fields_follow_the_documents_and_not_the_eos(corpus, mask):
    with loader(corpus[0], seq_len=20) as made:
        texts = lane_texts(np.array(take(made, 40)))
    lanes = [oracle.rows_of([[*text.encode(), 97] for text in some], 20, "concat", True) for some in texts]
    options = {"output": oracle.ALL_FIELDS[:8], "mask_boundaries": mask, "max_segments": 30}
    with loader(stream(corpus[0], eos=97), seq_len=20, **options) as made:
        for rows, batch in zip(zip(*lanes, strict=False), take(made, 30), strict=False):
            expected = oracle.batch_of(rows, 20, packed=False, mask=mask, pad_id=97, max_segments=30)
            assert oracle.as_lists(batch) == expected
    with raises(ValueError, "max_segments is 4"):
        first(corpus[0], 1, seq_len=200, output=["cu_seqlens"], max_segments=4)


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_frameworks(corpus, framework):
    needs(framework)
    with loader(corpus[0], framework=framework) as made:
        batches = take(made, 3)
    assert type(batches[0]).__module__.startswith(framework)
    np.testing.assert_equal(list(map(np.asarray, batches)), list(first(corpus[0], 3)))


@pytest.mark.parametrize("framework", ["cupy", "torch", "jax"])
@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_the_way_to_the_gpu(corpus, monkeypatch, framework, real):
    options = {"output": oracle.ALL_FIELDS, "dtype": "int32", "max_segments": 64}
    with loader(corpus[0], **options) as made:
        expected = take(made, 24)
    monkeypatch.setattr(row_maker, "_MAX_CHUNK_STEPS", 2)  # so that slots are used again
    rig, batches = Real(framework) if real else Double(framework, Gpu(seed=1), monkeypatch), []
    with loader(corpus[0], **rig.options, **options) as made:
        for step in range(24):
            with rig.step(side_stream=step % 3 == 2):
                batches += take(made, 1)
    np.testing.assert_equal(rig.fetch(batches), expected)


def test_a_dataloader_works_without_workers_and_refuses_them(corpus, monkeypatch):
    torch = needs("torch")
    from plast_uring.torch import TokenDataset

    dataset = TokenDataset(stream(corpus[0]), seq_len=50, batch_size=4, output="tokens")
    with monkeypatch.context() as patch, raises(ValueError, "num_workers=0"):
        patch.setattr(
            "plast_uring.adapters.torch.get_worker_info", lambda: SimpleNamespace(id=0, num_workers=2, seed=0)
        )
        iter(dataset)
    batches = take(torch.utils.data.DataLoader(dataset, batch_size=None), 3)
    np.testing.assert_equal(np.array(batches), first(corpus[0], 3))


def test_what_a_stream_cannot_do_is_refused(corpus, trained):
    source = stream(corpus[0])
    made = loader(source)
    for builtin, part, action in [
        (TypeError, "endless", lambda: len(made)),
        (TypeError, "no seek", lambda: made.seek(0)),
        (TypeError, "no batch_at", lambda: made.batch_at(0)),
        (TypeError, "Mixture", lambda: pu.Mixture({"a": source}, {"a": 1})),
        (TypeError, "iterable", lambda: stream(iter(["text"]))),
        (TypeError, "scan_options", lambda: stream(corpus[0], scan_options={})),
        (ValueError, "only packing='concat'", lambda: loader(source, packing="best_fit")),
        (ValueError, "full shuffle", lambda: loader(source, shuffle="full")),
        (ValueError, "storage_options belongs to the TextStream", lambda: loader(source, storage_options={})),
        (ValueError, "block_samples", lambda: loader(source, block_samples=4)),
        (ValueError, "3 ranks cannot share 4 lanes", lambda: loader(source, lanes=4, rank=0, world_size=3)),
        (ValueError, "cannot hold", lambda: loader(source, dtype="uint8")),
        (ValueError, "EOS", lambda: stream(corpus[0], tokenizer=trained / "plain.json")),
        (FileNotFoundError, "none", lambda: stream(corpus[0] / "none")),
        (ValueError, "closed", lambda: made.close() or take(made, 1)),
    ]:
        with raises(builtin, part):
            action()


@on()
def test_a_url_gives_the_batches_and_states_of_a_local_copy(site, corpus, small_cuts, monkeypatch):
    monkeypatch.setattr(row_maker, "_MAX_CHUNK_STEPS", 2)  # what is read ahead takes requests too
    source = stream(site.put(corpus[0]), storage_options=site.options)
    with loader(corpus[0]) as made:
        before, state, after = take(made, 25), made.state_dict(), take(made, 25)
    np.testing.assert_equal(first(source, 25), before)
    np.testing.assert_equal(first(copy.deepcopy(source), 25, state), after)


@pytest.mark.parametrize("scan", [False, True])
def test_a_rank_fetches_its_own_row_groups_through_faults_and_a_replaced_file_is_an_error(site, tmp_path, scan):
    rng = random.Random(0)
    table = pa.table({name: [rng.randbytes(2**15).hex() for _ in range(128)] for name in ("other", "text")})
    pq.write_table(table, path := tmp_path / "a.parquet", row_group_size=16, compression="none")
    options = {"scan_options": pyarrow.dataset.ParquetFragmentScanOptions(pre_buffer=True) if scan else None}
    source, shape = stream(site.put(path, "a.parquet"), **options), {"batch_size": 1, "seq_len": 2**16, "lanes": 8}
    site.proxy.take()
    faults = iter(["cut", 503])
    site.proxy.fault = lambda request: next(faults, None)
    batches = first(source, 2, rank=3, world_size=8, **shape)
    np.testing.assert_equal(batches, first(path, 2, rank=3, world_size=8, **shape))
    assert next(faults, None) is None
    assert sum(request.bytes for request in site.proxy.take()) < path.stat().st_size / 2
    pq.write_table(table.take(list(range(127, -1, -1))), path, row_group_size=16, compression="none")
    site.put(path, "a.parquet")
    with raises(ValueError, "a.parquet", "replaced"):
        first(source, 1, **shape)


def test_of_many_remote_files_no_sample_is_fetched(site, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_FEW_FILES", 0)
    path = write(tmp_path / "a.jsonl", documents(900, longest=2000))
    source = stream(site.put(path, "a.jsonl"))
    np.testing.assert_equal(first(source, 1, lanes=1), first(path, 1, lanes=1))
    assert len(site.proxy.take()) < 16


def test_closing_leaves_no_thread_and_no_file(corpus, small_cuts):
    threads, descriptors = set(threading.enumerate()), set(os.listdir("/proc/self/fd"))
    first(corpus[0], 5, batch_size=8)
    assert set(threading.enumerate()) <= threads
    assert len(os.listdir("/proc/self/fd")) <= len(descriptors)


def test_a_forked_child_goes_on_and_a_program_ends_quietly(corpus, trained):
    code = """
        import os, sys, warnings, plast_uring as pu
        warnings.simplefilter("ignore", DeprecationWarning)
        text = pu.TextStream(sys.argv[1], tokenizer=sys.argv[2], eos=1, bos=None)
        steps = iter(pu.Loader(text, seq_len=50, batch_size=4, output="tokens"))
        next(steps)
        if child := os.fork():
            os.waitpid(child, 0)
        print(sum(int(next(steps).sum()) for _ in range(99)), flush=True)
    """
    child, parent = run_quietly(
        code, corpus[0], trained / "plain.json", env={"TOKENIZERS_PARALLELISM": "false"}
    ).split()
    assert child == parent


def test_a_text_that_the_tokenizer_fails_on_names_its_file(tmp_path, monkeypatch):
    path, encode = write(tmp_path / "a.jsonl", ["fine", "odd one"]), encoders._Bytes.encode

    def fussy(self, texts, form):
        if "odd one" in texts:
            raise Exception("no such token")
        return encode(self, texts, form)

    monkeypatch.setattr(encoders._Bytes, "encode", fussy)
    with raises(ValueError, "the tokenizer failed", path, "no such token"):
        first(stream(path), 1, batch_size=1)


def test_a_subclass_of_loader_takes_a_stream(tmp_path):
    class Rows(pu.Loader):
        def __init__(self, data):
            super().__init__(data, seq_len=4, batch_size=1, output="tokens", shuffle=False)

    (tmp_path / "a.txt").write_text("abcdefg")
    with Rows(pu.TextStream(tmp_path / "a.txt", tokenizer="bytes")) as loader:
        assert type(loader) is Rows and np.ravel(take(loader, 2)).tolist() == [*b"abcdefg", 256]


@pytest.mark.parametrize("metadata", [0, 400])
def test_files_whose_sizes_mislead_are_told_of_within_an_epoch(tmp_path, recwarn, metadata):
    for number in range(80):  # a few files would be weighed by their text
        rows = (json.dumps({"text": f"{i:04}" * 25, "meta": "x" * (metadata * (number % 2))}) for i in range(10))
        (tmp_path / f"{number}.jsonl").write_text("\n".join(rows))
    first(tmp_path, 50, batch_size=16, seq_len=101)
    assert ["uneven shares" in str(warning.message) for warning in recwarn] == [True] * bool(metadata)
