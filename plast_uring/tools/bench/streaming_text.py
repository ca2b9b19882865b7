"""A `TextStream` of Parquet files on a slow server, beside `datasets` streaming with a batched `map` and packing."""

import functools
import os
import shutil
import subprocess
import sys
from importlib import metadata, util
from pathlib import Path

from ...errors import PlastError, WorkerError, trying_to
from ...tokenizer import encoders, loading
from . import data, stream_jobs
from .measure import Comparison, Results, medians
from .proxy import Proxy
from .web_server import WebServer

MAX_BYTES = 512 * 2**20
_MAX_SLOW_BYTES = 64 * 2**20  # on tokenizers 0.2x. Both sides encode a million tokens or so ahead
_FILES = 4
_DELAY_S = 0.02
_PEERS = {"arrow": "datasets, Arrow", "lists": "datasets, lists"}


def compare(folder: Path, texts: list[str], text_bytes: int, tokenizer: str, rounds: int) -> Results:
    if not util.find_spec("datasets"):
        return Results({}, ["No row for text on the fly: its peer, datasets, is not installed."])
    try:
        definition = loading.find(tokenizer).definition
    except PlastError as error:
        return Results({}, [f"No row for text on the fly: {error}"])
    if definition is None:
        return Results({}, ["No row for text on the fly: datasets has no bytes tokenizer."])
    is_slow, is_fast = encoders.is_slow(), bool(loading.family(definition))
    text_bytes = min(text_bytes, _MAX_SLOW_BYTES if is_slow and not is_fast else MAX_BYTES)
    texts = data.first(texts * -(-text_bytes // sum(map(len, texts))), text_bytes)
    with trying_to(f"write to {folder}"):
        (folder := folder / "text").mkdir()
        (folder / "tokenizer.json").write_bytes(definition)
    names = [f"{number}.parquet" for number in range(_FILES)]
    for number, name in enumerate(names):
        data.write_corpus(folder / name, texts[len(texts) * number // _FILES : len(texts) * (number + 1) // _FILES])
    sample, batch_tokens = texts[:: 1 + len(texts) // 500], stream_jobs.BATCH_SIZE * stream_jobs.SEQ_LEN
    tokens = len(encoders.make_encoder(definition).encode(sample, encoders.Form())[0]) * len(texts) // len(sample)
    if not (steps := tokens // batch_tokens * 9 // 10):  # so that neither side begins a second epoch
        return Results({}, ["No row for text on the fly: there is too little text for a batch."])

    their_steps = max(1, steps * min(text_bytes, _MAX_SLOW_BYTES) // text_bytes) if is_slow else steps

    def rate(side: str, base: str) -> float:
        count = steps if side == "ours" else their_steps
        command = [stream_jobs.__file__, side, folder / "tokenizer.json", count, *(f"{base}/{name}" for name in names)]
        shutil.rmtree(cache := str(folder / "cache"), ignore_errors=True)
        own = {"HF_HOME": cache, "PLAST_URING_CACHE_DIR": cache, "HF_ENDPOINT": server.url, "no_proxy": "127.0.0.1"}
        done = subprocess.run(
            [sys.executable, "-P", *map(str, command)], capture_output=True, text=True, env=os.environ | own
        )
        if done.returncode:
            raise WorkerError(f"streaming text failed on the side {side!r}: {done.stderr[-1000:]}")
        return count * batch_tokens / 1e6 / float(done.stdout.split()[-1])

    with WebServer(folder) as server, Proxy(server.server_port, _DELAY_S) as proxy:
        rates = medians({side: functools.partial(rate, side, proxy.url) for side in ("ours", *_PEERS)}, rounds)
    target = 2 if not is_slow else 15 if is_fast else 1
    rows = {
        f"text_vs_{side}": Comparison("Parquet text on the fly", "M tokens/s", rates["ours"], name, rates[side], target)
        for side, name in _PEERS.items()
    }
    version = metadata.version("tokenizers")
    note = f"Text on the fly ran {tokenizer} on tokenizers {version}, for {steps} steps (datasets: {their_steps})."
    return Results(rows, [note])
