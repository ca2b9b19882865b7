"""What users may rely on: the exported names with their arguments, the adapters and the command line."""

import argparse
import ast
import contextlib
import inspect
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import plast_uring as pu
from plast_uring import cli


def call_facts(name: str, function: Any) -> Iterator[str]:
    yield f"{name}: can be called"
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name == "self" or parameter.name.startswith("_") or parameter.kind == parameter.VAR_POSITIONAL:
            continue
        if parameter.kind == parameter.VAR_KEYWORD:
            yield f"{name}: takes other keywords"
            continue
        yield f"{name}: takes {parameter.name}"
        if parameter.kind != parameter.KEYWORD_ONLY:
            yield f"{name}: takes {parameter.name} in place {place}"
        if parameter.default is parameter.empty:
            yield f"{name}: requires {parameter.name}"
        elif isinstance(parameter.default, str | int | float | None):
            yield f"{name}: {parameter.name} is {parameter.default!r} by default"


def python_facts(module: Any, samples: list[Any]) -> Iterator[str]:
    """`samples` are objects whose own attributes count for their classes."""
    for export in module.__all__:
        name, thing = f"{module.__name__}.{export}", getattr(module, export)
        if not isinstance(thing, type):
            yield from call_facts(name, thing)
            continue
        ours = [base for base in thing.__mro__ if base.__module__.startswith("plast_uring")]
        yield from (f"{name}: is a {base.__name__}" for base in thing.__bases__ if base not in (*ours, object))
        members = {key: value for base in reversed(ours) for key, value in vars(base).items()}
        for sample in samples:
            members |= vars(sample) if isinstance(sample, thing) else {}
        for key, member in members.items():
            if key == "__init__" and thing is not pu.Dataset:  # only open_dataset makes one
                yield from call_facts(name, member)
            elif not key.startswith("_") or key in ("__iter__", "__len__", "__enter__", "__exit__"):
                yield f"{name}: has {key}"
                if inspect.isfunction(member) and not key.startswith("_"):
                    yield from call_facts(f"{name}.{key}", member)


def adapter_facts(path: Path) -> Iterator[str]:
    """From the source, because an adapter cannot be imported without its trainer."""
    body = ast.parse(path.read_text()).body
    assignments = (node for node in body if isinstance(node, ast.Assign))
    exports = next((ast.literal_eval(n.value) for n in assignments if ast.unparse(n.targets[0]) == "__all__"), [])

    def of(name: str, node: ast.stmt) -> Iterator[str]:
        if isinstance(node, ast.FunctionDef):
            yield from call_facts(name, _empty_function(node))
        elif isinstance(node, ast.ClassDef):
            for member in node.body:
                key = ast.unparse(member.target) if isinstance(member, ast.AnnAssign) else getattr(member, "name", "_")
                if key == "__init__":
                    yield from of(name, member)
                elif not key.startswith("_") and not isinstance(member, ast.FunctionDef):  # methods are the trainer's
                    yield f"{name}: has {key}"
                    yield from of(f"{name}.{key}", member)

    nodes = {node.name: node for node in body if isinstance(node, ast.ClassDef | ast.FunctionDef)}
    module = f"plast_uring.adapters.{path.parent.name if path.stem == '__init__' else path.stem}"
    for export in exports:
        yield f"{module}: has {export}"
        yield from of(f"{module}.{export}", nodes[export])


def _empty_function(node: ast.FunctionDef) -> Any:
    """With the same parameters and no annotations. Its defaults are the same where they are plain values."""
    parameters = node.args
    for inner in ast.walk(parameters):
        if isinstance(inner, ast.arg):
            inner.annotation = None
    for defaults in (parameters.defaults, parameters.kw_defaults):
        defaults[:] = [d if d is None or isinstance(d, ast.Constant) else ast.Constant(...) for d in defaults]
    return eval(f"lambda {ast.unparse(parameters)}: None")


def command_facts(name: str, parser: argparse.ArgumentParser) -> Iterator[str]:
    yield f"{name}: can be called"
    places = itertools.count()
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, inner in action.choices.items():
                yield from command_facts(f"{name} {command}", inner)
            continue
        for flag in action.option_strings or [f"argument {next(places)}"]:
            yield f"{name}: takes {flag}{' alone' if action.nargs == 0 else ''}"
            yield from (f"{name}: takes {flag} {choice}" for choice in action.choices or ())
            if action.nargs in ("+", "*"):
                yield f"{name}: takes several values for {flag}"
            if action.required:
                yield f"{name}: requires {flag}"
            if action.nargs != 0 and action.default is not None:
                yield f"{name}: {flag} is {action.default!r} by default"


def facts(folder: Path) -> set[str]:
    """What users may rely on, as one sentence for each fact."""
    import plast_uring.torch

    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit) as parse,
        contextlib.suppress(SystemExit),
    ):
        cli.main([])
    samples = [pu.Config(), pu.Chat(), pu.open_dataset(folder / "tokens")]
    found = [*python_facts(pu, samples), *python_facts(plast_uring.torch, [])]
    adapters = Path(pu.__file__).parent / "adapters"
    for path in (*adapters.glob("[a-z]*.py"), *adapters.glob("*/__init__.py")):
        found += adapter_facts(path) if path.stem != "torch" else ()  # that one is public as plast_uring.torch
    return {*found, *command_facts("plast-uring", parse.call_args.args[0])}
