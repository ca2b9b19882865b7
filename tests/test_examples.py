"""The examples, run as real programs."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
from helpers import SUPPORT, TESTS, needs, pretokenize, take, write_jsonl
from launching import ENVIRONMENT, noted

import plast_uring as pu

EXAMPLES = TESTS.parent / "examples"
SIZES = ["--vocabulary=257", "--seq-len=16", "--global-batch=8"]


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    """51 samples of 16: an epoch has 6 steps, and leaves some over."""
    folder = tmp_path_factory.mktemp("examples")
    pretokenize(write_jsonl(folder / "a.jsonl", [f"Line {n} of a text." for n in range(10, 53)]), folder / "tokens")
    return folder / "tokens"


def start(*command, **variables):
    environment = os.environ | ENVIRONMENT | variables
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([sys.executable, *map(str, command)], env=environment, **pipes)


def finish(process, succeeds=True):
    try:
        output = process.communicate(timeout=170)[0]
    finally:
        process.terminate()
    assert (process.returncode == 0) == succeeds, output
    return output


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_the_loss_falls(tokens, framework, device):
    needs(framework)
    command = [EXAMPLES / f"train_{framework}.py", tokens, *SIZES, "--steps=30", f"--device={device}"]
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", finish(start(*command, JAX_NUM_CPU_DEVICES="2")))]
    assert len(losses) == 30 and losses[0] > 5 and max(losses[-5:]) < losses[0] / 2


@pytest.mark.gpu
def test_cupy_counts(tokens):
    data = pu.open_dataset(tokens)
    counts = np.bincount(data.read(1, 513))
    printed = [tuple(map(int, line.split())) for line in finish(start(EXAMPLES / "count_cupy.py", tokens)).splitlines()]
    assert [count for _, count in printed] == sorted(counts)[::-1][:10]
    assert all(counts[token] == count for token, count in printed)


@pytest.mark.parametrize(
    ("example", "library", "options"),
    [
        ("train_torch", "torch", {"repeat": True}),
        ("with_accelerate", "accelerate", {"repeat": True}),
        ("with_lightning", "lightning", {}),
        ("with_trainer", "transformers", {}),
    ],
)
def test_a_job_killed_on_two_ranks_goes_on_exactly_on_one(tokens, tmp_path, example, library, options):
    needs(library)
    flags = [tokens, *SIZES, "--steps=15", f"--checkpoints={tmp_path}/saved", "--save-every=4"]

    def command(runs):
        return [SUPPORT / "watched.py", tmp_path, runs, EXAMPLES / f"{example}.py", *flags]

    if example == "train_torch":
        torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
        meeting = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={tmp_path}/meeting"]
        killed = start(*torchrun, *meeting, *command("killed"), TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")
        output = finish(killed, succeeds=False) + finish(start(*command("resumed")))
    else:
        output = finish(start(*command("both")))

    unbroken = take(pu.Loader(tokens, seq_len=16, batch_size=8, backend="mmap", **options), 15)
    unbroken = [inputs.tolist() for inputs, _ in unbroken]
    assert noted(tmp_path / "killed") == unbroken[:10], output
    assert noted(tmp_path / "resumed") == unbroken[8:], output
