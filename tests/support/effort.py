"""TEST_EFFORT=20 makes the tests that draw their cases at random run twenty times as many."""

import os

EFFORT = int(os.environ.get("TEST_EFFORT") or 1)
