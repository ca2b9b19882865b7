"""The `plast-uring` command. Each module adds its flags in `configure`, and does its work in `run`."""

import argparse
import importlib
import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from .. import __version__
from ..errors import PlastError, printable
from . import opening

_COMMANDS = ("pretokenize", "inspect", "verify", "convert", "index", "plan", "demo", "bench", "doctor")


def _show_warning(message: Any, *where: Any) -> None:
    print(f"plast-uring: warning: {printable(str(message))}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="plast-uring", description="Tokenize text for language model training, and work with tokenized datasets."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    argv = sys.argv[1:] if argv is None else argv
    needed = argv[:1] if argv and argv[0] in _COMMANDS else _COMMANDS  # importing all would slow down a short job
    modules = {name: importlib.import_module(f".{name}", __name__) for name in needed}
    for name, module in modules.items():
        # An abbreviated flag would stop working when a later release adds one like it.
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.configure(command)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
    args = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # text and paths have characters that the locale may lack
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning  # type: ignore[assignment]
            opening.run_for_each_source(modules[args.command].run, args)
            sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more at exit
        return 128 + signal.SIGPIPE
    except (PlastError, OSError) as error:
        print(f"plast-uring: error: {printable(str(error))}{opening.as_flags(str(error), args)}", file=sys.stderr)
        return 1
    except MemoryError:
        print("plast-uring: error: out of memory. Try a smaller range, or fewer workers.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("plast-uring: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    return 0
