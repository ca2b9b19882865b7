"""Runs a function as the ranks of a torch job, each in a process of its own that may be killed."""

import json
import multiprocessing
import os
import signal
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}


def torchrun_variables(rank, world_size):
    """What torchrun tells a rank. Nothing listens on the port: see `meet_through`."""
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1", "TORCHELASTIC_RUN_ID": "test"}
    numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world_size, "LOCAL_WORLD_SIZE": world_size}
    return meeting | {name: str(number) for name, number in numbers.items()}


def meet_through(path):
    """Makes `init_process_group` use gloo and this file, because torch's own store would listen on every address."""
    import torch.distributed

    real, rank, size = torch.distributed.init_process_group, *(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE"))
    torch.distributed.init_process_group = lambda *_, **__: real("gloo", f"file://{path}", rank=rank, world_size=size)


def launch(work, *arguments, ranks, killed=False, preload=()):
    """Calls `work(*arguments)` on each rank, as under torchrun, and returns what each has returned, which is JSON.

    `work` is a module's function, and starts the process group itself. With `killed`, some rank must call `kill`.
    The modules in `preload` are imported once for all launches of a test run; only the first call's list counts.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo", "plast_uring", *preload])  # optimizers import _dynamo
    with tempfile.TemporaryDirectory() as folder:
        variables = [os.environ | ENVIRONMENT | torchrun_variables(rank, ranks) for rank in range(ranks)]
        processes = [context.Process(target=_run, args=(work, arguments, own, folder)) for own in variables]
        try:
            # Python 3.11's fork server does not get `sys.path`, and would silently preload nothing from there.
            with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
                for process in processes:
                    process.start()
            statuses = [process.join() or process.exitcode for process in processes]
        finally:
            for process in filter(lambda process: process.is_alive(), processes):
                process.kill()
        if killed:
            assert -signal.SIGKILL in statuses and all(statuses), statuses
            return None
        assert not any(statuses), statuses
        return [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(ranks)]


def _run(work, arguments, variables, folder):
    import torch

    os.environ.update(variables)
    torch.set_num_threads(1)
    meet_through(f"{folder}/store")
    Path(folder, f"{variables['RANK']}.json").write_text(json.dumps(work(*arguments)))


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def note(folder, rows):
    """Write down a batch that this rank has been given, so that it outlasts a kill."""
    Path(folder).mkdir(exist_ok=True)
    with open(Path(folder, f"rank{os.environ.get('RANK', 0)}.jsonl"), "a") as log:
        print(json.dumps(rows.tolist()), file=log)


def noted(folder):
    """The batches that all ranks have noted, with those of one step joined in the order of the ranks."""
    ranks = [map(json.loads, log.read_text().splitlines()) for log in sorted(Path(folder).glob("rank*.jsonl"))]
    return [np.concatenate(shares).tolist() for shares in zip(*ranks, strict=False)]
