"""Tiny models and data for the transformers adapter, and the same training in plain torch to compare it with."""

import numpy as np
import torch
import transformers
from chatting import chat, write_chat_tokenizer
from helpers import pretokenize, write_jsonl

import plast_uring as pu

SIZES = {"vocab_size": 300, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "router_aux_loss_coef": 0.0}
ARCHITECTURES = {
    "llama": {},
    "qwen3_moe": EXPERTS | {"head_dim": 8},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_next": EXPERTS
    | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 8, "shared_expert_intermediate_size": 8}
    | {f"linear_{kind}_head_dim": 4 for kind in ("key", "value")}
    | {f"linear_num_{kind}_heads": 2 for kind in ("key", "value")},
}
RATE = 0.1


def write_data(root):
    """Conversations whose answers differ much in length, so that a mean of means is far from the mean."""
    lengths = np.random.default_rng(0).integers(1, 7, 37) ** 2
    rows = [chat(f"Q{n}", (f"{n} is it. " * 9)[:length]) for n, length in enumerate(lengths)]
    tokenizer = write_chat_tokenizer(root / "tokenizer", tokenizer_class="PreTrainedTokenizerFast", bos_token="<s>")
    pretokenize(rows, root / "chats", tokenizer=tokenizer, chat=True, workers=1)
    texts = write_jsonl(root / "texts.jsonl", [f"Line {n} of a text. " * (1 + n % 3) for n in range(40)])
    pretokenize(texts, root / "texts", tokenizer=tokenizer, workers=1)
    return root


def model(architecture="llama", **config):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, **SIZES | ARCHITECTURES[architecture] | config)
    return transformers.AutoModelForCausalLM.from_config(config)


def loader(data, **options):
    defaults = {"seq_len": 64, "batch_size": 2, "output": "transformers", "framework": "torch", "backend": "mmap"}
    return pu.Loader(data, **defaults | options)


def trainer(root, out, kind="plain", settings=(), **options):
    """With plain SGD and no clipping, so that a wrong scale of the loss shows in the weights."""
    defaults = {"per_device_train_batch_size": 2, "num_train_epochs": 1, "save_strategy": "no", "logging_steps": 1}
    defaults |= {"optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0.0}
    defaults |= {"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True}
    defaults |= {"dataloader_pin_memory": False}
    if kind == "plain":
        from transformers import TrainingArguments as Arguments

        from plast_uring.adapters.transformers import Trainer
    else:
        from trl import SFTConfig as Arguments

        from plast_uring.adapters.trl import SFTTrainer as Trainer

        options["processing_class"] = transformers.AutoTokenizer.from_pretrained(root / "tokenizer")
    return Trainer(options.pop("model", None) or model(), Arguments(str(out), **defaults | dict(settings)), **options)


def weights(trained):
    return torch.cat([weight.detach().flatten() for weight in trained.parameters()]).tolist()


def mean_loss(net, batches, smoothing=0.0):
    """Over all tokens of these batches, with each document alone in a row of its own."""
    total = count = 0
    for batch in batches:
        ids, labels = batch["input_ids"].flatten(), batch["labels"].flatten()
        starts = batch.get("cu_seq_lens_q", torch.arange(0, len(ids), batch["labels"].shape[1])).tolist()
        for own_ids, own_labels in zip(ids.tensor_split(starts), labels.tensor_split(starts), strict=True):
            if targets := int(own_labels[1:].ne(-100).sum()):
                logits = net(input_ids=own_ids[None], use_cache=False).logits[0, :-1]
                loss = torch.nn.functional.cross_entropy(logits, own_labels[1:], label_smoothing=smoothing)
                total, count = total + loss * targets, count + targets
    return total / count


def trained_plainly(net, batches, smoothing=0.0):
    """The weights after a step on each batch, and the losses."""
    optimizer, losses = torch.optim.SGD(net.parameters(), RATE), []
    for batch in batches:
        (loss := mean_loss(net, [batch], smoothing)).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return weights(net), losses
