"""The limit of the disk, as fio finds it, in M tokens/s."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

from ...engine.machine import may_lock_freely
from ...errors import StorageError
from .job import SAMPLE_BYTES, SEQ_LEN


def _run(shards: list[Path], size: int, *options: str) -> dict[str, Any]:
    names = ":".join(shard.name for shard in shards)
    common = ["--name=bench", "--readonly", "--ioengine=io_uring", "--direct=1", "--gtod_reduce=1", "--randrepeat=0"]
    command = ["fio", *common, f"--filename={names}", f"--io_size={size}", "--output-format=json", *options]
    if may_lock_freely():  # where our ring is registered too
        command.append("--fixedbufs=1")
    huge_pages = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}  # our ring has them, and they speed fio up
    done = subprocess.run(command, cwd=shards[0].parent, env=huge_pages, capture_output=True, text=True)
    if done.returncode:
        raise StorageError(f"fio failed on {shards[0].parent}: {done.stderr.strip()[-300:]}. Try another folder.")
    figures: dict[str, Any] = json.loads(done.stdout[done.stdout.index("{") :])["jobs"][0]["read"]
    return figures


def random(shards: list[Path], size: int, alignment: int, batch: int) -> float:
    """Reads per second of what one sample needs, as M tokens/s."""
    block = -(-(SAMPLE_BYTES + 2) // alignment) * alignment
    batching = [f"--iodepth_batch_submit={batch}", f"--iodepth_batch_complete_min={batch}"]
    options = ["--rw=randread", f"--bs={block}", f"--blockalign={alignment}", "--norandommap", "--iodepth=256"]
    return float(_run(shards, size // SAMPLE_BYTES * block, *options, *batching)["iops"]) * SEQ_LEN / 1e6


def sequential(shards: list[Path], size: int, depth: int) -> float:
    options = ["--rw=read", "--bs=1M", f"--iodepth={depth}", "--file_service_type=sequential"]
    return float(_run(shards, size, *options)["bw_bytes"]) / 2 / 1e6
