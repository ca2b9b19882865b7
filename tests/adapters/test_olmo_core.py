"""The loader for OLMo-core, in its own Trainer and beside its own loader. `make test-trainers` runs this."""

# ruff: noqa: E402

import functools
import itertools
import json
import shutil
from pathlib import Path

import launching
import masked
import numpy as np
import pytest
from helpers import counting_documents, needs, pretokenize, raises, write_documents
from pages import code_of

import plast_uring as pu

needs("olmo_core")

import torch
from olmo_core import data as theirs
from olmo_core import train
from olmo_core.data.utils import get_cumulative_document_lengths, get_labels, split_batch
from olmo_core.nn.transformer import TransformerConfig
from olmo_core.optim import AdamWConfig, CosWithWarmup
from olmo_core.train import Duration, callbacks, train_module

from plast_uring.adapters.olmo_core import DataLoader

LENGTH = 8
EOS, PAD = 1000, 1001
TOKENIZER = theirs.TokenizerConfig(vocab_size=1002, eos_token_id=EOS, pad_token_id=PAD)
ROWS = np.arange(26 * LENGTH).reshape(26, LENGTH).tolist()

pytestmark = pytest.mark.filterwarnings("ignore:io_uring is not available")


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    """`tokens` has the 26 ROWS."""
    monkeypatch.chdir(tmp_path)
    write_documents(Path("tokens"), counting_documents([13] * 16, first=0), cuts=[5])


def loader_of(data="tokens", rows=4, **options):
    options = {"tokenizer": TOKENIZER, "sequence_length": LENGTH, "global_batch_size": rows * LENGTH, **options}
    return DataLoader(data, **options)


def own_loader(paths, rows=4, **options):
    config = theirs.NumpyFSLDatasetConfig(
        paths=paths, tokenizer=TOKENIZER, sequence_length=LENGTH, dtype="uint32", work_dir="work", **options
    )
    return theirs.NumpyDataLoaderConfig(global_batch_size=rows * LENGTH, seed=0).build(config.build())


def rows_of(batches, steps=None):
    return [row for batch in itertools.islice(batches, steps) for row in batch["input_ids"].tolist()]


def epoch_of(loader, epoch=None):
    loader.reshuffle(epoch)
    rows = rows_of(loader)
    loader.reset()
    return rows


def resumed(loader, *arguments, **options):
    after = loader_of(*arguments, **options)
    after.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    return after


def test_batches_equal_those_of_its_own_loader_on_the_same_files():
    documents, masks = masked.conversations(0, 40, 12)
    folder = masked.write_olmo(Path("olmo"), [[*own[1:], EOS] for own in documents], masks)
    tokens, mask = (str(folder / f"{name}_part_0000.npy") for name in ("token_ids", "labels_mask"))
    own = own_loader([tokens], label_mask_paths=[mask], generate_doc_lengths=True)
    own.shuffle = False
    ours = loader_of(tokens, shuffle=False, packing="concat", generate_doc_lengths=True)
    own.reshuffle(1, in_memory=True)
    ours.reshuffle(1)
    assert len(ours) == len(own) > 2
    for batch, expected in zip(ours, own, strict=True):
        for key in ("input_ids", "label_mask", "doc_lens", "max_doc_lens"):
            torch.testing.assert_close(batch[key], expected[key], rtol=0, atol=0)
        assert get_labels(batch).tolist() == get_labels(expected).tolist()
        assert (ours.batches_processed, ours.tokens_processed) == (own.batches_processed, own.tokens_processed)


def test_packed_conversations_have_loss_on_their_answers_alone():
    documents = counting_documents([5, 3, 4, 2, 7, 6])
    masked.write_native(Path("chat"), documents, [[at >= len(own) // 2 for at in range(len(own))] for own in documents])
    answers = [token for own in documents for token in own[len(own) // 2 :]]
    (batch,) = loader_of("chat", generate_doc_lengths=True)
    inputs, labels = batch["input_ids"].numpy(), get_labels(batch).numpy()
    assert (labels == np.where(np.isin(inputs + 1, answers), inputs + 1, -100)).all()
    pieces = [
        piece.tolist()
        for part in split_batch(batch, 2)
        for piece in np.split(
            part["input_ids"].numpy().ravel(), get_cumulative_document_lengths(part["doc_lens"])[1:-1]
        )
    ]
    assert sorted(piece for piece in pieces if set(piece) != {PAD}) == documents


def test_mask_boundaries_leaves_out_the_first_token_of_each_document():
    for batch in loader_of(mask_boundaries=True):
        following = batch["input_ids"][:, 1:]
        assert (get_labels(batch)[:, :-1] == following.masked_fill(following % 13 == 0, -100)).all()


@pytest.mark.parametrize("generate_doc_lengths", [False, True])
def test_the_mock_batch_is_like_a_real_one_and_takes_no_data(generate_doc_lengths):
    loader = loader_of(generate_doc_lengths=generate_doc_lengths)
    loader.global_batch_size = 2 * LENGTH
    mock = loader.get_mock_batch()
    assert sorted(epoch_of(loader)) == ROWS
    real = next(iter(loader))
    assert list(mock) == list(real) and mock["input_ids"].shape == (2, LENGTH)
    assert all(mock[key].dtype == real[key].dtype for key in real if key != "max_doc_lens")
    assert not generate_doc_lengths or mock["doc_lens"].sum(dim=1).tolist() == [LENGTH] * 2


def test_epochs_count_from_1():
    plain = pu.Loader("tokens", seq_len=LENGTH, batch_size=4, output=["input_ids"], seed=3)
    first, second, third = (rows_of(plain) for _ in range(3))
    loader = loader_of(seed=3)
    assert [epoch_of(loader, epoch) for epoch in (None, None, 1, 1, 3)] == [first, second, first, first, third]
    with raises(ValueError, "epoch", "0"):
        loader.reshuffle(0)


def test_a_checkpoint_from_any_moment_of_the_trainers_loop_resumes_there():
    def fit(loader, epoch):
        """Yields where a callback could save: the trainer's epoch, and the rows that it has just trained on."""
        for current in range(epoch, 3):
            yield current, []
            loader.reshuffle(current)
            for batch in loader:
                yield current, rows_of([batch])
            yield current, []
            loader.reset()

    loader, seen = loader_of(), []
    whole = [row for _, rows in fit(loader_of(), 1) for row in rows]
    assert len(whole) == 48
    for epoch, rows in fit(loader, 1):
        seen += rows
        after = resumed(loader)
        assert (after.epoch, after.batches_processed) == (epoch, len(seen) // 4 - (epoch - 1) * 6)
        assert seen + [row for _, rows in fit(after, epoch) for row in rows] == whole


@pytest.mark.parametrize("shuffle", ["full", "block"])
@pytest.mark.parametrize(("before", "steps", "after"), [(2, 2, 4), (4, 1, 1), (1, 1, 4), (1, 3, 4), (5, 5, 2)])
def test_a_new_batch_size_keeps_the_order_and_the_count_of_steps_left(shuffle, before, steps, after):
    options = {"shuffle": shuffle} | ({"lanes": 20} if shuffle == "block" else {})
    order, loader = epoch_of(loader_of(rows=1, **options)), loader_of(rows=before, **options)
    batches, done = iter(loader), before * steps
    assert rows_of(batches, steps) == order[:done]
    restarted, left = resumed(loader, rows=after, **options), (26 - done) // after
    loader.global_batch_size = after * LENGTH
    for own, rest in [(loader, batches), (restarted, restarted)]:
        assert (own.total_batches - own.batches_processed, own.tokens_processed) == (left, done * LENGTH)
        assert rows_of(rest) == order[done : done + left * after]


def test_appended_data_lengthens_the_next_epoch():
    pretokenize(iter(["a" * 63]), "growing")
    before = loader_of("growing", rows=2)
    next(iter(before))
    pretokenize(iter(["b" * 31]), "growing", append=True)
    after = resumed(before, "growing", rows=2)
    before.global_batch_size = LENGTH  # a running loader keeps the shards that it has opened
    assert [before.batches_in_epoch(2), len(after), after.batches_in_epoch(2)] == [8, 4, 6]
    assert [len(epoch_of(after, epoch)) for epoch in (1, 2)] == [6, 12]


def test_a_resume_may_lengthen_the_context():
    short = loader_of(max_seq_len=2 * LENGTH)
    seen = rows_of(short, 2)
    long = resumed(short, rows=2, sequence_length=2 * LENGTH, max_seq_len=2 * LENGTH)
    assert (long.batches_processed, long.total_batches) == (4, 13)
    assert sorted(masked.flat(seen + epoch_of(long, 1))) == masked.flat(ROWS)


@pytest.mark.parametrize(("data", "options"), [("tokens", {"repeat": True}), ("mix.toml", {})])
def test_an_endless_stream_is_one_epoch_of_unknown_length(data, options):
    write_documents(Path("other"), counting_documents([80], first=500))
    Path("mix.toml").write_text('[sources.a]\npath = "tokens"\n[sources.b]\npath = "other"')
    plain = pu.Loader(data, seq_len=LENGTH, batch_size=4, output=["input_ids"], **options)
    loader = loader_of(data, **options)
    loader.reshuffle(1)
    seen = rows_of(loader, 20)
    after = resumed(loader, data, rows=8, **options)
    after.reshuffle(1)
    assert (after.total_batches, after.epoch, after.batches_processed, after.tokens_processed) == (None, 1, 10, 640)
    assert seen + rows_of(after, 5) == rows_of(plain, 30)


def test_mistakes_are_refused():
    with raises(ValueError, "counts tokens", "multiple of 8"):
        loader_of(global_batch_size=4)
    with raises(ValueError, "batch_size", "global_batch_size"):
        loader_of(batch_size=4)
    with raises(ValueError, "drop_last", "full batches"):
        loader_of(drop_last=False)
    Path("text.txt").write_text("text")
    with raises(TypeError, "TextStream", "Pretokenize"):
        loader_of(pu.TextStream("text.txt", tokenizer="bytes"))
    with raises(ValueError, "the id 207", "vocab_size is 207"):
        list(loader_of(rows=26, tokenizer=theirs.TokenizerConfig(207, 0, 0)))
    loader = loader_of(rows=2)
    with raises(ValueError, "fewer than one global batch"):
        loader.global_batch_size = 27 * LENGTH
    with raises(ValueError, "seed"):
        loader.load_state_dict(loader_of(seed=1).state_dict())
    assert sorted(epoch_of(loader)) == ROWS and loader.stats()["batches"] == 13


class Witness(callbacks.Callback):
    """Notes each batch and each step's metrics, and kills its process before a step."""

    def __init__(self, folder, kill_at):
        self.folder, self.kill_at, self.metrics = folder, kill_at, {}

    def pre_step(self, batch):
        if self.step == self.kill_at:
            launching.kill()
        launching.note(self.folder, batch["input_ids"])

    def log_metrics(self, step, metrics):
        self.metrics.setdefault(step, {}).update(metrics)


def rank_of_a_run(name, make_loader, settings):
    """`settings` has those of `TrainerConfig`, and `kill_at` and `tensor_parallel`."""
    train.prepare_training_environment(seed=0, backend="gloo")
    witness, tensor_parallel = Witness(name, settings.pop("kill_at", None)), settings.pop("tensor_parallel", None)
    module = train_module.TransformerTrainModuleConfig(
        rank_microbatch_size=LENGTH,
        max_sequence_length=LENGTH,
        optim=AdamWConfig(lr=1e-2),
        scheduler=CosWithWarmup(warmup=1),
        z_loss_multiplier=1e-4,
        dp_config=train_module.TransformerDataParallelConfig(name="fsdp"),
        tp_config=tensor_parallel and train_module.TransformerTensorParallelConfig(degree=tensor_parallel),
    ).build(TransformerConfig.olmo2_1M(1024, n_layers=1).build(init_device="meta"))
    config = train.TrainerConfig(**{"save_folder": f"{name}-checkpoints", "async_bookkeeping": False, **settings})
    config.add_callback("checkpointer", callbacks.CheckpointerCallback(save_interval=5, save_async=False))
    config.add_callback("witness", witness)
    trainer = config.build(module, make_loader(dp_process_group=module.dp_process_group))
    trainer.fit()
    train.teardown_training_environment()
    return witness.metrics


def launch(work, *arguments, **options):
    return launching.launch(work, *arguments, **options, preload=["olmo_core.train", "olmo_core.nn.transformer"])


def run(name, make_loader=loader_of, *, ranks=1, **settings):
    """The global batches and, unless it is killed, the metrics of each step."""
    metrics = launch(rank_of_a_run, name, make_loader, settings, ranks=ranks, killed="kill_at" in settings)
    return launching.noted(name), metrics and metrics[0]


def series(metrics, name="train/CE loss"):
    return [step[name] for step in metrics.values() if name in step]


def test_a_run_with_a_batch_size_schedule_is_killed_and_resumes_on_another_number_of_ranks():
    sizes = callbacks.BatchSizeSchedulerCallback([2 * LENGTH, 4 * LENGTH], [Duration.steps(0), Duration.steps(3)])
    loader = functools.partial(loader_of, rows=2)
    settings = {"make_loader": loader, "max_duration": Duration.steps(16), "callbacks": {"sizes": sizes}}
    batches, metrics = run("whole", **settings)
    plain = pu.Loader("tokens", seq_len=LENGTH, batch_size=1, output=["input_ids"])
    assert [len(batch) for batch in batches] == [2] * 4 + [4] * 12
    assert masked.flat(batches) == rows_of(plain)[:24] + rows_of(plain)[:24] + rows_of(plain)[:8]

    assert run("killed", ranks=2, kill_at=13, **settings)[0] == batches[:12]
    rest, later = run("resumed", save_folder="killed-checkpoints", **settings)
    assert rest == batches[10:]
    assert series(later) == pytest.approx(series(metrics)[10:], rel=1e-4)


def test_a_duration_in_epochs_is_counted_rightly_after_a_resume_at_the_end_of_one():
    loader, settings = functools.partial(loader_of, rows=5), {"max_duration": Duration.epochs(2)}
    batches, _ = run("killed", loader, kill_at=7, **settings)
    rest, metrics = run("resumed", loader, save_folder="killed-checkpoints", **settings)
    assert masked.flat(batches[:5] + rest) == epoch_of(loader(), 1) + epoch_of(loader(), 2)
    assert series(metrics, "optim/LR (group 0)")[-2:] == pytest.approx([1.27e-3, 1e-3], rel=0.01)  # the cosine's end


def test_ranks_that_share_a_model_get_the_same_batches_of_a_mixture():
    write_documents(Path("other"), counting_documents([80], first=500))
    mixture = pu.Mixture({"a": "tokens", "b": "other"}, {"a": 1, "b": 3})
    settings = {"max_duration": Duration.tokens(12 * LENGTH), "no_checkpoints": True}
    batches, _ = run("run", functools.partial(loader_of, mixture), ranks=2, tensor_parallel=2, **settings)
    plain = pu.Loader(mixture, seq_len=LENGTH, batch_size=4, output=["input_ids"], order=2)
    assert batches == [rows_of(plain, 1) * 2 for _ in range(3)]


def test_a_batch_with_nothing_to_predict_has_the_loss_0():
    loader = functools.partial(loader_of, pu.open_dataset("tokens").without([0]), rows=1, shuffle=False)
    _, metrics = run("run", loader, max_duration=Duration.steps(3), no_checkpoints=True)
    assert series(metrics) == pytest.approx([0, np.log(1024), np.log(1024)], rel=0.05)


def own_loader_on_one_rank(dp_process_group):
    return own_loader(["own.npy"])


def test_a_run_that_began_with_its_own_loader_goes_on_as_the_error_says_and_keeps_its_evaluator():
    np.array([*range(7), EOS] * 8, "u4").tofile("own.npy")
    run("own", own_loader_on_one_rank, max_duration=Duration.steps(1))
    state = torch.load("own-checkpoints/step1/train/rank0.pt", weights_only=False)
    with raises(ValueError, "new save_folder", "load_path", "load_trainer_state=False"):
        loader_of().load_state_dict(state["data_loader"])
    held_out = theirs.NumpyPaddedFSLDatasetConfig(
        paths=["own.npy"],
        metadata=[{"label": "own"}],
        tokenizer=TOKENIZER,
        sequence_length=LENGTH,
        dtype="uint32",
        work_dir="work",
    )
    evaluator = {"lm": callbacks.LMEvaluatorCallbackConfig(held_out, eval_interval=3)}
    batches, metrics = run("ours", load_path="own-checkpoints", load_trainer_state=False, callbacks=evaluator)
    assert masked.flat(batches) == epoch_of(loader_of())
    assert len(series(metrics, "eval/lm/own/CE loss")) == 2


def rank_of_the_page():
    code, variables = "\n".join(code_of("docs/trainers/olmo-core.md")), {}
    small = {"2048": "4", "190M": "1M", "steps(1000)": "steps(2)", "seed=0": "seed=0, backend='gloo'"}
    for real, stand_in in (
        small | {"dolma2()": "from_dict(dict(vocab_size=256, eos_token_id=0, pad_token_id=0))"}
    ).items():
        assert real in code
        code = code.replace(real, stand_in)
    exec(code, variables)
    return len(next(iter(variables["loader"]))["input_ids"])


def test_the_page_runs():
    for name in ("web", "code"):
        shutil.copytree("tokens", f"tokens/{name}", ignore=shutil.ignore_patterns("web"))
    assert launch(rank_of_the_page, ranks=2) == [48, 48]
    state = torch.load("checkpoints/step2/train/rank0.pt", weights_only=False)["data_loader"]
    assert (state["epoch"], state["position"]) == (1, 32)
