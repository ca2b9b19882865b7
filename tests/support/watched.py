"""watched.py FOLDER RUNS EXAMPLE ARGS...: run an example, and write down each batch that its model is given.

RUNS is "killed", "resumed", or "both": killed on two ranks, then resumed on one. These three processes are forked,
which spares them the imports.
"""

import multiprocessing
import os
import runpy
import signal
import sys
from pathlib import Path

import torch
from launching import kill, meet_through, note, torchrun_variables

KILL_AT = 11
root, runs, *sys.argv = sys.argv[1:]
sys.path.insert(0, os.path.dirname(sys.argv[0]))


def run(name, variables):
    os.environ.update(variables)
    steps = 0

    def watch(module, inputs):
        nonlocal steps
        if isinstance(module, torch.nn.Embedding):
            steps += 1
            if name == "killed" and steps == KILL_AT:
                kill()
            note(Path(root, name), inputs[0])

    if "RANK" in os.environ:
        meet_through(Path(root, "store"))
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
    killed = statuses("killed", [torchrun_variables(rank, 2) for rank in range(2)])
    assert -signal.SIGKILL in killed and all(killed), killed
    assert statuses("resumed", [{}]) == [0]
else:
    run(runs, {})
