"""`plast-uring pretokenize` beside the bare tokenizer and its peers on as many cores, each from its process's start."""

import contextlib
import functools
import marshal
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from importlib import util
from pathlib import Path

from ...dataset import open_dataset
from ...errors import PlastError, WorkerError, trying_to
from ...prepare.pool import usable_cores
from ...tokenizer import Tokenizer, encoders, loading
from . import bare_encode, data, peer_jobs
from .measure import Comparison, Results, medians

_INPUTS = {  # the row's key, and its title, file and target
    "pretokenize": ("JSON Lines", "corpus.jsonl", 1.0),
    "pretokenize_parquet": ("Parquet", "corpus.parquet", 0.95),
    "pretokenize_zstd": ("one zstd file", "corpus.jsonl.zst", 0.85),
}
_MAX_SLOW_BYTES = 32 * 2**20  # for each core, on tokenizers 0.2x
_SLOW_TARGETS = {"bare": 25, "datatrove": 30, "datasets": 15}
_LARGE_VOCABULARY = 128_000
_MAX_WORKER_MIB = 400
_RATE = "M tokens/s"


def _run(*commands: Sequence[object], watch: Callable[[int], None] | None = None, fast: bool = True) -> float:
    """Run Python programs side by side, and give the seconds. `watch` gets the first one's id again and again."""
    started, env = time.perf_counter(), os.environ | {"PLAST_URING_FASTOKENS": str(fast)}
    processes = [
        subprocess.Popen([sys.executable, "-P", *map(str, command)], stdout=subprocess.DEVNULL, env=env)
        for command in commands
    ]
    try:
        while watch and processes[0].poll() is None:
            watch(processes[0].pid)
            time.sleep(0.005)
        if any([process.wait() for process in processes]):
            raise WorkerError("a measured program failed. Its own message is above.")
    finally:
        for process in processes:
            process.terminate()
            process.wait()
    return time.perf_counter() - started


def _ours(folder: Path, name: str, watch: Callable[[int], None] | None = None, *, fast: bool = True) -> float:
    shutil.rmtree(folder / "out", ignore_errors=True)
    options = ["--tokenizer", folder / "tokenizer.json", "--eos", 0, "--bos", "none", "--no-progress"]
    command = ["-W", "ignore:tokenizers", "-m", "plast_uring", "pretokenize", folder / name, "--out", folder / "out"]
    return _run([*command, *options], watch=watch, fast=fast)


def _worker_mib(folder: Path, name: str) -> float:
    """The most anonymous memory that any worker is seen to hold."""
    kib = [0]

    def watch(parent: int) -> None:
        with contextlib.suppress(OSError):
            for child in Path(f"/proc/{parent}/task/{parent}/children").read_text().split():
                kib.extend(map(int, re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{child}/status").read_text())))

    _ours(folder, name, watch)
    return max(kib) / 1024


def compare(folder: Path, texts: list[str], text_bytes: int, tokenizer: str, rounds: int) -> Results:
    try:
        definition = (own := loading.load(tokenizer, fast=True)).definition
    except PlastError as error:
        return Results({}, [f"No pretokenize row: {error}"])
    if definition is None:
        return Results({}, ["No pretokenize row: the bytes tokenizer has no library to be compared with."])
    with trying_to(f"write to {folder}"):
        (folder / "tokenizer.json").write_bytes(definition)
    if encoders.is_slow() and not own.family:
        texts = data.first(texts, text_bytes := min(text_bytes, _MAX_SLOW_BYTES * usable_cores()))
    unique_bytes = sum(len(text.encode()) for text in texts)
    copies = -(-text_bytes // unique_bytes)
    for _, name, _ in _INPUTS.values():
        data.write_corpus(folder / name, texts * copies)
    data.write_corpus(folder / "once.jsonl", texts)
    data.write_corpus(folder / "tenth.jsonl.zst", (texts * copies)[: max(1, len(texts) * copies // 10)])
    note = f"Pretokenize ran {tokenizer} on {' and '.join(own.libraries())} and {usable_cores()} cores, over "
    repeats = f" repeated {copies} times; repeats flatter the tokenizer's word cache on all sides" if copies > 1 else ""
    results = _rates(folder, own, texts, copies, rounds) + _memory(folder)
    return Results({}, [f"{note}{unique_bytes / 1e6:.0f} MB of text{repeats}."]) + results


def _memory(folder: Path) -> Results:
    large, small = (_worker_mib(folder, f"{name}.jsonl.zst") for name in ("corpus", "tenth"))
    if not small:  # some kernels do not list a process's children
        return Results({}, [])
    row = functools.partial(Comparison, "memory of a worker", "MiB", large, at_most=True)
    limit = row("the limit", _MAX_WORKER_MIB, 1)
    return Results({"pretokenize_memory": row("1/10 of the text", small, 1.2), "pretokenize_memory_limit": limit}, [])


def _rates(folder: Path, tokenizer: Tokenizer, texts: list[str], copies: int, rounds: int) -> Results:
    """Each side gives its rate. Those that encode with tokenizers 0.2x get only the first part of the text."""
    is_slow, cores = encoders.is_slow(), usable_cores()

    def ours(name: str, fast: bool = True) -> float:
        seconds = _ours(folder, name, fast=fast)
        return open_dataset(folder / "out").num_tokens / 1e6 / seconds

    sides = {key: functools.partial(ours, name) for key, (_, name, _) in _INPUTS.items()}
    sides["once"] = functools.partial(ours, "once.jsonl")
    peers = dict.fromkeys(
        peer_jobs.FAST_PEERS if tokenizer.family and not tokenizer.family.has_metaspace else (), "corpus.jsonl"
    )
    if is_slow:
        texts, copies = data.first(texts * copies, _MAX_SLOW_BYTES * cores), 1
        peers |= dict.fromkeys(peer_jobs.SLOW_PEERS, "parts")  # datatrove gives each process whole files
        (folder / "parts").mkdir()
        for core in range(cores):
            data.write_corpus(folder / "parts" / f"{core}.jsonl", texts[core::cores])
        notes = [f"The baselines on tokenizers 0.2x ran on {sum(map(len, texts)) / 1e6:.0f} M characters."]
    else:
        notes = ["The rows for datatrove and datasets need an environment with them and tokenizers 0.2x."]
        sides |= {"reference": functools.partial(ours, "corpus.jsonl", False)} if tokenizer.family else {}
    notes += (f"No row for {peer}, which is not installed." for peer in peers if not util.find_spec(peer))
    sides |= {
        peer: functools.partial(_peer, peer, folder, name) for peer, name in peers.items() if util.find_spec(peer)
    }
    rates = medians(sides | _bare(folder, tokenizer, texts, copies), rounds)
    rates["bare"] = max(rates["threads"], rates["processes"])

    def row(side: str, title: str, baseline: str, name: str, target: float) -> Comparison:
        return Comparison(f"pretokenize, {title}", _RATE, rates[side], name, rates[baseline], target)

    gain = _SLOW_TARGETS if is_slow and tokenizer.family else {}
    bare = "bare encode_batch_fast" if is_slow else "bare encode_batch"
    rows = {key: row(key, title, "bare", bare, aim * gain.get("bare", 1)) for key, (title, _, aim) in _INPUTS.items()}
    for peer in filter(rates.__contains__, peers):
        rows[f"pretokenize_vs_{peer}"] = row("pretokenize", "JSON Lines", peer, peer, gain.get(peer, 1))
    if "reference" in rates:
        target = 1.2 if tokenizer.highest_id + 1 >= _LARGE_VOCABULARY else 1
        rows["pretokenize_vs_reference"] = row("pretokenize", "JSON Lines", "reference", "fastokens off", target)
    return Results(rows, [*notes, f"Over the text once, pretokenize made {rates['once']:.1f} {_RATE}."])


def _bare(folder: Path, tokenizer: Tokenizer, texts: list[str], copies: int) -> dict[str, Callable[[], float]]:
    cores, program = usable_cores(), [bare_encode.__file__, folder / "tokenizer.json"]
    with trying_to(f"write to {folder}"):
        (folder / "texts").write_bytes(marshal.dumps(texts))
        for core in range(cores):
            (folder / f"texts{core}").write_bytes(marshal.dumps(texts[core::cores]))
    parts = (texts[start : start + 1000] for start in range(0, len(texts), 1000))
    millions = (sum(len(tokenizer.encode(part)[0]) for part in parts) + len(texts)) * copies / 1e6  # with an EOS each
    return {
        "threads": lambda: millions / _run([*program, folder / "texts", copies, cores]),
        "processes": lambda: (
            millions / _run(*([*program, folder / f"texts{core}", copies, 1] for core in range(cores)))
        ),
    }


def _peer(peer: str, folder: Path, name: str) -> float:
    arguments = [peer_jobs.__file__, peer, folder / "tokenizer.json", folder / name, folder / peer, usable_cores()]
    started = time.perf_counter()
    done = subprocess.run([sys.executable, "-P", *map(str, arguments)], capture_output=True, text=True)
    seconds = time.perf_counter() - started
    shutil.rmtree(folder / peer, ignore_errors=True)
    if done.returncode:
        raise WorkerError(f"the job of {peer} failed: {done.stderr[-1000:]}")
    return int(done.stdout.split()[-1]) / 1e6 / seconds
