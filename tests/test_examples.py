"""The examples, run as programs. Those for torch are forked from one process that has done their imports."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
from effort import IN_FULL
from helpers import SUPPORT, TESTS, needs_installed, pretokenize, take, write_jsonl
from launching import ENVIRONMENT, launch, noted
from watched import printed, watched

import plast_uring as pu

EXAMPLES = TESTS.parent / "examples"
SIZES = ["--vocabulary=257", "--seq-len=16", "--global-batch=8"]
TRAINERS = ["accelerate", "lightning", "transformers.trainer"]


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    """51 samples of 16: an epoch has 6 steps, and leaves some over."""
    folder = tmp_path_factory.mktemp("examples")
    pretokenize(write_jsonl(folder / "a.jsonl", [f"Line {n} of a text." for n in range(10, 53)]), folder / "tokens")
    return folder / "tokens"


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    for name, value in ENVIRONMENT.items():  # some are read as a library is imported
        monkeypatch.setenv(name, value)


def start(*command, **variables):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([sys.executable, *map(str, command)], env=os.environ | variables, **pipes)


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
    needs_installed(framework)
    command = [EXAMPLES / f"train_{framework}.py", tokens, *SIZES, "--steps=30", f"--device={device}"]
    if (framework, device) == ("torch", "cpu") and not IN_FULL:
        (output,) = launch(printed, *command, ranks=1, preload=TRAINERS)
    else:
        output = finish(start(*command, JAX_NUM_CPU_DEVICES="2"))
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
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
    needs_installed(library)
    flags = [tokens, *SIZES, "--steps=15", f"--checkpoints={tmp_path}/saved", "--save-every=4"]
    killed, resumed = ([tmp_path / name, EXAMPLES / f"{example}.py", *flags] for name in ("killed", "resumed"))
    if example == "train_torch" and IN_FULL:
        torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
        meeting = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={tmp_path}/meeting"]
        job = start(*torchrun, *meeting, SUPPORT / "watched.py", *killed, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")
        print(finish(job, succeeds=False))
    else:
        launch(watched, *killed, ranks=2, killed=True, preload=TRAINERS)
    print(*launch(watched, *resumed, ranks=1, preload=TRAINERS))

    unbroken = take(pu.Loader(tokens, seq_len=16, batch_size=8, backend="mmap", **options), 15)
    unbroken = [inputs.tolist() for inputs, _ in unbroken]
    assert noted(tmp_path / "killed") == unbroken[:10]
    assert noted(tmp_path / "resumed") == unbroken[8:]
