"""Conversations from a file to packed rows, beside TRL's `SFTTrainer` on as many cores."""

import itertools
import json
import random
import shutil
import subprocess
import sys
import time
from importlib import metadata, util
from pathlib import Path

from ...config import Config
from ...dataset import open_dataset
from ...errors import PlastError, WorkerError, trying_to
from ...formats.native import manifest
from ...loader import Loader
from ...prepare import chat, pretokenize
from ...prepare.pool import usable_cores
from ...tokenizer import tokenizer_files
from ...tokenizer.chat import Chat, counts
from . import trl_job
from .measure import Comparison, Results, medians

MAX_BYTES = 64 * 2**20
_SEQ_LEN = 8192
_MARKERS = "<|im_start|>", "<|im_end|>"
# TRL has to be told where the answers are. We get the template without those tags, as most models have it.
_FOR_TRL = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' }}{% if message.role == 'assistant' %}"
    "{% generation %}{{ message.content + '<|im_end|>' }}{% endgeneration %}{% else %}"
    "{{ message.content + '<|im_end|>' }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_UNMARKED = _FOR_TRL.replace("{% generation %}", "").replace("{% endgeneration %}", "")


def compare(folder: Path, texts: list[str], text_bytes: int, tokenizer: str, rounds: int) -> Results:
    if missing := [name for name in ("trl", "transformers", "datasets", "torch") if not util.find_spec(name)]:
        return Results({}, [f"No row for chat, which needs {', '.join(missing)}."])
    try:
        definition = tokenizer_files.locate(tokenizer).definition
    except PlastError as error:
        return Results({}, [f"No row for chat: {error}"])
    if definition is None:
        return Results({}, ["No row for chat: TRL cannot use the bytes tokenizer."])
    with trying_to(f"write to {folder}"):
        _write_tokenizer(folder / "model", definition)
        conversations = _write_conversations(folder / "chats.jsonl", texts, text_bytes)
    cores, made = usable_cores(), {}

    def ours() -> float:
        shutil.rmtree(out := folder / "out", ignore_errors=True)
        shutil.rmtree(cache := folder / "cache", ignore_errors=True)
        started = time.perf_counter()
        pretokenize(folder / "chats.jsonl", out, tokenizer=folder / "model", chat=Chat(_UNMARKED), progress=False)
        with Loader(
            out,
            seq_len=_SEQ_LEN,
            too_long="truncate",
            batch_size=1,
            output="transformers",
            config=Config(cache_dir=cache),
        ) as rows:
            next(iter(rows))  # all conversations have their rows by now
        seconds = time.perf_counter() - started
        made["We"] = open_dataset(out).num_tokens, manifest.read(str(out)).job[chat.COUNTS][counts.TRAINED]
        return seconds

    def theirs() -> float:
        shutil.rmtree(folder / "trl", ignore_errors=True)
        arguments = [trl_job.__file__, folder / "model", folder / "chats.jsonl", folder / "trl", _SEQ_LEN, cores]
        done = subprocess.run([sys.executable, "-P", *map(str, arguments)], capture_output=True, text=True)
        if done.returncode:
            raise WorkerError(f"the job of TRL failed: {done.stderr[-1000:]}")
        seconds, tokens, trained = done.stdout.split()[-3:]
        made["TRL"] = int(tokens), int(trained)
        return float(seconds)

    rate = {side: conversations / 1e3 / took for side, took in medians({"ours": ours, "trl": theirs}, rounds).items()}
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("trl", "transformers", "tokenizers"))
    notes = [f"Chat ran {conversations:,} conversations with {tokenizer} on {cores} cores ({versions})."]
    notes += (f"{side} made {tokens:,} tokens, {trained:,} with loss." for side, (tokens, trained) in made.items())
    return Results(
        {"chat_vs_trl": Comparison("prepare chat", "k chats/s", rate["ours"], "TRL", rate["trl"], 10)}, notes
    )


def _write_tokenizer(folder: Path, definition: bytes) -> None:
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_str(definition.decode())
    tokenizer.add_special_tokens(list(_MARKERS))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _MARKERS[1], "chat_template": _FOR_TRL}
    folder.mkdir()
    (folder / "tokenizer.json").write_text(tokenizer.to_str(), "utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def _write_conversations(path: Path, texts: list[str], size: int) -> int:
    """Of one to four questions, each with a longer answer, cut from the texts. Gives their number."""
    rng, words = random.Random(0), itertools.cycle(word for text in texts for word in text.split())

    def message(role: str, most_words: int) -> dict[str, str]:
        return {"role": role, "content": " ".join(itertools.islice(words, rng.randint(5, most_words)))[:1900]}

    count = 0
    with path.open("w") as file:
        while size > 0:
            turns = [("user", 70), ("assistant", 230)] * rng.randint(1, 4)
            size -= file.write(json.dumps({"messages": list(itertools.starmap(message, turns))}) + "\n")
            count += 1
    return count
