"""Chat data against transformers itself: real templates, a real tokenizer, and a tiny Llama's loss."""

import collections
import os
import random
import re
import subprocess
import sys

import chat_cases
import numpy as np
import pytest
from chatting import TEMPLATE, chat, write_chat_model, write_rows
from effort import IN_CI
from helpers import TESTS, needs, pretokenize
from inline import inline_jobs  # noqa: F401

import plast_uring as pu

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The same text as TEMPLATE and as SmolLM2's own, with the tags that transformers needs for a mask.
TAGGED = TEMPLATE.replace(
    "{{ m.content }}", "{% if m.role == 'user' %}{{ m.content }}<|end|>{% else %}{% generation %}{{ m.content }}"
)
TAGGED = TAGGED.replace("{% endfor %}<|end|>", "{% endfor %}<|end|>{% endgeneration %}{% endif %}")
TAGGED_SMOLLM = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}{% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content }}<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
)


def conversations(count, parts):
    rng = random.Random(0)
    return [
        chat(*("".join(rng.choices(parts, k=rng.randint(1, 6))) for _ in range(2 * rng.randint(1, 3))))
        for _ in range(count)
    ]


def theirs(tokenizer, row, template):
    made = tokenizer.apply_chat_template(row["messages"], chat_template=template, return_assistant_tokens_mask=True)
    return made["input_ids"], made["assistant_masks"]


@pytest.fixture
def llama(tmp_path):
    return write_chat_model(tmp_path / "llama")


def test_every_template_of_trl_gives_the_ids_of_transformers_and_no_other_roles_word():
    needs("transformers"), needs("trl")
    judged = [(name, *case) for name, source in chat_cases.templates().items() for case in chat_cases.judge(source)]
    assert [case for case in judged if case[2].startswith("WRONG")] == []
    outcomes = collections.Counter(outcome.partition(":")[0] for _, _, outcome in judged)
    assert outcomes["accepted"] > 1000 and outcomes["refused"] < 0.02 * outcomes["accepted"]


def test_masks_equal_those_from_offsets_where_answers_begin_awkwardly(tmp_path):
    try:
        # Not `AutoTokenizer`, which builds GPT-2's pipeline in place of the one in the file.
        tokenizer = needs("transformers").PreTrainedTokenizerFast.from_pretrained(SMOLLM)
    except OSError as error:
        if IN_CI:
            raise
        pytest.skip(str(error))
    system = {"role": "system", "content": "Be brief."}
    parts = ["\n", " ", "  ", "\t", "Hello", " world", "'s", "12", "é", "東京", "🙂", ".", "<", "|>"]
    rows = [{"messages": [system, *row["messages"]]} for row in conversations(200, parts)]
    for number, given in enumerate((SMOLLM, tokenizer)):
        data = pretokenize(rows, tmp_path / str(number), tokenizer=given, chat=True)
        for i, row in enumerate(rows):
            assert data.document(i).tolist() == tokenizer.apply_chat_template(row["messages"])["input_ids"]
            assert data.mask(i).tolist() == theirs(tokenizer, row, TAGGED_SMOLLM)[1]


def test_the_loss_of_a_packed_batch_is_that_of_its_conversations_one_by_one(llama, tmp_path):
    torch, transformers = needs("torch"), needs("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    model = transformers.AutoModelForCausalLM.from_pretrained(llama)
    rows = conversations(12, ["\n", " a", "b", "cd"])
    data = pretokenize(rows, tmp_path / "sft", tokenizer=llama, chat=True)
    options = {"seq_len": 256, "output": "transformers", "framework": "torch", "backend": "mmap"}
    with pu.Loader(data, batch_size=1, **options) as loader:
        packed_rows = len(loader)
    assert 1 < packed_rows < len(rows) / 2
    with pu.Loader(data, batch_size=packed_rows, **options) as loader, torch.no_grad():
        packed, losses, weights = model(**next(iter(loader))).loss.item(), [], []
        for row in rows:
            ids, mask = (torch.tensor([values]) for values in theirs(tokenizer, row, TAGGED))
            losses.append(model(ids, labels=ids.masked_fill(mask == 0, -100)).loss.item())
            weights.append(mask.sum().item())
    assert packed == pytest.approx(np.average(losses, weights=weights), rel=1e-5)


def test_the_example_makes_the_loss_fall(llama, tmp_path):
    chats = write_rows(tmp_path / "chats.jsonl", [chat(f"Say it {n}.", "Here it is.") for n in range(120)])
    flags = [chats, "--out", tmp_path / "sft", "--model", llama, "--seq-len=128", "--epochs=3", "--learning-rate=1e-2"]
    command = [sys.executable, TESTS.parent / "examples/fine_tune.py", *flags, "--save", tmp_path / "trained"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True)
    losses = list(map(float, re.findall(r"'loss': '?([\d.e-]+)", done.stdout)))
    assert done.returncode == 0 and (tmp_path / "trained/config.json").exists(), done.stderr
    assert len(losses) > 20 and losses[0] > 5 and max(losses[-5:]) < losses[0] / 5
