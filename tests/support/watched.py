"""watched.py FOLDER RUNS EXAMPLE ARGS...: run an example, and write down each batch that its model is given.

RUNS is "killed", "resumed", or "both": killed on two ranks, then resumed on one. These three processes are forked,
which spares them the imports. The ranks meet through a file, because torch's own store would listen on every address.
"""

import json
import multiprocessing
import os
import runpy
import signal
import sys
from pathlib import Path

import torch

KILL_AT = 11
root, runs, *sys.argv = sys.argv[1:]
sys.path.insert(0, os.path.dirname(sys.argv[0]))


def run(name, variables):
    os.environ.update(variables)
    (folder := Path(root, name)).mkdir(exist_ok=True)
    rank, world_size, steps = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)), 0
    real_init = torch.distributed.init_process_group

    def init_through_a_file(*args, **kwargs):
        real_init("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=world_size)

    def watch(module, inputs):
        nonlocal steps
        if isinstance(module, torch.nn.Embedding):
            steps += 1
            if name == "killed" and steps == KILL_AT:
                os.kill(os.getpid(), signal.SIGKILL)
            with open(folder / f"rank{rank}.jsonl", "a") as log:
                print(json.dumps(inputs[0].tolist()), file=log)

    torch.distributed.init_process_group = init_through_a_file
    torch.nn.modules.module.register_module_forward_pre_hook(watch)
    runpy.run_path(sys.argv[0], run_name="__main__")


def statuses(name, ranks):
    processes = [multiprocessing.get_context("fork").Process(target=run, args=(name, each)) for each in ranks]
    for process in processes:
        process.start()
    return [process.join() or process.exitcode for process in processes]


if runs == "both":
    import torch._dynamo  # every optimizer imports it

    runpy.run_path(sys.argv[0])
    torchrun = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    torchrun |= {"TORCHELASTIC_RUN_ID": "test"}
    killed = statuses("killed", [torchrun | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"])
    assert -signal.SIGKILL in killed and all(killed), killed
    assert statuses("resumed", [{}]) == [0]
else:
    run(runs, {})
