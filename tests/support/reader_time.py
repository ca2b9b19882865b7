"""reader_time.py [CORPUS]: the reading thread's CPU time for a GPU batch, with boundaries and without.

It runs on the double of CuPy, which drops all work of the GPU, so that only the loader's own time is left.
"""

import functools
import itertools
import sys
import tempfile
import time
from pathlib import Path

import pytest
from fake_cupy import Gpu

from plast_uring.tools.bench import data, job, packing
from plast_uring.tools.bench.measure import medians

OUTPUTS = {"pairs": "pairs", "boundaries": ["inputs", "targets", "position_ids", "cu_seqlens"]}
STEPS = 5120  # ten times the ring


def microseconds(gpu, folder, backend, output):
    """The time of the whole process, less the caller's."""
    gpu.idle = False
    with job.loader_for(folder, backend, framework="cupy", output=output, repeat=True) as loader:
        gpu.idle, batches = True, iter(loader)
        for steps in (STEPS, STEPS):  # the first run maps the files
            before = time.process_time() - time.thread_time()
            for _ in itertools.islice(batches, steps):
                pass
        return (time.process_time() - time.thread_time() - before) / STEPS * 1e6


if __name__ == "__main__":
    double = Gpu(eager=["copy", "default"]).install(pytest.MonkeyPatch())
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        shards = Path(scratch, "shards")
        texts = data.sample_texts(sys.argv[1] if sys.argv[1:] else None, 2**27)
        packing.write_documents(shards, texts, packing.MAX_BYTES)
        for backend in ("uring", "mmap"):
            sides = {
                name: functools.partial(microseconds, double, shards, backend, own) for name, own in OUTPUTS.items()
            }
            pairs, boundaries = medians(sides, 5).values()
            print(
                f"{backend}: {boundaries:.1f} us with boundaries, {pairs:.1f} us for pairs: {boundaries / pairs:.2f}x"
            )
