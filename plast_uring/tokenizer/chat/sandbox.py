"""Rendering a template as transformers does, in jinja2's sandbox, while noting which message writes which text.

Templates are foreign code. Into the parsed template we put marks: empty strings of a class of their own, which change
no text, and which say, as the output streams by, where a loop's round or a `generation` block begins and ends.
"""

import datetime
import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2 import exceptions, ext, nodes, sandbox, utils, visitor

from ...errors import ArgumentError
from .conversations import ASSISTANT, Message

Span = tuple[int, int]  # of characters
CLOCK = "strftime_now"
_MARK = "plast_uring_mark"  # the filter that makes one
_LOOP_END, _GENERATION, _GENERATION_END = "loop end", "generation", "generation end"
_DICT_ATTRIBUTES = frozenset(dir(dict))
_SAFE_ATTRIBUTES: set[tuple[type, str]] = set()


class Rendered(NamedTuple):
    text: str
    stretches: dict[int, list[Span]]  # by message: the rounds of outermost loops over it that wrote something
    generated: list[Span]  # the template's own `generation` blocks


class _Mark(str):
    kind: str | None  # None where a round begins
    item: Any  # of that round

    def __str__(self) -> str:
        return self  # jinja2 calls `str` on what it writes


def _mark(item: Any, kind: str | None) -> _Mark:
    mark = _Mark()
    mark.item, mark.kind = item, kind
    return mark


def _write_mark(kind: str | None, item: str | None = None) -> nodes.Output:
    # A name, even one that is not defined, keeps the compiler from folding the mark into a constant.
    name = nodes.Name(item or _MARK, "load")
    return nodes.Output([nodes.Filter(name, _MARK, [nodes.Const(kind)], [], None, None)], lineno=1)


class _Generation(ext.Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope([_write_mark(_GENERATION), *body, _write_mark(_GENERATION_END)], lineno=line)


class _LoopTracer(visitor.NodeTransformer):
    def visit_For(self, loop: nodes.For) -> list[nodes.Node]:
        """Inner loops are not visited."""
        loop.body.insert(0, _write_mark(None, loop.target.name if isinstance(loop.target, nodes.Name) else None))
        return [loop, _write_mark(_LOOP_END)]


class _Environment(sandbox.ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """`message.role` is most of what a template does, and the sandbox would get there by way of an exception."""
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """The sandbox's answer depends on the type and the name alone, and takes it long."""
        if (key := (type(obj), attr)) not in _SAFE_ATTRIBUTES and super().is_safe_attribute(obj, attr, value):
            _SAFE_ATTRIBUTES.add(key)
        return key in _SAFE_ATTRIBUTES


class _Namespace(utils.Namespace):
    """Python and jinja2 look up names with an underscore on it, so a template may not set those."""

    def __init__(self, /, *initial: Any, **named: Any) -> None:
        super().__init__()
        for name, value in dict(*initial, **named).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise exceptions.SecurityError(f"a namespace cannot have the attribute {name!r}")
        super().__setitem__(name, value)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """jinja2's own sorts the keys, and escapes HTML and Unicode."""
    return json.dumps(value, sort_keys=sort_keys, indent=indent, separators=separators, ensure_ascii=ensure_ascii)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _dict(*pairs: Any, **named: Any) -> dict[Any, Any]:
    """Stands in for `dict`, through which a template could reach the methods that change a dict."""
    return dict(*pairs, **named)


vars(_dict)["fromkeys"] = lambda keys, value=None: dict.fromkeys(keys, value)
_ENVIRONMENT = _Environment(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, ext.loopcontrols])
_ENVIRONMENT.filters |= {"tojson": _to_json, _MARK: _mark}
_ENVIRONMENT.globals |= {"raise_exception": _raise, "namespace": _Namespace, "dict": _dict}


def parse(source: str) -> nodes.Template:
    try:
        return _ENVIRONMENT.parse(source)
    except jinja2.TemplateSyntaxError as error:
        raise _not_jinja(error) from None


def literal_text(source: str) -> str:
    """What the template spells, with its escapes undone."""
    return "\n".join([source, *(str(node.value) for node in parse(source).find_all(nodes.Const))])


def _not_jinja(error: jinja2.TemplateSyntaxError) -> ArgumentError:
    reason = str(error.message).rstrip(".")
    return ArgumentError(f"the chat template is not valid Jinja, at line {error.lineno}: {reason}. Fix it.")


class Renderer:
    def __init__(self, source: str, variables: Mapping[str, Any], date: str | None) -> None:
        try:
            self._template = _ENVIRONMENT.from_string(_LoopTracer().visit(parse(source)).set_environment(_ENVIRONMENT))
        except jinja2.TemplateSyntaxError as error:  # such as an unknown filter
            raise _not_jinja(error) from None
        self._variables = {**_ENVIRONMENT.globals, "documents": None, **variables}
        if date:
            self._variables[CLOCK] = lambda format: datetime.datetime.fromisoformat(date).strftime(format)

    def render(self, messages: list[Message], tools: Any, variables: Mapping[str, Any], prompt: bool) -> Rendered:
        """`prompt` asks for the generation prompt at the end. A template may raise any exception."""
        own = {"messages": messages, "tools": tools, "add_generation_prompt": prompt}
        context = self._template.new_context({**self._variables, **variables, **own}, shared=True)
        return _follow(self._template.root_render_func(context), messages)


def _follow(output: Iterable[str], messages: list[Message]) -> Rendered:
    pieces: list[str] = []
    stretches: dict[int, list[Span]] = {}
    generated: list[Span] = []
    items: list[Any] = []  # of the loop that is running
    starts: list[int] = []  # of its rounds
    at = block_start = 0
    for piece in output:
        if type(piece) is not _Mark:
            pieces.append(piece)
            at += len(piece)
        elif piece.kind is None:
            items.append(piece.item)
            starts.append(at)
        elif piece.kind == _LOOP_END:
            if starts and at > starts[0]:
                for number, start, end in zip(_numbers(items, messages), starts, [*starts[1:], at], strict=True):
                    if number is not None and end > start:
                        stretches.setdefault(number, []).append((start, end))
            items, starts = [], []
        elif piece.kind == _GENERATION:
            block_start = at
        else:
            generated.append((block_start, at))
    return Rendered("".join(pieces), stretches, generated)


def _numbers(items: list[Any], messages: list[Message]) -> list[int | None]:
    """Which message each item of a loop is.

    Some templates loop over copies, in which they have merged messages. If there are still as many answers, the k-th
    is the k-th, and what follows one stands for the next message.
    """
    by_identity = {id(message): number for number, message in enumerate(messages)}
    numbers = [by_identity.get(id(item)) for item in items]
    if None in numbers:
        copies = [i for i, item in enumerate(items) if isinstance(item, dict) and item.get("role") == ASSISTANT]
        answers = [number for number, message in enumerate(messages) if message["role"] == ASSISTANT]
        for place, number in zip(copies, answers, strict=True) if len(copies) == len(answers) else ():
            numbers[place] = number
            if place + 1 < len(items) and number + 1 < len(messages):
                numbers[place + 1] = number + 1
    return numbers
