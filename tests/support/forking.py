"""Runs code as `python -c` would, in a fork of an interpreter that has imported `helpers` and done nothing else.

That spares most of a second. It does not suit a test of imports, or of settings that Python reads at its start.
"""

import atexit
import contextlib
import functools
import gc
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path


@functools.cache
def _server():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    server = subprocess.Popen([sys.executable, __file__], start_new_session=True, **pipes)
    atexit.register(_end, server)
    return server


def _end(server):
    with server, contextlib.suppress(ProcessLookupError):
        os.killpg(server.pid, signal.SIGKILL)


def run(code, arguments, environment):
    server = _server()
    with tempfile.TemporaryDirectory() as folder:
        outputs = [f"{folder}/{name}" for name in ("stdout", "stderr")]
        try:
            print(json.dumps([code, arguments, environment, os.getcwd(), outputs]), file=server.stdin, flush=True)
            status = int(server.stdout.readline())
        except BaseException:  # such as the test's timeout
            _server.cache_clear()
            atexit.unregister(_end)
            _end(server)
            raise
        return subprocess.CompletedProcess(arguments, status, *(Path(path).read_text() for path in outputs))


def _serve():
    """Returns only in a child, which then ends as any program does."""
    for line in sys.stdin:
        if not (pid := os.fork()):
            return json.loads(line)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
    sys.exit()


if __name__ == "__main__":
    import helpers  # noqa: F401

    gc.freeze()  # else each child copies all that the imports made, as it ends
    code, sys.argv[1:], environment, folder, outputs = _serve()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in enumerate([os.devnull, *outputs]):
        with open(path, "w+") as file:
            os.dup2(file.fileno(), descriptor)
    exec(code, {"__name__": "__main__"})
