"""`Chat`, the argument of `pretokenize`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ... import arguments
from ...errors import ArgumentError, ArgumentTypeError

TRAIN_ON = ("answers", "last", "all")
SET_FOR_EACH_ROW = ("messages", "tools", "add_generation_prompt")  # so no variable may have such a name


@dataclass(frozen=True)
class Chat:
    """How `pretokenize` renders conversations, and which of their tokens are trained on.

    Args:
        template: A Jinja template, the path of one, or the name of one of the tokenizer's. By default its own.
        train_on: "answers" for all that the assistant writes, "last" for its last message, or "all" for every token.
        variables: For the template, such as `{"enable_thinking": False}`. A row's `chat_template_kwargs` override them.
    """

    template: arguments.PathLike | None = None
    train_on: str = "answers"
    variables: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        arguments.choice("train_on", self.train_on, TRAIN_ON)
        if self.template is not None and not isinstance(self.template, str):
            arguments.path("template", self.template)
        if self.variables is not None:
            object.__setattr__(self, "variables", _plain(self.variables))


def check(name: str, value: Any) -> Chat | None:
    if value is None or isinstance(value, bool):
        return Chat() if value else None
    if not isinstance(value, Chat):
        raise ArgumentTypeError(f"{name} must be True or a Chat, such as Chat(template=...), not {value!r}")
    return value


def _plain(variables: Any) -> dict[str, Any]:
    """A copy as the manifest will have it. A template gets no object whose methods it could call."""
    try:
        plain: dict[str, Any] = json.loads(json.dumps({**variables}, allow_nan=False))
    except (TypeError, ValueError):
        raise ArgumentTypeError(f"variables must be a dict of values that JSON can hold, not {variables!r}") from None
    if taken := plain.keys() & SET_FOR_EACH_ROW:
        raise ArgumentError(f"variables cannot have {min(taken)!r}, which is set for each row. Leave it out.")
    return plain
