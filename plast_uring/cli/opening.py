"""The flags that stand for the arguments of `open_dataset`, for each command that opens one."""

import argparse
import contextlib
import io
import json
from collections.abc import Callable
from typing import Any

from ..dataset import is_recipe, recipe
from ..errors import ArgumentError, printable

_NAMES = ("format", "dtype", "column", "split", "eos", "mask", "bos", "storage_options")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("opening the source").add_argument
    add("--format", metavar="NAME", help="such as megatron or parquet (default: detected from the files)")
    add("--dtype", metavar="TYPE", help="the type of the ids, such as uint16, if the files do not record it")
    add("--column", metavar="NAME", help="the column with the tokens, if several could hold them")
    add("--split", metavar="NAME", help="the split to read, such as train, if there are several")
    add("--eos", type=int, metavar="ID", help="the id that ends each document, if the format does not record them")
    add("--bos", type=int, metavar="ID", help="like --eos, for an id that begins each document")
    add_mask(add)
    add(
        "--tokenizer",
        metavar="NAME",
        help="the data's tokenizer: a Hugging Face model name, a tokenizer.json or its folder, or 'bytes'. A dataset "
        "in our format has its own",
    )
    add_storage_options(add)


def add_mask(add: Any) -> None:
    described = "the column to use as the loss mask, or 'none' to ignore masks (default: detected)"
    add("--mask", type=lambda name: None if name.lower() == "none" else name, default="auto", help=described)


def add_storage_options(add: Any) -> None:
    add("--storage-options", type=json_object, metavar="JSON", help="options for URLs, such as '{\"anon\": true}'")


def json_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(content := json.loads(text), dict):
            return content
    except (ValueError, RecursionError):
        pass
    raise argparse.ArgumentTypeError("expected a JSON object")  # not quoted, as it may hold credentials


def as_flags(message: str, args: argparse.Namespace) -> str:
    """A sentence to follow an error that names arguments as Python spells them, if the command has flags for those."""
    names = [name for name in _NAMES if f" {name}=" in message and f"--{name}" not in message and name in args]
    return f" The flag is {' or '.join('--' + name.replace('_', '-') for name in names)}." if names else ""


def options(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in _NAMES}


def recipe_in(args: argparse.Namespace) -> str | None:
    """The mixture's file, if the command was given one in place of a dataset."""
    named = getattr(args, "sources", None) or [getattr(args, "folder", None)]
    return named[0] if len(named) == 1 and is_recipe(named[0]) else None


def run_for_each_source(run: Callable[[argparse.Namespace], None], args: argparse.Namespace) -> None:
    """Run a command once for each dataset of a mixture's file. Steps and web pages are of the whole mixture."""
    file = recipe_in(args)
    if file is None or any(getattr(args, name, None) is not None for name in ("step", "state", "html")):
        run(args)
        return
    printed: dict[str, io.StringIO] = {}
    try:
        for name, entry in recipe.read(file).sources.items():
            paths = entry.path if isinstance(entry.path, list) else [entry.path]
            own = vars(args) | entry.options | {"sources": paths, "folder": paths[0]}
            if "out" in args:
                if name in ("", ".", "..") or "/" in name:
                    raise ArgumentError(f"the source {name!r} in {file} is not a valid folder name. Rename it.")
                own["out"] = f"{args.out.rstrip('/')}/{name}"
            if args.json:
                with contextlib.redirect_stdout(printed.setdefault(name, io.StringIO())):
                    run(argparse.Namespace(**own))
            else:
                print(printable(f"[sources.{name}]"))
                run(argparse.Namespace(**own))
    finally:  # a command that fails may have printed what it found
        if printed:
            print(json.dumps({name: json.loads(text.getvalue() or "null") for name, text in printed.items()}))
