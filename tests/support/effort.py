"""How hard the tests try. `make test` is quick, CI runs them at full size, and TEST_EFFORT=20 at twenty times that."""

import os

IN_CI = bool(os.environ.get("CI"))
EFFORT = int(os.environ.get("TEST_EFFORT") or 1)
IN_FULL = IN_CI or bool(os.environ.get("TEST_EFFORT"))


def cases(full, quick):
    """How many cases a test draws."""
    return full * EFFORT if IN_FULL else quick
