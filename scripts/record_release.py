"""Record in tests/releases/VERSION what this release writes and offers. tests/test_releases.py holds later ones to it.

Run it once for each release, in an environment with torch, and commit the folder.
"""

import argparse
import contextlib
import csv
import hashlib
import inspect
import itertools
import json
import os
import random
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq

import plast_uring as pu
from plast_uring import cli

RELEASES = Path(__file__).resolve().parents[1] / "tests" / "releases"
WORDS = [f"w{number}" for number in range(500)]
FIELDS = ["inputs", "targets", "position_ids", "sample_ids", "source_ids"]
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
}
LONG_INPUTS = ("parquet", "arrow", "csv", "utf-16-lines", "utf-16-jsonl", "utf-8-mark-jsonl", "json-array")


def open_data(folder: Path, name: str) -> Any:
    if name == "text":
        return pu.TextStream(folder / "corpus", tokenizer=folder / "tokens/tokenizer.json", eos="</s>")
    if name == "text-parquet":
        return pu.TextStream(folder / "long", tokenizer="bytes")
    if name == "split":
        return pu.open_dataset(folder / "tokens").split(0.2, 0.5, 0.3)[1]
    if name == "mixture":
        sources = {"ours": pu.open_dataset(folder / "tokens").split(1, 3)[0], "table": folder / "table"}
        return pu.Mixture(sources, [(0, {"ours": 2, "table": 1}), (50, {"ours": 1, "table": 1})])
    return pu.open_dataset(folder / name)


def open_loader(folder: Path, arguments: dict[str, Any]) -> pu.Loader:
    return pu.Loader(**arguments | {"data": open_data(folder, arguments["data"])})


def batches(loader: pu.Loader, steps: int) -> list[dict[str, Any]]:
    loops = itertools.chain.from_iterable(itertools.repeat(loader))
    return [{name: array.tolist() for name, array in batch.items()} for batch in itertools.islice(loops, steps)]


def tokenize(folder: Path, out: Path, tokenizer: Path) -> pu.Dataset:
    return pu.pretokenize(folder / "corpus", out, tokenizer=tokenizer, eos="</s>", shard_size=700, progress=False)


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
    with open_loader(folder, arguments) as loader:
        before, state, after = batches(loader, STEPS_BEFORE), loader.state_dict(), batches(loader, STEPS_AFTER)
    case = {"arguments": arguments, "before": before, "state": state, "after": after}
    lines = [f'"{key}": {json.dumps(value, separators=(",", ":"))}' for key, value in case.items()]
    (folder / "cases" / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def call_facts(name: str, function: Any) -> Iterator[str]:
    yield f"{name}: can be called"
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name == "self" or parameter.name.startswith("_") or parameter.kind == parameter.VAR_POSITIONAL:
            continue
        if parameter.kind == parameter.VAR_KEYWORD:
            yield f"{name}: takes other keywords"
            continue
        yield f"{name}: takes {parameter.name}"
        if parameter.kind != parameter.KEYWORD_ONLY:
            yield f"{name}: takes {parameter.name} in place {place}"
        if parameter.default is parameter.empty:
            yield f"{name}: requires {parameter.name}"
        elif isinstance(parameter.default, str | int | float | None):
            yield f"{name}: {parameter.name} is {parameter.default!r} by default"


def python_facts(module: Any, samples: list[Any]) -> Iterator[str]:
    """`samples` are objects whose own attributes count for their classes."""
    for export in module.__all__:
        name, thing = f"{module.__name__}.{export}", getattr(module, export)
        if not isinstance(thing, type):
            yield from call_facts(name, thing)
            continue
        ours = [base for base in thing.__mro__ if base.__module__.startswith("plast_uring")]
        yield from (f"{name}: is a {base.__name__}" for base in thing.__bases__ if base not in (*ours, object))
        members = {key: value for base in reversed(ours) for key, value in vars(base).items()}
        for sample in samples:
            members |= vars(sample) if isinstance(sample, thing) else {}
        for key, member in members.items():
            if key == "__init__" and thing is not pu.Dataset:  # only open_dataset makes one
                yield from call_facts(name, member)
            elif not key.startswith("_") or key in ("__iter__", "__len__", "__enter__", "__exit__"):
                yield f"{name}: has {key}"
                if inspect.isfunction(member) and not key.startswith("_"):
                    yield from call_facts(f"{name}.{key}", member)


def command_facts(name: str, parser: argparse.ArgumentParser) -> Iterator[str]:
    yield f"{name}: can be called"
    places = itertools.count()
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, inner in action.choices.items():
                yield from command_facts(f"{name} {command}", inner)
            continue
        for flag in action.option_strings or [f"argument {next(places)}"]:
            yield f"{name}: takes {flag}{' alone' if action.nargs == 0 else ''}"
            yield from (f"{name}: takes {flag} {choice}" for choice in action.choices or ())
            if action.nargs in ("+", "*"):
                yield f"{name}: takes several values for {flag}"
            if action.required:
                yield f"{name}: requires {flag}"
            if action.nargs != 0 and action.default is not None:
                yield f"{name}: {flag} is {action.default!r} by default"


def surface(folder: Path) -> set[str]:
    """What users may rely on, as one sentence for each fact."""
    import plast_uring.torch

    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit) as parse,
        contextlib.suppress(SystemExit),
    ):
        cli.main([])
    samples = [pu.Config(), pu.open_dataset(folder / "tokens")]
    facts = [*python_facts(pu, samples), *python_facts(plast_uring.torch, [])]
    return {*facts, *command_facts("plast-uring", parse.call_args.args[0])}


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
        write_long(folder, Path(scratch))
        for name in CASES:
            write_case(folder, name)
        (folder / "surface.txt").write_text("".join(f"{fact}\n" for fact in sorted(surface(folder))))
        folder.rename(final)
    print(f"Wrote {final}")


if __name__ == "__main__":
    main()
