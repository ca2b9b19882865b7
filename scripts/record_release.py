"""Record in tests/releases/VERSION what this release writes and offers. tests/test_releases.py holds later ones to it.

Run it once for each release, in an environment with torch, and commit the folder.
"""

import argparse
import csv
import hashlib
import itertools
import json
import os
import random
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import public_surface
import pyarrow as pa
import pyarrow.parquet as pq

import plast_uring as pu
from plast_uring import cli

RELEASES = Path(__file__).resolve().parents[1] / "tests" / "releases"
WORDS = [f"w{number}" for number in range(500)]
FIELDS = ["inputs", "targets", "position_ids", "sample_ids", "source_ids"]
CHAT_FIELDS = ["input_ids", "labels", "loss_mask", "position_ids", "sample_ids", "source_ids"]
STEPS_BEFORE, STEPS_AFTER = 5, 30  # a state is saved between them, and an epoch ends in the second part
CASES: dict[str, dict[str, Any]] = {  # the data, as `open_data` names it, and the arguments of the loader
    "full": {"data": "tokens", "shuffle": "full", "seed": 1},
    "block": {"data": "tokens", "shuffle": "block", "seed": 2, "block_samples": 5, "repeat": True},
    "block-by-default": {"data": "tokens", "shuffle": "block"},
    "best-fit": {"data": "tokens", "packing": "best_fit", "seed": 3},
    "pad": {"data": "tokens", "packing": "pad", "shuffle": False},
    "parquet": {"data": "table"},
    "mixture": {"data": "mixture", "seed": 4},
    "text": {"data": "text", "seed": 5},
    "text-parquet": {"data": "text-parquet", "seed": 6, "seq_len": 24},
    "text-parquet-in-order": {"data": "text-parquet", "shuffle": False, "seq_len": 24},
    "mixture-block": {"data": "mixture", "shuffle": "block", "seed": 7, "block_samples": 3},
    "mixture-block-by-default": {"data": "mixture", "shuffle": "block"},
    "split": {"data": "split", "seed": 8},
    "split-best-fit": {"data": "split", "packing": "best_fit", "seed": 9},
    "seeded-split": {"data": "seeded-split", "seed": 10},
    "take": {"data": "take", "packing": "best_fit", "seed": 11},
    "slice": {"data": "slice", "seed": 20},
    "without": {"data": "without", "seed": 12},
    "short-row": {"data": "tokens", "order": 2, "drop_last": False, "seq_len": 11},
    "mixture-file": {"data": "mixture-file", "shuffle": "block", "block_samples": 3, "seed": 13},
    "mixture-without-weights": {"data": "mixture-without-weights", "drop_last": False, "seed": 14},
    "chat": {"data": "chat", "seq_len": 64, "too_long": "truncate", "output": CHAT_FIELDS, "seed": 15},
    "chat-and-text": {"data": "chat-and-text", "seq_len": 64, "too_long": "drop", "output": CHAT_FIELDS, "seed": 16},
    # With "past", the run goes on from one that had these other arguments, and that took and skipped some steps.
    "appended": {"data": "grown", "seed": 17, "past": {"data": "first-half"}},
    "lengthened": {"data": "tokens", "seq_len": 16, "max_seq_len": 16, "seed": 18, "past": {"seq_len": 8}},
    "reweighted": {
        "data": "reweighted",
        "order": 2,
        "lanes": 4,
        "seed": 19,
        "past": {"data": "mixture", "batch_size": 2},
    },
}
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<eos>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
MIXTURE_FILE = """\
tokens = 2000
sources.ours = { path = "tokens", weight = 3, max_epochs = 1.5 }
sources.table = { path = "table", weight = 1 }
phases = [{ from_tokens = 400, weights = { ours = 1, table = 1 } }]
"""
LONG_INPUTS = ("parquet", "arrow", "csv", "utf-16-lines", "utf-16-jsonl", "utf-8-mark-jsonl", "json-array")


def open_data(folder: Path, name: str) -> Any:
    if name == "text":
        return pu.TextStream(folder / "corpus", tokenizer=folder / "tokens/tokenizer.json", eos="</s>")
    if name == "text-parquet":
        return pu.TextStream(folder / "long", tokenizer="bytes")
    if name == "split":
        return pu.open_dataset(folder / "tokens").split(0.2, 0.5, 0.3)[1]
    if name == "seeded-split":
        return pu.open_dataset(folder / "tokens").split(3, 1, seed=1)[0]
    if name == "take":
        return pu.open_dataset(folder / "tokens").take(400, seed=2)
    if name == "slice":
        return pu.open_dataset(folder / "tokens").slice(10, 60)
    if name == "without":
        return pu.open_dataset(folder / "tokens").without(range(0, 70, 3))
    if name == "mixture-file":
        return pu.Mixture.from_file(folder / "mixture.toml")
    if name == "mixture-without-weights":
        return pu.Mixture({"ours": folder / "first-half", "table": folder / "table"})
    if name == "chat-and-text":
        return pu.Mixture({"chat": folder / "chat", "text": folder / "bytes"}, {"chat": 2, "text": 1})
    if name in ("mixture", "reweighted"):
        sources = {"ours": pu.open_dataset(folder / "tokens").split(1, 3)[0], "table": folder / "table"}
        if name == "reweighted":
            return pu.Mixture(sources, {"ours": 1, "table": 4})
        return pu.Mixture(sources, [(0, {"ours": 2, "table": 1}), (50, {"ours": 1, "table": 1})])
    return pu.open_dataset(folder / name)


def open_loader(folder: Path, arguments: dict[str, Any]) -> pu.Loader:
    return pu.Loader(**arguments | {"data": open_data(folder, arguments["data"])})


def batches(loader: pu.Loader, steps: int) -> list[dict[str, Any]]:
    loops = itertools.chain.from_iterable(itertools.repeat(loader))
    return [{name: array.tolist() for name, array in batch.items()} for batch in itertools.islice(loops, steps)]


def tokenize(folder: Path, out: Path, tokenizer: Path) -> pu.Dataset:
    return pu.pretokenize(folder / "corpus", out, tokenizer=tokenizer, eos="</s>", shard_size=700, progress=False)


def prepare_chat(folder: Path, out: Path) -> pu.Dataset:
    chat = pu.Chat(template=CHAT_TEMPLATE)
    return pu.pretokenize(folder / "chats.jsonl", out, tokenizer="bytes", chat=chat, shard_size=2000, progress=False)


def write_chats(folder: Path) -> None:
    chance = random.Random(1)
    with (folder / "chats.jsonl").open("w") as file:
        for _ in range(40):
            roles = ["user", "assistant"] * chance.choice([1, 1, 1, 2])
            turns = [
                {"role": role, "content": " ".join(chance.choices(WORDS, k=chance.randint(1, 3)))} for role in roles
            ]
            print(json.dumps({"messages": turns}), file=file)
    prepare_chat(folder, folder / "chat")
    pu.pretokenize(folder / "corpus/a.jsonl", folder / "bytes", tokenizer="bytes", progress=False)


def write_data(folder: Path, scratch: Path) -> None:
    chance = random.Random(0)
    (folder / "corpus").mkdir()
    for name in "ab":
        texts = [" ".join(chance.choices(WORDS, k=chance.choice([1, 2, 3, 5, 7, 8, 20, 30]))) for _ in range(35)]
        (folder / "corpus" / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    vocabulary = {word: number for number, word in enumerate(["</s>", "<unk>", *WORDS])}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<unk>"}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model}
    (scratch / "tokenizer.json").write_text(json.dumps(tokenizer))
    data = tokenize(folder, folder / "tokens", scratch / "tokenizer.json")
    options: dict[str, Any] = {"tokenizer": scratch / "tokenizer.json", "eos": "</s>", "progress": False}
    pu.pretokenize(folder / "corpus/a.jsonl", folder / "first-half", **options)
    pu.pretokenize(folder / "corpus", shutil.copytree(folder / "first-half", folder / "grown"), append=True, **options)
    (folder / "mixture.toml").write_text(MIXTURE_FILE)

    (folder / "table").mkdir()
    for part, first in enumerate((0, 30)):
        rows = pa.array([data.document(number) for number in range(first, first + 30)], pa.list_(pa.int32()))
        pq.write_table(pa.table({"input_ids": rows}), folder / "table" / f"part-{part}.parquet", row_group_size=10)
    if cli.main(["index", str(folder / "table")]):
        sys.exit(1)


def long_texts() -> list[str]:
    """3.4 MB that compress well. A file of them is cut into several pieces, and those cuts fix shards and orders."""
    return [f"{number} " + 'naïve "text", 語 ' * (1 + number * number % 251) + "end" for number in range(1400)]


def write_long_parquet(folder: Path) -> None:
    """These are kept, since the cuts follow the sizes in their footers, and those depend on the writer."""
    (folder / "long").mkdir()
    table = pa.table({"id": range(1400), "text": long_texts()})
    for name, rows in (("one-group", 1400), ("small-groups", 90)):
        path = folder / "long" / f"{name}.parquet"
        pq.write_table(table, path, row_group_size=rows, compression="zstd", use_dictionary=False)


def long_shards(folder: Path, kind: str, scratch: Path) -> dict[str, str]:
    """The SHA-256 of each file of the shards that the long texts give in this form."""
    texts, source, options = long_texts(), scratch / f"long.{kind.rpartition('-')[2]}", {}
    lines = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)
    if kind == "parquet":
        source = folder / "long"
    elif kind == "arrow":
        with pa.ipc.new_stream(source, pa.schema({"text": pa.string()})) as writer:
            writer.write_table(pa.table({"text": texts}), max_chunksize=150)
    elif kind == "csv":
        with source.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("id", "text"), *enumerate(texts)])
    elif kind == "utf-16-lines":
        source, options = scratch / "long.txt", {"document_per": "line"}
        source.write_text("\r\n".join(texts), "utf-16")
    elif kind == "json-array":
        (source := scratch / "long.json").write_text(json.dumps([{"text": text} for text in texts], indent=1))
    else:
        source.write_text(lines, "utf-16" if kind == "utf-16-jsonl" else "utf-8-sig")
    pu.pretokenize(source, scratch / kind, tokenizer="bytes", progress=False, **options)
    shards = sorted(path for path in (scratch / kind).glob("shard_*") if path.suffix in (".bin", ".idx"))
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in shards}


def write_long(folder: Path, scratch: Path) -> None:
    write_long_parquet(folder)
    shards = {kind: long_shards(folder, kind, scratch) for kind in LONG_INPUTS}
    (folder / "long-shards.json").write_text(json.dumps(shards, indent=1) + "\n")


def write_case(folder: Path, name: str) -> None:
    arguments = {"seq_len": 8, "batch_size": 4, "output": FIELDS, **CASES[name]}
    start = {}
    if past := arguments.pop("past", None):
        with open_loader(folder, arguments | past) as loader:
            batches(loader, 2)
            loader.skip(2)
            start = {"start": loader.state_dict()}
    with open_loader(folder, arguments) as loader:
        if start:
            loader.load_state_dict(start["start"])
        before, state, after = batches(loader, STEPS_BEFORE), loader.state_dict(), batches(loader, STEPS_AFTER)
    case = {"arguments": arguments, **start, "before": before, "state": state, "after": after}
    lines = [f'"{key}": {json.dumps(value, separators=(",", ":"))}' for key, value in case.items()]
    (folder / "cases" / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    if (final := RELEASES / pu.__version__).exists():
        sys.exit(f"{final} exists, and what a release wrote must never change. Raise __version__ first.")
    RELEASES.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=RELEASES, prefix=".") as scratch:
        os.environ["PLAST_URING_CACHE_DIR"] = f"{scratch}/cache"
        folder = Path(scratch, "release")
        (folder / "cases").mkdir(parents=True)
        write_data(folder, Path(scratch))
        write_chats(folder)
        write_long(folder, Path(scratch))
        for name in CASES:
            write_case(folder, name)
        (folder / "surface.txt").write_text("".join(f"{fact}\n" for fact in sorted(public_surface.facts(folder))))
        folder.rename(final)
    print(f"Wrote {final}")


if __name__ == "__main__":
    main()
