"""Runs of torchtitan's own trainer, with a tiny Llama 3."""

import json
import os
import sys
from pathlib import Path

import titan_on_cpu  # noqa: F401

# isort: split
import launching
import torch
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.config import ConfigLoader
from torchtitan_recipes.models import llama3
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

from plast_uring.adapters.torchtitan import DataLoader, Validator

CONTEXT, ROWS, ROWS_IN_A_STEP = 16, 2, 8


def tiny_llama(context=CONTEXT):
    """It works in the current folder."""
    config = llama3_debugmodel(context)
    config.model.layers, config.model.local_compile_regions = config.model.layers[:1], []
    config.training.num_tokens_per_microbatch_per_dp_rank = ROWS * context
    config.training.mixed_precision_param, config.training.steps = "float32", 2
    config.activation_remat = None  # needs a newer torch
    config.hf_assets_path, config.debug.seed = "assets", 0
    return config


def write_assets(folder):
    """The trainer loads a tokenizer, even though only its own data loader uses one."""
    (folder / "assets").mkdir()
    model = {"type": "BPE", "vocab": {"a": 0}, "merges": []}
    (folder / "assets/tokenizer.json").write_text(json.dumps({"version": "1.0", "model": model}))


def train(folder, name, steps, die_after=None):
    """Notes the rows that reach the model and the losses, in `folder / name`. A checkpoint is saved at step 2."""
    os.chdir(folder)
    config = tiny_llama()
    config.training.steps, config.training.num_tokens_per_train_step = steps, ROWS_IN_A_STEP * CONTEXT
    config.dataloader = DataLoader.Config(data="train", seed=5, max_num_documents=32)
    held_out = DataLoader.Config(data="held_out", max_num_documents=32, loader_arguments={"packing": "best_fit"})
    config.validator = Validator.Config(freq=3, dataloader=held_out)
    config.checkpointer = CheckpointManager.Config(interval=2)
    trainer = config.build()
    model, notes = trainer.engine.model_parts[0], Path(name)
    notes.mkdir(exist_ok=True)
    preprocess = model.preprocess_inputs

    def watch_batch(batch, **others):
        kind = "train" if model.training else "validation"
        if kind == "train" and trainer.engine.num_completed_steps == die_after:
            torch.distributed.barrier()
            launching.kill()
        launching.note(notes / f"{kind}{trainer.engine.num_completed_steps}", batch["labels"].reshape(ROWS, CONTEXT))
        return preprocess(batch, **others)

    def watch_metrics(metrics, step):
        for key in ("loss_metrics/global_avg_loss", "validation_metrics/loss"):
            if key in metrics and torch.distributed.get_rank() == 0:
                (notes / f"{key.partition('_')[0]}{step}.json").write_text(json.dumps(metrics[key]))

    model.preprocess_inputs, trainer.metrics_processor.logger.log = watch_batch, watch_metrics
    trainer.train()
    del model.preprocess_inputs
    loss = loss_of_each_document_alone(trainer) if torch.distributed.get_world_size() == 1 else None
    trainer.close()
    return loss


@torch.no_grad()
def loss_of_each_document_alone(trainer):
    engine, total, count = trainer.engine, 0, 0
    model, context = engine.model_parts[0], engine.parallelism_context
    model._skip_lm_head = False
    for document in map(torch.tensor, json.loads(Path("held_out.json").read_text())):
        batch = {"input": document[:-1], "labels": document[1:], "positions": torch.arange(len(document) - 1)}
        with context.activate_spmd():
            inputs, labels, others, _ = model.preprocess_inputs(
                batch, parallelism_context=context, parallelism=trainer.config.parallelism
            )
            total += torch.nn.functional.cross_entropy(model(inputs, **others), labels, reduction="sum").item()
        count += len(labels)
    return total / count


def train_recipes(folder, names):
    """Each function of my_recipes.py, found as torchtitan's command line finds it, with a tiny model for the 8B one."""
    os.chdir(folder)
    sys.path.insert(0, str(folder))
    llama3.llama3_8b = lambda seq_len: tiny_llama(64)
    positions = []
    for name in names:
        trainer = ConfigLoader().load(["--module", "my_recipes", "--config", name]).build()
        trainer.train()
        positions.append(trainer.dataloader.loader.position)
        trainer.close()
    return positions
