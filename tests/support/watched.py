"""Runs an example, and notes each batch that its model is given. Under torchrun: watched.py NOTES EXAMPLE ARGS..."""

import contextlib
import io
import os
import runpy
import sys
from pathlib import Path

from launching import kill, meet_through, note, torchrun_variables

KILL_AT = 11


def printed(example, *flags):
    """For `launch`. A lone rank runs as it would without torchrun."""
    if os.environ["WORLD_SIZE"] == "1":
        for name in torchrun_variables(0, 1):
            del os.environ[name]
    sys.argv = [str(word) for word in (example, *flags)]
    sys.path.insert(0, os.path.dirname(example))
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(sys.argv[0], run_name="__main__")
    return output.getvalue()


def watched(notes, *command):
    """If the folder for the notes is named "killed", the rank is killed before its step KILL_AT."""
    import torch

    steps = 0

    def watch(module, inputs):
        nonlocal steps
        if isinstance(module, torch.nn.Embedding) and torch.is_grad_enabled():
            steps += 1
            if notes.name == "killed" and steps == KILL_AT:
                kill()
            note(notes, inputs[0])

    torch.nn.modules.module.register_module_forward_pre_hook(watch)
    return printed(*command)


if __name__ == "__main__":
    meet_through(Path(sys.argv[1]).with_name("store"))
    watched(Path(sys.argv[1]), *sys.argv[2:])
