"""The recipes in docs/trainers/nanochat.md, against what each script asks of its loader."""

import itertools
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import foreign
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import counting_documents, needs, write_documents
from pages import code_of

import plast_uring as pu

torch = needs("torch")
PRETOKENIZE, NANOCHAT, MODDED = code_of("docs/trainers/nanochat.md")
BOS = 50256
WINDOW = 98304

pytestmark = pytest.mark.filterwarnings("ignore:io_uring is not available")


@pytest.fixture
def paste(tmp_path, monkeypatch):
    """Runs a recipe among the variables of its script, and returns those. This process stays that rank."""
    monkeypatch.chdir(tmp_path)

    def run(code, rank=0, world_size=1, **variables):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", str(world_size))
        variables |= {"torch": torch, "device": torch.device("cpu"), "world_size": world_size}
        exec(code, variables)
        return variables

    return run


def test_nanochats_documents_begin_with_its_bos_and_leave_out_the_validation_file(paste, monkeypatch):
    ranks = {bytes([byte]): byte for byte in range(256)} | {b"ab": 256}
    special = {"<|bos|>": 257, "<|user_start|>": 258}
    encoding = needs("tiktoken").Encoding("bpe", pat_str=r"\w+|\W", mergeable_ranks=ranks, special_tokens=special)
    files = {f"shard_{number:05d}.parquet": [f"ab {number}", "a <|bos|> b"] for number in range(3)}
    for name, texts in files.items():
        pq.write_table(pa.table({"text": texts}), name)
    monkeypatch.setitem(sys.modules, "nanochat.dataset", SimpleNamespace(list_parquet_files=lambda: list(files)))
    tokenizer = SimpleNamespace(enc=encoding)
    monkeypatch.setitem(sys.modules, "nanochat.tokenizer", SimpleNamespace(get_tokenizer=lambda: tokenizer))
    paste(PRETOKENIZE)
    data, texts = pu.open_dataset("tokens"), itertools.chain(*list(files.values())[:2])
    documents = [data.document(number).tolist() for number in range(data.num_documents)]
    assert documents == [[257, *encoding.encode_ordinary(text)] for text in texts]


def nanochat(paste, steps, *, ranks, state=None, code=NANOCHAT):
    """The x and y of all ranks as [steps, 4, 8], and the states of the last rank as a checkpoint holds them."""
    shares, args = [], SimpleNamespace(max_seq_len=8, device_batch_size=4 // ranks)
    for rank in range(ranks):
        loader = paste(code, rank, ranks, args=args, dataloader_resume_state_dict=state)["train_loader"]
        x, y, states = zip(*itertools.islice(loader, steps), strict=True)
        assert {own.dtype for own in x + y} == {torch.int64} and all(own.is_contiguous() for own in x + y)
        shares.append([torch.stack(x).numpy(), torch.stack(y).numpy()])
    return *np.concatenate(shares, axis=2), json.loads(json.dumps(states))


def test_nanochat_gets_every_row_once_in_each_epoch_and_resumes_with_the_batch_that_it_had_fetched(paste):
    write_documents(Path("tokens"), counting_documents([5, 30, 11, 50, 1, 64], first=0), cuts=[3])
    x, y, states = nanochat(paste, 10, ranks=2)
    rows = np.arange(160).reshape(20, 8).tolist()
    first, second = x.reshape(2, 20, 8).tolist()
    assert sorted(first) == sorted(second) == rows and rows != first != second
    assert (y == x + 1).all()
    assert [state["epoch"] for state in states] == [1] * 5 + [2] * 5
    assert {"pq_idx", "rg_idx"} <= set(states[0])
    for step, ranks in [(0, 1), (3, 4), (5, 1)]:
        resumed, _, _ = nanochat(paste, 10 - step, ranks=ranks, state=states[step])
        assert resumed.tolist() == x[step:].tolist()


def test_nanochat_gets_its_own_ignore_index_in_packed_rows(paste):
    documents = counting_documents([5, 3, 7, 8, 6])
    write_documents(Path("tokens"), documents)
    (x,), (y,), _ = nanochat(paste, 1, ranks=1, code=NANOCHAT.replace("device=device", "packing='best_fit'"))
    assert sorted(x[x > 0]) == list(range(1, 30))
    assert (y == np.where(np.isin(x, [0, *(document[-1] for document in documents)]), -1, x + 1)).all()


@pytest.fixture(scope="module")
def fineweb(tmp_path_factory):
    """The glob of two shards that hold four shuffled runs, and their tokens."""
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("fineweb")
    tokens = rng.integers(BOS, size=4 * WINDOW + 1, dtype="u2")
    tokens[0] = tokens[rng.random(len(tokens)) < 1 / 700] = BOS
    foreign.llmc(folder, [[part] for part in np.split(tokens, [150_000])], "fineweb_train")
    return str(folder / "fineweb_train_*.bin"), tokens


def modded(paste, files, length, longest, rank=0, ranks=1):
    """The script takes 8 micro-batches in a step, over all ranks."""
    stage = SimpleNamespace(batch_size=8 * length, train_max_seq_len=longest)
    script = {"args": SimpleNamespace(train_files=files), "TRAINING_STAGES": [stage], "grad_accum_steps": 8 // ranks}
    return paste(MODDED, rank, ranks, BOS_ID=BOS, get_bigram_hash=lambda ids: -ids.int(), **script)["train_loader"]


def checked_start(batch, tokens, length, longest):
    """Where in the data a micro-batch lies."""
    inputs, targets, offsets, bigrams, on_cpu = batch
    assert [own.dtype for own in batch[:4]] == [torch.int32, torch.int64, torch.int32, torch.int32]
    (start,) = [at for at in range(0, len(tokens) - 1, length) if np.array_equal(tokens[at : at + length], inputs)]
    assert targets.tolist() == tokens[start + 1 : start + length + 1].tolist()
    edges = sorted({0, *np.flatnonzero(inputs == BOS).tolist(), length})
    cuts = [cut for first, stop in itertools.pairwise(edges) for cut in range(first, stop, longest)]
    assert len(cuts) >= len(edges)  # some document is too long
    assert offsets.tolist() == cuts + [length] * (length // 128 - len(cuts))
    assert isinstance(on_cpu, np.ndarray) and on_cpu.tolist() == bigrams.tolist() == (-inputs).tolist()
    return start


def test_modded_nanogpt_goes_through_its_stages_with_no_repeat_and_resumes_on_other_ranks(paste, fineweb):
    files, tokens = fineweb
    loader, seen, starts = modded(paste, files, 16384, 896), np.zeros(4 * WINDOW, int), []
    for length, longest, count in [(16384, 896, 5), (32768, 2048, 3), (49152, 1024, 4)]:
        state = json.loads(json.dumps(loader.loader.state_dict()))
        for micro_step in range(count):  # the script sends the sizes with each micro-batch of a stage's first step
            batch = loader.send((8 * length, longest, 8) if starts and micro_step < 2 else None)
            starts.append(checked_start(batch, tokens, length, longest))
            seen[starts[-1] : starts[-1] + length] += 1
    assert np.bincount(seen).tolist() == [16384, 4 * WINDOW - 16384]  # the first change passes over half a micro-batch
    assert starts != sorted(starts)
    for rank in range(2):
        resumed = modded(paste, files, 49152, 1024, rank, ranks=2)
        resumed.loader.load_state_dict(state)
        assert [checked_start(resumed.send(None), tokens, 49152, 1024) for _ in range(2)] == starts[8 + rank :: 2]


def test_modded_nanogpt_raises_if_the_offsets_do_not_fit(paste):
    foreign.llmc(Path(), [[np.array([BOS, *[1] * 127], "u2")] * 800])
    with pytest.raises(RuntimeError, match="size"):
        modded(paste, "*.bin", 16384, 896).send(None)
