"""The adapters for transformers and TRL, in the real trainers."""

import dataclasses
import gc
import itertools
import json
import os
import random
import shutil

import numpy as np
import pages
import pytest
from chatting import chat, stored, write_chat_model
from helpers import needs, pretokenize, raises, take, write_jsonl
from launching import kill, launch, note, noted

import plast_uring as pu

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # read on import, before any fixture has set it
transformers, torch = needs("transformers"), needs("torch")
needs("accelerate")

import tuning  # noqa: E402
from tuning import loader, trainer  # noqa: E402

PRELOAD = ["transformers.trainer", "transformers.models.llama.modeling_llama", "trl.trainer.sft_trainer"]
PLAIN = ["input_ids", "labels"]

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:io_uring is not available", "ignore:.*pin_memory"
)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    gc.freeze()  # each call of `train` collects garbage, which would take most of its time
    yield tuning.write_data(tmp_path_factory.mktemp("tuning"))
    gc.unfreeze()


@pytest.fixture(params=["plain", "trl"])
def kind(request):
    if request.param == "trl":
        needs("trl")
    return request.param


def as_a_rank(work, *arguments):
    gc.freeze()
    # On several CPU ranks, transformers 4 loads the optimizer's state onto "cpu:0", which torch does not know.
    torch.serialization.register_package(0, lambda _: None, lambda stored, place: stored if place == "cpu:0" else None)
    return work(*arguments)


def on_ranks(work, *arguments, ranks, killed=False):
    return launch(as_a_rank, work, *arguments, ranks=ranks, killed=killed, preload=PRELOAD)


def losses_of(done):
    return [entry["loss"] for entry in done.state.log_history if "loss" in entry]


def assert_trained_like(result, expected, case=""):
    np.testing.assert_allclose(result[0], expected[0], atol=2e-6, err_msg=case)
    np.testing.assert_allclose(result[1], expected[1], atol=2e-4, err_msg=case)  # transformers 4 rounds what it logs


def watch(watched, see):
    """Calls `see` with the ids of each batch that is trained on."""

    def hook(module, inputs):
        if module.training and torch.is_grad_enabled():
            see(inputs[0])

    watched.model.get_input_embeddings().register_forward_pre_hook(hook)
    return watched


def seen_by(watched, **options):
    seen = []
    watch(watched, lambda ids: seen.append(ids.tolist())).train(**options)
    return seen


def ids_of(batches):
    return [batch["input_ids"].tolist() for batch in batches]


# The batches


def test_a_packed_row_is_what_transformers_own_collator_makes_of_its_documents(root, tmp_path):
    documents = {
        tuple(ids.tolist()): {"input_ids": ids.tolist(), "labels": np.where(mask, ids.astype(int), -100).tolist()}
        for ids, mask in stored(root / "chats")
    }
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    data = loader(root / "chats", batch_size=1, seq_len=256)
    made = trainer(root, tmp_path, settings={"per_device_train_batch_size": 1}, train_dataset=data)
    for ours in made.get_train_dataloader():
        pieces = [tuple(ids.tolist()) for ids in ours["input_ids"][0].tensor_split(ours["cu_seq_lens_q"].tolist())]
        theirs = collate([documents.pop(piece) for piece in pieces if piece in documents])
        length = theirs["input_ids"].shape[1]
        for name in ("input_ids", "labels", "position_ids"):
            assert ours[name][:, :length].equal(theirs[name]), name
        for name in ("cu_seq_lens_q", "cu_seq_lens_k"):
            assert ours[name][ours[name] <= length].equal(theirs[name]) and ours[name].dtype == theirs[name].dtype
        assert ours["labels"][:, length:].eq(-100).all()  # our padding
    assert not documents


def test_a_batch_is_what_trl_makes_of_the_same_conversations(root, tmp_path):
    trl, datasets = needs("trl"), needs("datasets")
    rows = datasets.Dataset.from_list([chat(f"Q{n}", "A. " * n, "And?", "So.") for n in range(1, 5)])
    pretokenize(rows, tmp_path / "chats", tokenizer=root / "tokenizer", chat=True, workers=1)
    data = loader(tmp_path / "chats", seq_len=128, packing="pad", shuffle=False)
    made = trainer(root, tmp_path, "trl", train_dataset=data)
    made.processing_class.chat_template = (  # the same text, with the tags by which TRL finds the answers
        "<s>{% for m in messages %}<|start|>{% if m.role == 'user' %}<|user|>{{ '\\n' + m.content }}<|end|>{% else %}"
        "assistant{{ '\\n' }}{% generation %}{{ m.content }}<|end|>{% endgeneration %}{% endif %}"
        "{{ '\\n' }}{% endfor %}"
    )
    config = dataclasses.replace(made.args, assistant_only_loss=True)
    stock = trl.SFTTrainer(made.model, config, train_dataset=rows, processing_class=made.processing_class)
    for step, ours in enumerate(made.get_train_dataloader()):
        theirs = stock.data_collator([stock.train_dataset[row] for row in (2 * step, 2 * step + 1)])
        length, is_token = theirs["labels"].shape[1], theirs["attention_mask"].bool()
        assert ours["input_ids"][:, :length][is_token].equal(theirs["input_ids"][is_token])
        assert ours["labels"][:, :length].equal(theirs["labels"]) and ours["labels"][:, length:].eq(-100).all()
    assert step == 1


# The loss


class Deaf(transformers.LlamaForCausalLM):
    """Takes the number of a step's tokens, and ignores it."""

    def forward(self, input_ids=None, labels=None, num_items_in_batch=None, **more):
        return super().forward(input_ids, labels=labels, **more)


def summed_loss(outputs, labels, num_items_in_batch):
    logits, targets = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    return torch.nn.functional.cross_entropy(logits, targets, reduction="sum") / num_items_in_batch


def train_in_parts(root, out, kind, cases):
    results = {}
    for case in cases:
        net, settings = tuning.model(), {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3}
        if case == "ignores the count":
            net.__class__ = Deaf
        elif case == "takes no count":
            net.accepts_loss_kwargs = False
        elif case == "smoothed":
            settings["label_smoothing_factor"] = 0.1
        options = {"compute_loss_func": summed_loss} if case == "own function" else {}
        data = loader(root / "chats", batch_size=1, drop_last=False)
        done = trainer(root, out, kind, settings, model=net, train_dataset=data, **options)
        done.train()
        results[case] = tuning.weights(net), losses_of(done)
    return results


def test_accumulating_on_two_ranks_equals_one_large_batch(root, tmp_path, kind):
    cases = ["usual", "takes no count", "smoothed", *["ignores the count", "own function"] * (kind == "plain")]
    large = list(loader(root / "chats", batch_size=6, drop_last=False))
    assert large[-1]["labels"].ne(-100).any(1).sum() in (1, 3, 5)  # so the last batch of one rank is all padding
    for case, result in on_ranks(train_in_parts, root, tmp_path, kind, cases, ranks=2)[0].items():
        assert_trained_like(result, tuning.trained_plainly(tuning.model(), large, 0.1 * (case == "smoothed")), case)


@pytest.mark.parametrize("options", [{"output": PLAIN}, {"framework": "numpy", "dtype": "int32"}], ids=str)
def test_other_batches_train_rightly(root, tmp_path, kind, options):
    settings = {"gradient_accumulation_steps": 2, "max_steps": 2}
    done = trainer(root, tmp_path, kind, settings, train_dataset=loader(root / "texts", **options))
    done.train()
    large = take(loader(root / "texts", batch_size=4, output=options.get("output", "transformers")), 2)
    assert_trained_like((tuning.weights(done.model), losses_of(done)), tuning.trained_plainly(tuning.model(), large))


def test_a_subclass_may_change_the_labels(root, tmp_path):
    def fewer_labels(batch):
        return batch | {"labels": batch["labels"].where(batch["labels"] % 2 == 0, -100)}

    def get_batch_samples(*arguments):
        step = list(map(fewer_labels, ours(*arguments)[0]))
        return step, sum(batch["labels"].ne(-100).sum() for batch in step)

    settings = {"gradient_accumulation_steps": 2, "max_steps": 2}
    done = trainer(root, tmp_path, "plain", settings, train_dataset=loader(root / "chats"))
    ours, done.get_batch_samples = done.get_batch_samples, get_batch_samples
    done.train()
    large = map(fewer_labels, take(loader(root / "chats", batch_size=4), 2))
    assert_trained_like((tuning.weights(done.model), losses_of(done)), tuning.trained_plainly(tuning.model(), large))


def test_lora_trains_and_evaluates(root, tmp_path):
    peft, _ = needs("peft"), needs("trl")
    data = {"train_dataset": loader(root / "chats"), "eval_dataset": loader(root / "chats", drop_last=False)}
    done = trainer(root, tmp_path, "trl", peft_config=peft.LoraConfig(task_type="CAUSAL_LM"), **data)
    before = done.evaluate()["eval_loss"]
    done.train()
    expected = tuning.mean_loss(done.model.eval(), loader(root / "chats", drop_last=False)).item()
    assert before > done.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-6)


# Evaluation


def evaluate_all_ways(root, out, kind):
    def held_out(name, **options):
        return loader(root / name, drop_last=False, shuffle=False, order=2, **options)

    def count(predicted):
        return {"rows": len(predicted.predictions), "targets": int((predicted.label_ids != -100).sum())}

    both = {"chats": held_out("chats"), "texts": held_out("texts", batch_size=3, output=PLAIN)}
    next(iter(both["chats"]))  # a loop that was left early
    options = {"train_dataset": loader(root / "chats"), "eval_dataset": both, "compute_metrics": count}
    made = trainer(root, out, kind, **options)
    predicted = made.predict(held_out("chats"))
    metrics = [made.evaluate(), made.evaluate(both), made.evaluate(held_out("chats", batch_size=40))]
    return [*metrics, predicted.metrics, predicted.label_ids.tolist(), len(predicted.predictions)]


@pytest.mark.parametrize("ranks", [1, 3])
def test_evaluation_counts_each_sample_and_token_once(root, tmp_path, kind, ranks):
    job = (root, tmp_path, kind)
    results = on_ranks(evaluate_all_ways, *job, ranks=ranks) if ranks > 1 else [evaluate_all_ways(*job)]
    for name, output in (("texts", PLAIN), ("chats", "transformers")):
        rows = list(loader(root / name, batch_size=1, shuffle=False, output=output, drop_last=False, order=2))
        loss = pytest.approx(tuning.mean_loss(tuning.model(), rows).item(), rel=1e-6)
        targets = sum(int(row["labels"][:, 1:].ne(-100).sum()) for row in rows)
        assert len(rows) % {"texts": 3, "chats": 2}[name]  # the last batches are uneven
        assert name == "chats" or targets == pu.open_dataset(root / name).num_tokens - len(rows)  # all but rows' first
        for metrics in itertools.chain.from_iterable(result[:2] for result in results):
            assert [metrics[f"eval_{name}_{key}"] for key in ("loss", "rows", "targets")] == [loss, len(rows), targets]
    for _, _, in_one_batch, predicted, labels, predictions in results:
        assert in_one_batch["eval_loss"] == loss == predicted["test_loss"]
        assert labels == [row["labels"][0].tolist() for row in rows] and predictions == len(rows)


def test_metrics_by_the_batch_see_each_row_and_the_end(root, tmp_path):
    rows = []

    def count(predicted, compute_result):
        rows.append(len(predicted.label_ids))
        return {"rows": sum(rows)} if compute_result else None

    made = trainer(root, tmp_path, settings={"batch_eval_metrics": True}, compute_metrics=count)
    metrics = made.evaluate(loader(root / "chats", drop_last=False))
    assert metrics["eval_rows"] == len(loader(root / "chats", batch_size=1))


def test_evaluating_and_looking_take_no_batch_from_training(root, tmp_path, kind):
    data = loader(root / "chats", drop_last=False)
    settings = {"eval_strategy": "steps", "eval_steps": 5, "eval_on_start": True}
    made = trainer(root, tmp_path, kind, settings, train_dataset=data, eval_dataset=data)
    expected = ids_of(loader(root / "chats", drop_last=False))
    assert ids_of(made.get_train_dataloader()) == expected
    assert seen_by(made) == expected
    assert seen_by(made) == expected  # a second run starts again


def test_other_datasets_work_beside_a_loader(root, tmp_path, kind):
    rows = needs("datasets").Dataset.from_list([{"input_ids": [5, 6, 7], "labels": [5, 6, 7]}] * 4)
    held_out = {"rows": rows, "loader": loader(root / "chats", drop_last=False)}
    made = trainer(root, tmp_path, kind, train_dataset=rows, eval_dataset=held_out)
    assert [[row[:3] for row in batch] for batch in seen_by(made)] == [[[5, 6, 7]] * 2] * 2
    assert {"eval_rows_loss", "eval_loader_loss"} <= set(made.evaluate())


# Resuming


def data_of(root, name):
    if name == "mixture":
        return pu.Mixture({"chats": root / "chats", "texts": root / "texts"}, {"chats": 0.6, "texts": 0.4})
    if name == "stream":
        return pu.TextStream(root / "texts.jsonl", tokenizer=root / "tokenizer")
    return root / name


def resumable(root, out, kind, name, settings, batch_size=2, **config):
    defaults = {"gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 1, "optim": "adamw_torch"}
    defaults |= {"learning_rate": 0.01, "lr_scheduler_type": "linear", "per_device_train_batch_size": batch_size}
    data = loader(data_of(root, name), batch_size=batch_size)
    return trainer(root, out, kind, defaults | settings, model=tuning.model(**config), train_dataset=data)


@pytest.mark.parametrize(
    ("name", "settings"),
    [("chats", {"num_train_epochs": 2}), ("chats", {"max_steps": 5}), ("mixture", {"max_steps": 3})],
)
@pytest.mark.filterwarnings("ignore:.*end their documents differently")
def test_a_resume_from_any_step_is_exact(root, tmp_path, kind, name, settings):
    def made(out):
        return resumable(root, tmp_path / out, kind, name, settings, batch_size=7, attention_dropout=0.3)

    unbroken = made("unbroken")
    seen = seen_by(unbroken)
    assert seen == ids_of(take(loader(data_of(root, name), batch_size=7), len(seen)))
    sizes = [2, 2, 2] if name == "mixture" else [2, 1, 2, 1, 2][: settings.get("max_steps", 4)]  # an epoch has 3
    assert sum(sizes) == len(seen)
    for step, done in enumerate(itertools.accumulate(sizes), 1):
        resumed = made("resumed")
        assert seen_by(resumed, resume_from_checkpoint=f"{tmp_path}/unbroken/checkpoint-{step}") == seen[done:]
        assert tuning.weights(resumed.model) == tuning.weights(unbroken.model)


def run_until(root, out, kind, name, batch_size, kill_at):
    made = resumable(root, out / "saved", kind, name, {"max_steps": 8, "save_steps": 2}, batch_size)
    count = itertools.count(1)
    watch(made, lambda ids: kill() if next(count) == kill_at else note(out / f"until {kill_at}", ids))
    made.train(resume_from_checkpoint=None if kill_at else True)
    return tuning.weights(made.model)


@pytest.mark.parametrize(
    ("kind", "name", "before", "after"),
    [("plain", "chats", 2, 1), ("trl", "mixture", 1, 2), ("plain", "stream", 2, 1)],
    indirect=["kind"],
)
@pytest.mark.filterwarnings("ignore:.*end their documents differently")
def test_a_killed_job_goes_on_with_another_number_of_ranks(root, tmp_path, kind, name, before, after):
    on_ranks(run_until, root, tmp_path, kind, name, 4 // before, 7, ranks=before, killed=True)
    weights = on_ranks(run_until, root, tmp_path, kind, name, 4 // after, None, ranks=after)[0]
    unbroken = resumable(root, tmp_path / "unbroken", kind, name, {"max_steps": 8, "save_strategy": "no"}, 4)
    seen = seen_by(unbroken)
    assert noted(tmp_path / "until 7") == seen[:6] and noted(tmp_path / "until None") == seen[4:]
    np.testing.assert_allclose(weights, tuning.weights(unbroken.model), atol=2e-4)


def test_a_checkpoint_within_a_step_counts_none_of_its_batches(root, tmp_path):
    class Preempted(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **_):
            if state.global_step == 2:
                first._save_checkpoint(first.model, trial=None)  # as enable_jit_checkpoint does on SIGTERM

    first, second = (resumable(root, tmp_path, "plain", "chats", {"save_strategy": "no"}) for _ in range(2))
    first.add_callback(Preempted)
    seen = seen_by(first)
    assert seen_by(second, resume_from_checkpoint=True) == seen[4:]


@pytest.fixture
def checkpoint(root, tmp_path):
    """After 8 rows."""
    resumable(root, tmp_path / "first", "plain", "chats", {"max_steps": 2}).train()
    return tmp_path / "first/checkpoint-2"


def rows_after(checkpoint, made):
    return list(itertools.chain(*seen_by(made, resume_from_checkpoint=str(checkpoint))))


def test_a_resume_with_other_batch_sizes(root, tmp_path, checkpoint):
    rows = [ids[0] for ids in ids_of(loader(root / "chats", batch_size=1))]
    same_global_batch = resumable(root, tmp_path, "plain", "chats", {"gradient_accumulation_steps": 4}, 1)
    assert rows_after(checkpoint, same_global_batch) == rows[8:]
    with raises(ValueError, "end at the wrong place", "max_steps"):
        rows_after(checkpoint, resumable(root, tmp_path, "plain", "chats", {"gradient_accumulation_steps": 1}, 1))
    made = resumable(root, tmp_path, "plain", "chats", {"gradient_accumulation_steps": 1, "max_steps": 7}, 1)
    assert rows_after(checkpoint, made) == rows[8:13]


def test_a_checkpoint_of_other_data_or_of_no_loader_is_refused(root, tmp_path, checkpoint):
    with raises(ValueError, "state"):
        rows_after(checkpoint, resumable(root, tmp_path, "plain", "texts", {}))
    state = json.loads((checkpoint / "trainer_state.json").read_text())
    del state["stateful_callbacks"]["plast_uring"]
    (checkpoint / "trainer_state.json").write_text(json.dumps(state))
    with raises(ValueError, "no state of a loader", "ignore_data_skip=True"):
        rows_after(checkpoint, resumable(root, tmp_path, "plain", "texts", {}))
    made = resumable(root, tmp_path, "plain", "texts", {"ignore_data_skip": True, "max_steps": 3})
    with pytest.warns(UserWarning, match="not loaded"):
        assert rows_after(checkpoint, made) == ids_of(take(loader(root / "texts", batch_size=4), 1))[0]


def test_a_resume_with_appended_data_needs_max_steps(root, tmp_path):
    def made(**settings):
        return resumable(tmp_path, tmp_path / "out", "plain", "grown", settings)

    texts = [f"Line {n} of a text. " * 2 for n in range(50)]
    options = {"tokenizer": root / "tokenizer", "workers": 1}
    pretokenize(write_jsonl(tmp_path / "first.jsonl", texts[:42]), tmp_path / "grown", **options)
    seen = list(itertools.chain(*seen_by(made())))
    pretokenize(write_jsonl(tmp_path / "more.jsonl", texts[42:]), tmp_path / "grown", append=True, **options)
    with raises(ValueError, "end at the wrong place", "max_steps"):
        rows_after(tmp_path / "out/checkpoint-1", made())
    assert rows_after(tmp_path / "out/checkpoint-1", made(max_steps=3)) == seen[4:12]


def test_save_state_never_leads_to_an_earlier_place(root, tmp_path):
    def save(folder):
        first.save_model(tmp_path / folder)
        first.save_state()
        shutil.copy(tmp_path / "out/trainer_state.json", tmp_path / folder)

    class Saving(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 3:
                save("during")

        def on_step_end(self, args, state, control, **_):
            control.should_save = state.global_step == 2

    first = resumable(root, tmp_path / "out", "plain", "chats", {"max_steps": 4})
    first.add_callback(Saving)
    first.train()
    save("after")
    made = resumable(root, tmp_path / "out", "plain", "chats", {"max_steps": 5})
    assert seen_by(made, resume_from_checkpoint=f"{tmp_path}/after") == ids_of(loader(root / "chats"))[8:10]
    with raises(ValueError, "no state of a loader for its step 3"):
        rows_after(tmp_path / "during", made)


def test_a_callback_can_skip_after_a_resume(root, tmp_path, checkpoint):
    class Skip(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            made.train_dataset.skip(3)

    made = resumable(root, tmp_path, "plain", "chats", {"max_steps": 3})
    made.add_callback(Skip)
    assert seen_by(made, resume_from_checkpoint=str(checkpoint)) == ids_of(loader(root / "chats"))[7:9]


# The probe


@pytest.mark.parametrize("architecture", ["lfm2", "qwen3_next"])
def test_a_model_that_mixes_documents_is_refused_and_both_ways_out_end_right(root, tmp_path, kind, architecture):
    def made(data):
        return trainer(root, tmp_path, kind, {"max_steps": 2}, model=tuning.model(architecture), train_dataset=data)

    refused = made(loader(root / "chats"))
    for use in (refused.train, lambda: refused.evaluate(loader(root / "chats", drop_last=False))):
        with raises(ValueError, architecture, "packing='pad'", f"output={PLAIN}"):
            use()
    assert tuning.weights(refused.model) == tuning.weights(tuning.model(architecture))
    for name, options in (("chats", {"packing": "pad"}), ("texts", {"output": PLAIN})):
        done = made(loader(root / name, **options))
        done.train()
        expected = tuning.trained_plainly(tuning.model(architecture), take(loader(root / name, **options), 2))
        np.testing.assert_allclose(tuning.weights(done.model), expected[0], atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe", "lfm2", "qwen3_next"])
def test_the_probe_tells_rounding_from_a_leak_and_leaves_no_trace(architecture, dtype):
    from plast_uring.adapters.transformers.probe import check_documents_stay_apart

    def traces():
        gradients = [weight.grad.tolist() for weight in net.parameters() if weight.grad is not None]
        tensors = [tensor.tolist() for tensor in (*net.parameters(), *net.buffers(), torch.get_rng_state())]
        modes = [module.training for module in net.modules()]
        return gradients, tensors, modes, random.getstate(), np.random.get_state()[1].tolist()

    net = tuning.model(architecture, attention_dropout=0.5, initializer_range=0.2).to(dtype).train()
    net.model.layers[0].eval()
    net.register_forward_pre_hook(lambda *_: torch.rand(1).sum().item() and None)
    net(input_ids=torch.tensor([[1, 2]]), labels=torch.tensor([[1, 2]])).loss.backward()
    before = traces()
    if architecture in ("lfm2", "qwen3_next"):
        with raises(ValueError, "see one another"):
            check_documents_stay_apart(net, net.config, 2, net.device)
    else:
        check_documents_stay_apart(net, net.config, 2, net.device)
    assert traces() == before


@pytest.mark.parametrize("always", [False, True])
def test_the_probe_blames_the_boundaries_only_if_they_are_at_fault(root, tmp_path, always):
    def fail(module, arguments, options):
        if always or "cu_seq_lens_q" in options:
            raise RuntimeError("broken")

    made = trainer(root, tmp_path, train_dataset=loader(root / "chats"))
    made.model.register_forward_pre_hook(fail, with_kwargs=True)
    with pytest.raises(RuntimeError) if always else raises(ValueError, "broken", "packing='pad'"):
        made.train()


# Mistakes


@pytest.mark.parametrize(
    ("options", "settings", "parts"),
    [
        ({"output": "pairs"}, {}, ["'pairs'", "output='transformers'"]),
        ({"output": ["input_ids", "targets"]}, {}, ["output='transformers'"]),
        ({"output": PLAIN}, {}, ["would see one another", "packing='pad'"]),
        ({"ignore_index": 0}, {}, ["ignore_index"]),
        ({"rank": 1, "world_size": 2}, {}, ["rank 1 of 2", "rank 0 of 1"]),
        ({"batch_size": 3}, {}, ["batch_size=3", "per_device_train_batch_size is 2"]),
        ({"repeat": True}, {}, ["endless", "max_steps"]),
        ({}, {"data_seed": 1}, ["data_seed", "seed to the loader"]),
        ({}, {"auto_find_batch_size": True}, ["auto_find_batch_size"]),
        ({}, {"accelerator_config": {"split_batches": True}}, ["split_batches"]),
    ],
    ids=str,
)
def test_a_training_loader_that_does_not_fit_is_refused_at_once(root, tmp_path, kind, options, settings, parts):
    with raises(ValueError, *parts):
        trainer(root, tmp_path, kind, settings, train_dataset=loader(root / "chats", **options))


@pytest.mark.parametrize(
    ("options", "remedy"),
    [({"order": 2}, "drop_last=False"), ({"drop_last": False}, "order=2"), ({"repeat": True}, "without repeat=True")],
)
def test_an_evaluation_loader_that_is_not_one_whole_epoch_is_refused(root, tmp_path, options, remedy):
    with raises(ValueError, "eval_dataset['a']", remedy):
        trainer(root, tmp_path, eval_dataset={"a": loader(root / "texts", **options)})
    for use in ("evaluate", "predict"):
        with raises(ValueError, remedy):
            getattr(trainer(root, tmp_path), use)(loader(root / "texts", **options))


def test_what_would_be_ignored_or_go_wrong_is_refused(root, tmp_path, monkeypatch):
    with raises(ValueError, "data_collator"):
        trainer(root, tmp_path, train_dataset=loader(root / "chats"), data_collator=print)
    made = trainer(root, tmp_path, train_dataset=loader(root / "chats"))
    with monkeypatch.context() as patch, raises(ValueError, "DataParallel", "torchrun"):
        patch.setattr(made.args, "_n_gpu", 2)
        made.train()
    with monkeypatch.context() as patch, raises(ValueError, "tensor, context or sequence"):
        patch.setattr(made, "get_tp_size", lambda: 2)
        made.train()
    with monkeypatch.context() as patch, raises(ValueError, "get_train_dataloader was overridden"):
        patch.setattr(made, "get_train_dataloader", lambda ours=made.get_train_dataloader: list(ours()))
        made.train()
    next(iter(made.train_dataset))
    with pytest.warns(UserWarning, match="begins 2 samples into"):
        made.train()


def test_arrays_of_another_framework_are_refused(root, tmp_path):
    needs("jax")
    with raises(ValueError, "framework='torch'"):
        trainer(root, tmp_path, train_dataset=loader(root / "chats", framework="jax")).train()


@pytest.mark.parametrize("setting", [{"assistant_only_loss": True}, {"packing": True}, {"max_length": 32}], ids=str)
def test_what_trl_would_do_to_the_data_is_refused(root, tmp_path, setting):
    needs("trl")
    with raises(ValueError, *setting, "no effect"):
        trainer(root, tmp_path, "trl", setting, train_dataset=loader(root / "chats"))
    with raises(ValueError, "formatting_func"):
        trainer(root, tmp_path, "trl", train_dataset=loader(root / "chats"), formatting_func=str)
    trainer(root, tmp_path, "trl", {"max_length": 64}, train_dataset=loader(root / "chats"))


def test_the_stock_trainers_say_what_is_wrong(root, tmp_path, kind):
    ours = trainer(root, tmp_path, kind, train_dataset=loader(root / "chats"))
    stock = type(ours).__bases__[1]
    # TRL 1 checks the type itself, before it touches the loader.
    advice = r"plast_uring\.adapters\.transformers\.Trainer|must be a `Dataset` or `IterableDataset`, got `Loader`"
    with pytest.raises((TypeError, AttributeError), match=advice):
        stock(ours.model, ours.args, train_dataset=ours.train_dataset, processing_class=ours.processing_class).train()


def test_the_code_of_the_page_runs(tmp_path, monkeypatch):
    needs("trl"), needs("peft")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    rows = [chat(f"Question {n}", "Answer. " * 100) for n in range(6)]
    pretokenize(rows, "sft/train", tokenizer=write_chat_model(tmp_path / "model"), chat=True, workers=1)
    shutil.copytree("sft/train", "sft/test")
    variables = {}
    for code in pages.code_of("docs/trainers/transformers.md"):
        exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "model"), variables)
    assert variables["trainer"].state.global_step and (tmp_path / "tuned/config.json").exists()
