"""The provider for Megatron: first beside megatron.core's datasets, which is quick, and then in Megatron's own loop."""

import importlib
import importlib.util
import itertools
import json
import os
import shutil
import sys
import types
import warnings
from pathlib import Path

import launching
import masked
import numpy as np
import pages
import pytest
from helpers import counting_documents, needs, raises, write_bare, write_documents

import plast_uring as pu

EOD, PAD, LENGTH = 3999, 3998, 8
RESETS = ["reset_position_ids", "reset_attention_mask", "eod_mask_loss"]
FLAGS = {
    **dict.fromkeys([*RESETS, "dataloader_inter_document_masking", "allow_ambiguous_pad_tokens"], False),
    **dict.fromkeys(["skip_train", "full_validation", "multiple_validation_sets"], False),
    **dict.fromkeys(["data_path", "train_data_path", "valid_data_path", "split", "phase_transition_iterations"]),
    **{"dataloader_type": "external", "create_attention_mask_in_dataloader": True, "seq_length": LENGTH, "seed": 7},
    **{"micro_batch_size": 2, "global_batch_size": 8, "eval_iters": 0},
    **{"iteration": 0, "consumed_train_samples": 0, "consumed_valid_samples": 0},
}


@pytest.fixture(autouse=True)
def small_ring(plain_environment, monkeypatch):
    """Or each loader reads thousands of epochs of this tiny data ahead."""
    monkeypatch.setenv("PLAST_URING_RING_SIZE", "65536")


@pytest.fixture(scope="module")
def has_loop():
    """Older wheels have only megatron.core."""
    needs("torch"), needs("megatron")
    return importlib.util.find_spec("megatron.training") is not None


@pytest.fixture(scope="module")
def adapter(has_loop):
    with warnings.catch_warnings(action="ignore"), pytest.MonkeyPatch.context() as patch:
        if has_loop:
            importlib.import_module("megatron_on_cpu")
        else:
            patch.setitem(sys.modules, "megatron.training", types.ModuleType("megatron.training"))
        return importlib.import_module("plast_uring.adapters.megatron")


def tokenizer(pad=PAD):
    return types.SimpleNamespace(eod=EOD, pad=pad, vocab_size=4000, unique_identifiers={})


@pytest.fixture
def provide(adapter, monkeypatch):
    """Calls a provider under some flags, with a stand-in for megatron.training."""
    from megatron.core import parallel_state
    from megatron.core.datasets.utils import get_blend_from_list

    def blends(args):
        paths = [args.data_path, args.train_data_path, args.valid_data_path, None]
        whole, *each = (get_blend_from_list(own and own.split()) for own in paths)
        return whole, each if any(each) else None

    def provide(provider=None, rank=0, ranks=1, pad=PAD, **flags):
        args = types.SimpleNamespace(**FLAGS | flags)
        utils = types.SimpleNamespace(get_blend_and_blend_per_split=blends)
        training = types.SimpleNamespace(get_args=lambda: args, get_tokenizer=lambda: tokenizer(pad), utils=utils)
        monkeypatch.setattr(adapter, "training", training)
        monkeypatch.setattr(parallel_state, "get_data_parallel_rank", lambda: rank)
        monkeypatch.setattr(parallel_state, "get_data_parallel_world_size", lambda: ranks)
        return (provider or adapter.provider())(None)

    return provide


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    """Tokens count from 1 in `web` and from 2,001 in `code`. Returns the documents of each."""
    monkeypatch.chdir(tmp_path)
    lengths = np.random.default_rng(0).integers(1, 30, 150)
    documents = {"web": counting_documents(lengths[:101]), "code": counting_documents(lengths[101:], first=2001)}
    for name, own in documents.items():
        write_documents(tmp_path / name, own)
    return documents


def megatrons_datasets(prefix, split, pad=PAD, **flags):
    """One epoch of each part."""
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig

    flags = dict.fromkeys(RESETS, False) | flags
    with warnings.catch_warnings(action="ignore"):
        config = GPTDatasetConfig(1, LENGTH, ([prefix], None), split=split, tokenizer=tokenizer(pad), **flags)
        return BlendedMegatronDatasetBuilder(GPTDataset, [None] * 3, lambda: True, config).build()


def rows(batches, count):
    return [row for batch in itertools.islice(batches, count) for row in batch["tokens"].tolist()]


@pytest.mark.parametrize(
    ("switches", "pad"),
    [
        ([], PAD),
        (["reset_position_ids"], None),
        (["reset_attention_mask"], None),
        (["eod_mask_loss"], EOD),
        (RESETS, PAD),
        (["reset_position_ids", "allow_ambiguous_pad_tokens"], EOD),
        (["inter_document_masking"], PAD),
        (["inter_document_masking", "reset_position_ids", "eod_mask_loss"], PAD),
    ],
)
def test_a_batch_is_that_of_megatrons_dataset(provide, adapter, has_loop, tmp_path, switches, pad):
    import torch

    if "inter_document_masking" in switches and not has_loop:
        pytest.skip("this Megatron has no cu_seqlens")
    rng = np.random.default_rng(1)
    documents = [[*rng.choice([5, 6, 7, 8, 9, PAD, EOD], n), EOD] for n in rng.integers(0, 14, 60)]
    write_documents(tmp_path / "stored", documents)
    theirs, _, _ = megatrons_datasets(f"{tmp_path}/stored/shard_00000", "1", pad, **dict.fromkeys(switches, True))
    theirs.masks_and_position_ids_are_cacheable = False  # before 0.21 it caches the first sample's padding
    # It shuffles the documents, cuts them into samples and shuffles those. We get the documents in its order.
    write_documents(tmp_path / "shuffled", [documents[number] for number in theirs.document_index])
    samples = [theirs[place] for place in np.argsort(theirs.shuffle_index)]

    flags = {name.replace("inter", "dataloader_inter"): True for name in switches}
    ours, _, _ = provide(adapter.provider(tmp_path / "shuffled", shuffle=False), pad=pad, **flags)
    batches = list(itertools.islice(ours, len(samples) // 2))
    assert len(batches) > 20
    for number, batch in enumerate(batches):
        torch.testing.assert_close(batch, torch.utils.data.default_collate(samples[2 * number :][:2]), rtol=0, atol=0)
        assert all(tensor.is_contiguous() for tensor in batch.values())  # or the broadcast fails


@pytest.mark.parametrize("split", ["969,30,1", "50, 25, 25", "1,1,1", "0.9/0.1"])
def test_each_part_has_megatrons_documents(provide, tmp_path, split):
    documents = counting_documents([9, 12, 10] * 334)
    write_documents(tmp_path / "data", documents)
    prefix = f"{tmp_path}/data/shard_00000"
    for number, theirs in enumerate(megatrons_datasets(prefix, split)):
        if theirs is None:
            continue
        tokens = [token for document in theirs.indices for token in documents[document]]
        samples = np.reshape(tokens[: (len(tokens) - 1) // LENGTH * LENGTH], (-1, LENGTH)).tolist()
        ours = provide(data_path=prefix, split=split, micro_batch_size=1, eval_iters=1, pad=None)[number]
        assert sorted(rows(ours, len(samples))) == sorted(rows(ours, len(samples))) == samples


def test_a_blend_follows_its_weights_or_else_the_sizes(provide, corpus):
    weighted, _, _ = provide(data_path="3 web 1 code/shard_00000 0 web", split="1")
    assert sum(row[0] > 2000 for row in rows(weighted, 400)) == pytest.approx(200, abs=6)
    plain, _, _ = provide(data_path="web code", split="1", micro_batch_size=1)
    firsts = [first for own in corpus.values() for first in range(own[0][0], own[-1][-1] - LENGTH + 1, LENGTH)]
    for _ in range(2):
        assert sorted(row[0] for row in rows(plain, len(firsts))) == firsts


@pytest.mark.parametrize("shuffle", ["full", "block"])
@pytest.mark.parametrize("blend", ["{}web", "{0}web {0}code", "2 {0}web 1 {0}code"])
def test_the_consumed_samples_give_the_place_on_any_ranks_and_wherever_the_data_lies(
    provide, adapter, corpus, shuffle, blend
):
    provider = adapter.provider(shuffle=shuffle, **{"block_samples": 4} if shuffle == "block" else {})
    flags = {"split": "8,1,1", "eval_iters": 1}
    whole = [rows(part, 200) for part in provide(provider, data_path=blend.format(""), **flags)]
    for name in corpus:
        shutil.move(name, f"moved_{name}")
    flags |= {"iteration": 30, "consumed_train_samples": 240, "consumed_valid_samples": 48, "micro_batch_size": 1}
    ranks = [provide(provider, rank, 4, data_path=blend.format("moved_"), **flags) for rank in range(4)]
    for number, consumed in enumerate([240, 48, 0]):
        steps = zip(*(rows(parts[number], 30) for parts in ranks), strict=True)
        assert [row for step in steps for row in step] == whole[number][consumed:][:120]


def test_a_phase_and_a_run_without_training_begin_their_data_anew(provide, corpus):
    flags = {"data_path": "web", "split": "1,1", "eval_iters": 1}
    train, valid, _ = (part and rows(part, 8) for part in provide(**flags))
    flags |= {"iteration": 11, "consumed_train_samples": 88, "consumed_valid_samples": 8}
    assert rows(provide(**flags, phase_transition_iterations=[4, 10, 20])[0], 4) == train[8:]
    nothing, again, _ = provide(**flags, skip_train=True)
    assert nothing is None and rows(again, 8) == valid


def test_a_new_batch_size_keeps_the_order_or_is_refused(provide, adapter, corpus):
    flags = {"iteration": 5, "consumed_train_samples": 40, "global_batch_size": 16}
    for options in ({}, {"shuffle": "block", "block_samples": 4}):
        expected = rows(provide(adapter.provider("web", **options))[0], 40)[40:]
        if options:
            with raises(ValueError, "40 samples in 5 iterations", "lanes="):
                provide(adapter.provider("web", **options), **flags)
            options["lanes"] = 8
        assert rows(provide(adapter.provider("web", **options), **flags)[0], 20) == expected


def test_remote_data_asks_for_a_shuffle_that_outlasts_a_move(provide, adapter, corpus, site):
    flags = {"data_path": site.put(Path("web")), "split": "9,1"}
    with pytest.warns(RuntimeWarning, match="shuffle='block'"):
        remote = rows(provide(**flags)[0], 20)
    assert rows(provide(adapter.provider(shuffle="block"), **flags)[0], 20) == remote
    assert rows(provide(adapter.provider(shuffle="block"), data_path="web", split="9,1")[0], 20) == remote


def test_conversations_keep_their_masks_and_padding_has_no_loss(provide, adapter, tmp_path):
    documents = counting_documents([3, 4, 5, 2, 6, 7, 3, 5], first=10)
    masks = [[place >= len(document) // 2 for place in range(len(document))] for document in documents]
    provider = adapter.provider(masked.write_native(tmp_path / "chats", documents, masks))
    train, _, _ = provide(provider, dataloader_inter_document_masking=True, micro_batch_size=5)
    batch = {key: tensor.numpy() for key, tensor in next(train).items()}
    answers = list(itertools.compress(masked.flat(documents), masked.flat(masks)))
    assert sorted(batch["labels"][batch["loss_mask"] == 1]) == answers and batch["labels"].min() == 0
    pieces = [np.split(row, cuts) for row, cuts in zip(batch["tokens"], batch["cu_seqlens"], strict=True)]
    assert sorted(piece.tolist() for piece in masked.flat(pieces) if piece.max(initial=0) >= 10) == documents
    with raises(ValueError, "--reset-position-ids", "--dataloader-inter-document-masking"):
        provide(provider, reset_position_ids=True)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"dataloader_type": "single"}, "--dataloader-type external"),
        ({"fim_data": True}, "--fim-data works only"),
        ({"sft": True}, "chat=True"),
        ({"mock_data": True}, "--mock-data"),
        ({}, "no training data"),
        ({"data_path": "web"}, "needs --split"),
        ({"train_data_path": "web", "split": "9,1"}, "--split divides only"),
        ({"data_path": "web", "split": "7,0,3", "eval_iters": 1}, "--eval-iters 0"),
        (
            {"data_path": "web", "split": "969,30,1", "eval_iters": 1},
            "the test data, a share of --split 969,30,1: it gets none of the 101",
        ),
        (
            {"data_path": "web", "split": "90,9,1", "eval_iters": 1, "seq_length": 64},
            "the test data, a share of --split 90,9,1",
        ),
        ({"data_path": "mix.toml", "split": "9,1"}, "--train-data-path"),
        ({"data_path": "bare", "split": "9,1"}, "bare has no index"),
    ],
)
def test_flags_that_cannot_be_followed_are_refused(provide, corpus, flags, words):
    Path("mix.toml").write_text("[sources.web]\npath = 'web'")
    Path("bare").mkdir(), np.save("bare/tokens.npy", np.arange(100, dtype="u2"))
    with raises(ValueError, words):
        provide(**flags)


def test_arguments_that_cannot_be_followed_are_refused(provide, adapter, corpus, tmp_path):
    with raises(ValueError, "seq_len", "--seq-length"):
        adapter.provider(seq_len=8)
    with raises(ValueError, "Leave one of them out"):
        provide(adapter.provider("web"), train_data_path="code")
    endless = pu.Mixture({"code": write_bare(tmp_path / "bare", np.arange(99, dtype="u2"))}, {"code": 1})
    with raises(ValueError, "Mixture(sources)"):
        provide(adapter.provider("web", endless), full_validation=True)


# Megatron's own loop

RUN = f"--dataloader-type external --seq-length {LENGTH} --eval-interval 2 --eval-iters 1 --micro-batch-size 1"
BLEND = "--data-path 2 web 1 code --split 8,1,1 --train-iters 8"


def train(log, flags, code, kill_at):
    """One rank. Of each tensor-parallel group, the last notes what it has got by Megatron's broadcast."""
    import megatron_on_cpu
    from megatron.core import mpu, utils
    from megatron.training import get_train_state

    def on_batch(batch, model):
        if model.training and get_train_state().iteration == kill_at:
            launching.kill()
        if mpu.get_tensor_model_parallel_rank() == mpu.get_tensor_model_parallel_world_size() - 1:
            batch = batch | {"offsets": utils.flatten_batch_for_packed_sequences(dict(batch))["cu_seqlens"]}
            for key in ("tokens", "labels", "loss_mask", "offsets"):
                if batch[key] is not None:
                    launching.note(f"{log}-{'train' if model.training else 'eval'}-{key}", batch[key])

    exec(code, names := {})
    megatron_on_cpu.pretrain(names["train_valid_test_datasets_provider"], flags, on_batch)


@pytest.fixture
def run(has_loop, corpus):
    """Runs `pretrain`, and returns a function that gives the noted rows of all ranks, such as the "train-tokens"."""
    if not has_loop:
        pytest.skip("this Megatron has no megatron.training")
    numbers = itertools.count()

    def run(flags, ranks=1, options="", kill_at=None, code=None):
        log = os.path.abspath(f"log{next(numbers)}")
        code = code or pages.code_of("docs/trainers/megatron.md")[0].replace("provider()", f"provider({options})")
        work = (train, log, f"{RUN} {flags}", code, kill_at)
        launching.launch(*work, ranks=ranks, killed=kill_at is not None, preload=["megatron_on_cpu"])
        return lambda what: masked.flat(launching.noted(f"{log}-{what}"))

    return run


@pytest.mark.parametrize("options", ["", "shuffle='block', block_samples=4"])
def test_a_killed_run_resumes_on_other_ranks(run, options):
    flags = f"{BLEND} --global-batch-size 8 --iterations-to-skip 2"
    whole = run(flags, 1, options)
    flags += " --save saved --load saved --save-interval 4"
    before = run(flags, 2, options, kill_at=5)
    after = run(f"{flags} --micro-batch-size 2", 4, options)
    assert len({row[0] for row in whole("train-tokens")}) == 7 * 8
    assert before("train-tokens") == whole("train-tokens")[: 4 * 8]
    assert after("train-tokens") == whole("train-tokens")[3 * 8 :]
    assert before("eval-tokens") + after("eval-tokens") == whole("eval-tokens")


def test_a_growing_batch_keeps_the_order(run):
    options = "shuffle='block', block_samples=4"
    steady = run(f"{BLEND} --global-batch-size 8", 1, options)
    flags = f"{BLEND} --step-batch-size-schedule 0:2,{6 * LENGTH}:8 --save saved --load saved --save-interval 100"
    small, large = run(flags, 1, options), run(flags, 2, options)  # Megatron saves and stops where the size changes
    assert len(small("train-tokens")) == 3 * 2
    assert small("train-tokens") + large("train-tokens") == steady("train-tokens")[: 3 * 2 + 5 * 8]


@pytest.mark.parametrize(
    "layout",
    [
        "--tensor-model-parallel-size 2 --reset-attention-mask",
        "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1",
        "--pipeline-model-parallel-size 4",
    ],
)
def test_model_parallel_ranks_share_their_batches(run, layout):
    flags = f"{BLEND} --train-iters 2 --global-batch-size 8 --eval-micro-batch-size 2"
    alone, together = run(flags), run(f"{flags} {layout}", 4)
    for what in ("train-tokens", "train-labels", "eval-tokens", "eval-labels"):
        assert together(what) == alone(what) != []


def test_megatron_reads_the_offsets_as_the_documents(run, corpus):
    flags = f"{BLEND} --train-iters 2 --global-batch-size 8 --micro-batch-size 4 --dataloader-inter-document-masking"
    noted = run(f"{flags} --tensor-model-parallel-size 2", 2)
    firsts = [document[0] for documents in corpus.values() for document in documents]
    for tokens, offsets in zip(np.reshape(noted("train-tokens"), (4, -1)), noted("train-offsets"), strict=True):
        begins = [place for place, token in enumerate(tokens) if token in firsts or place % LENGTH == 0]
        assert offsets == [*begins, len(tokens)]
    assert max(map(len, noted("train-offsets"))) > 5


def test_full_validation_scores_each_token_once(run, corpus):
    blends = {"train": "1 web 1 code", "valid": ["code", "web"], "test": None}
    Path("blends.json").write_text(json.dumps(blends))
    flags = "--per-split-data-args-path blends.json --full-validation --multiple-validation-sets"
    noted = run(f"{flags} --train-iters 2 --global-batch-size 16 --micro-batch-size 4", 2)
    scored = np.array(noted("eval-labels"))[np.array(noted("eval-loss_mask")) == 1]
    once = [token for documents in corpus.values() for token in masked.flat(documents)[1:]]
    assert sorted(scored) == sorted(once * 2)  # after iteration 2, and again at the end


def test_the_manual(run):
    [command] = pages.code_of("docs/trainers/megatron.md", ["sh"])
    flags = command.replace("\\\n", "").partition("$YOUR_FLAGS")[2]
    os.mkdir("tokens")
    for name, first in (("web", 1), ("code", 2001)):
        write_documents(Path("tokens", name), [[first + number] * 10 for number in range(1000)])
    Path("blend.txt").write_text("0.7 tokens/web\n0.3 tokens/code\n")
    short = "--train-iters 2 --global-batch-size 10"
    tokens = run(f"{flags} {short}")("train-tokens")
    assert sum(row[0] > 2000 for row in tokens) == 6
    assert run(f"--data-args-path blend.txt --split 969,30,1 {short}")("train-tokens") == tokens
    for code in pages.code_of("docs/trainers/megatron.md")[1:]:
        assert len(run(short, code=code)("train-tokens")) == 20
