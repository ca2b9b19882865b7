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
    """How `pretokenize` turns conversations into tokens, and which of those tokens get loss.

    `chat=True` stands for `Chat()`: the model's own chat template, with loss on all of the assistant's messages.
    Pass a `Chat` to change either:

        pretokenize("chats.jsonl", "sft/", tokenizer="HuggingFaceTB/SmolLM2-135M-Instruct", chat=Chat(train_on="last"))

    Each row of the input is one conversation, such as `{"messages": [{"role": "user", "content": "Hi"}, ...]}`.
    ShareGPT's `conversations`, `prompt` with `completion`, and Alpaca's `instruction` with `output` work too.
    docs/fine-tuning.md has the details.

    Args:
        template: The chat template: Jinja text, the path of a Jinja file, or the name of one of the tokenizer's
            templates. By default, the tokenizer's default template is used.
        train_on: Which tokens get loss. "answers": all of the assistant's messages, with the token that ends each.
            "last": only the assistant's last message. "all": every token, prompts included.
        variables: Extra variables for the template, such as `{"enable_thinking": False}`. The values must be plain
            JSON. A row can override them in its field `chat_template_kwargs`.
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
