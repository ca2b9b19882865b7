"""`plast-uring pretokenize` beside the bare tokenizer and its peers on as many cores, each from its process's start."""

import contextlib
import functools
import marshal
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from importlib import metadata, util
from pathlib import Path

from ...dataset import open_dataset
from ...errors import PlastError, WorkerError, trying_to
from ...prepare.pool import usable_cores
from ...tokenizer import encoders, tokenizer_files
from . import bare_encode, data, peer_jobs
from .measure import Comparison, Results, medians

_INPUTS = {  # the row's key, and its title, file and target
    "pretokenize": ("JSON Lines", "corpus.jsonl", 0.75),
    "pretokenize_parquet": ("Parquet", "corpus.parquet", 0.75),
    "pretokenize_zstd": ("one zstd file", "corpus.jsonl.zst", 0.65),
}
_MAX_SLOW_BYTES = 32 * 2**20  # for each core, on tokenizers 0.2x
_RATE = "M tokens/s"


def _run(*commands: Sequence[object], watch: Callable[[int], None] | None = None) -> float:
    """Run Python programs side by side, and give the seconds. `watch` gets the first one's id again and again."""
    started = time.perf_counter()
    processes = [
        subprocess.Popen([sys.executable, "-P", *map(str, command)], stdout=subprocess.DEVNULL) for command in commands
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


def _ours(folder: Path, name: str, watch: Callable[[int], None] | None = None) -> float:
    shutil.rmtree(folder / "out", ignore_errors=True)
    options = ["--tokenizer", folder / "tokenizer.json", "--eos", 0, "--bos", "none", "--no-progress"]
    command = ["-W", "ignore:tokenizers", "-m", "plast_uring", "pretokenize", folder / name, "--out", folder / "out"]
    return _run([*command, *options], watch=watch)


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
        definition = tokenizer_files.locate(tokenizer).definition
    except PlastError as error:
        return Results({}, [f"No pretokenize row: {error}"])
    if definition is None:
        return Results({}, ["No pretokenize row: the bytes tokenizer has no library to be compared with."])
    with trying_to(f"write to {folder}"):
        (folder / "tokenizer.json").write_bytes(definition)
    cores, is_slow = usable_cores(), encoders.is_slow()
    if is_slow:
        texts = data.first(texts, text_bytes := min(text_bytes, _MAX_SLOW_BYTES * cores))
    unique_bytes = sum(len(text.encode()) for text in texts)
    copies = -(-text_bytes // unique_bytes)
    if is_slow:
        results = _beside_peers(folder, texts * copies, cores, rounds)
    else:
        results = _beside_the_library(folder, texts, copies, cores, rounds)
    version = metadata.version("tokenizers")
    note = f"Pretokenize ran {tokenizer} on tokenizers {version} and {cores} cores, over {unique_bytes / 1e6:.0f} MB"
    repeats = f" repeated {copies} times; repeats flatter the tokenizer's word cache on all sides" if copies > 1 else ""
    return Results(results.rows, [f"{note} of text{repeats}.", *results.notes])


def _beside_the_library(folder: Path, texts: list[str], copies: int, cores: int, rounds: int) -> Results:
    for _, name, _ in _INPUTS.values():
        data.write_corpus(folder / name, texts * copies)
    data.write_corpus(folder / "tenth.jsonl.zst", (texts * copies)[: max(1, len(texts) * copies // 10)])
    with trying_to(f"write to {folder}"):
        (folder / "texts").write_bytes(marshal.dumps(texts))
        for core in range(cores):
            (folder / f"texts{core}").write_bytes(marshal.dumps(texts[core::cores]))
    bare = [bare_encode.__file__, folder / "tokenizer.json"]
    sides: dict[str, Callable[[], float]] = {
        "threads": lambda: _run([*bare, folder / "texts", copies, cores]),
        "processes": lambda: _run(*([*bare, folder / f"texts{core}", copies, 1] for core in range(cores))),
        **{key: functools.partial(_ours, folder, name) for key, (_, name, _) in _INPUTS.items()},
    }
    seconds = medians(sides, rounds)
    millions = open_dataset(folder / "out").num_tokens / 1e6
    best = millions / min(seconds["threads"], seconds["processes"])
    rows = {
        key: Comparison(f"pretokenize, {title}", _RATE, millions / seconds[key], "bare encode_batch", best, target)
        for key, (title, _, target) in _INPUTS.items()
    }
    large, small = (_worker_mib(folder, f"{name}.jsonl.zst") for name in ("corpus", "tenth"))
    if small:  # some kernels do not list a process's children
        rows["pretokenize_memory"] = Comparison(
            "memory of a worker", "MiB", large, "1/10 of the text", small, 1.2, True
        )
    return Results(rows, ["The rows for datatrove and datasets need an environment with them and tokenizers 0.2x."])


def _beside_peers(folder: Path, texts: list[str], cores: int, rounds: int) -> Results:
    """datatrove does not run on tokenizers 1.0, and gives each process whole files."""
    (folder / "parts").mkdir()
    for core in range(cores):
        data.write_corpus(folder / "parts" / f"{core}.jsonl", texts[core::cores])
    counts = {}

    def theirs(peer: str) -> float:
        shutil.rmtree(folder / peer, ignore_errors=True)
        arguments = [peer_jobs.__file__, peer, folder / "tokenizer.json", folder / "parts", folder / peer, cores]
        started = time.perf_counter()
        done = subprocess.run([sys.executable, "-P", *map(str, arguments)], capture_output=True, text=True)
        if done.returncode:
            raise WorkerError(f"the job of {peer} failed: {done.stderr[-1000:]}")
        counts[peer] = int(done.stdout.split()[-1])
        return time.perf_counter() - started

    peers = [peer for peer in peer_jobs.PEERS if util.find_spec(peer)]
    notes = [f"No row for {peer}, which is not installed." for peer in peer_jobs.PEERS if peer not in peers]
    notes.append("The rows for the bare tokenizer need tokenizers 1.0.")
    if not peers:
        return Results({}, notes)
    sides = {peer: functools.partial(theirs, peer) for peer in peers}
    seconds = medians({"ours": functools.partial(_ours, folder, "parts"), **sides}, rounds)
    tokens = open_dataset(folder / "out").num_tokens
    notes += (f"{peer} made {count:,} tokens, and we made {tokens:,}." for peer, count in counts.items())
    rate = {side: tokens / 1e6 / value for side, value in seconds.items()}
    job = "pretokenize, tokenizers 0.2x"
    return Results({f"pretokenize_vs_{p}": Comparison(job, _RATE, rate["ours"], p, rate[p], 1) for p in peers}, notes)
