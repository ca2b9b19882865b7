"""The io_uring engine's own source against a kernel full of faults."""

import json
import os
import subprocess
import sys

import pytest
from effort import cases
from helpers import SUPPORT, needs_uring

from plast_uring.engine import machine

pytestmark = [needs_uring, pytest.mark.timeout(0)]  # the simulation ends an engine that hangs or spins


def run(folder, kind, first, count):
    command = [sys.executable, SUPPORT / "simulation.py", kind, str(first), str(count)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"SIMULATION_FOLDER": str(folder)})
    assert done.returncode == 0, f"{done.stderr}\nTo replay it: python tests/support/simulation.py {kind} SEED"
    return json.loads(done.stdout.splitlines()[-1])


def test_every_batch_is_right_or_an_error_that_a_fault_explains(simulated_library):
    folder = simulated_library.parent
    for kind, seeds in (("engine", cases(2000, quick=700)), ("loader", cases(500, quick=200))):
        counts = run(folder, kind, 0, seeds)
        print(kind, counts)
        if not machine.direct_alignment(simulated_library):
            counts = {name: n for name, n in counts.items() if "DIRECT" not in name and "UNALIGNED" not in name}
        if kind == "engine":
            del counts["SIDE_BY_SIDE"]  # only a loader has several
        assert [event for event, count in counts.items() if not count] == []
    first, second = (run(folder, "engine", seed, count)["trace"] for seed, count in ((0, 30), (30, 20)))
    assert first ^ second == run(folder, "engine", 0, 50)["trace"], "a seed does not replay on its own"
