"""From a row, in any of the usual layouts, to the messages that a template takes."""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .options import SET_FOR_EACH_ROW

Message = dict[str, Any]
ASSISTANT = "assistant"
REASONING = "reasoning_content"
_LISTS = ("messages", "conversations", "conversation")
_PAIR = ("chosen", "rejected")
_FIELDS = (
    *_LISTS,
    *("prompt", "instruction"),
    *_PAIR,
    *("completion", "label", "input", "output", "response", "system", "history"),
    *("tools", "chat_template_kwargs"),
)
_REASONING_NAMES = (REASONING, "thinking", "reasoning")
_PAYLOADS = ("content", REASONING, "tool_calls", "function_calls", "tool_responses")  # the last: OLMo's and Gemma's
_SHAREGPT_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", ASSISTANT, "function_call"), ASSISTANT),
    **dict.fromkeys(("observation", "tool"), "tool"),
    "system": "system",
}
_LAYOUTS = (
    "A row needs messages, conversations, prompt and completion, or instruction and output. "
    "If another field has the messages, pass it as text_column"
)


class Refused(Exception):
    """Why a row cannot be trained on."""

    def __init__(self, reason: str, remedy: str = "Fix or remove it") -> None:
        self.reason = reason
        self.remedy = remedy


class Completion(NamedTuple):
    """Two strings, which take no template."""

    prompt: str
    completion: str


@dataclass
class Conversation:
    messages: list[Message] = field(default_factory=list)
    answers: list[int] = field(default_factory=list)  # the assistant's messages that may be trained on
    tools: list[Any] | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    has_weight_0: bool = False
    lost_nulls: bool = False  # whether Arrow's padding was taken out of its tools or their calls


def fields(column: str | None) -> tuple[str, ...]:
    """All that `parse` may look at. `column` has the messages, if the user has named one."""
    return tuple(dict.fromkeys((column, *_FIELDS))) if column else _FIELDS


def parse(row: Any, column: str | None, padded: bool) -> Conversation | Completion:
    """`padded` says that the row comes from Arrow, which adds a null for each key that only other rows have."""
    if not isinstance(row, dict):
        raise Refused("it is not an object with fields", _LAYOUTS)
    row = {name: value for name, value in row.items() if value is not None}
    layout = _layout(row, column)
    if isinstance(layout, Completion):
        return layout
    turns, first_trained = layout
    builder = _Builder(padded)
    if row.get("system") and not (turns and _role(turns[0]) == "system"):
        builder.add({"role": "system", "content": _string(row, "system")}, trained=False)
    for number, turn in enumerate(turns):
        builder.add(turn, trained=number >= first_trained)
    builder.add_context(row)
    return builder.conversation


def _layout(row: dict[str, Any], column: str | None) -> tuple[list[Message], int] | Completion:
    """The turns, and the first that may be trained on."""
    if column is None and (row.keys() & _PAIR or ("completion" in row and isinstance(row.get("label"), bool))):
        raise Refused(
            "it is preference data (chosen and rejected, or a completion with a label), which is not supported",
            "To fine-tune on the chosen conversations alone, pass text_column='chosen'",
        )
    for name in (column,) if column else _LISTS:
        if name in row:
            return _objects(row[name], name), 0
    if column:
        raise Refused(f"it has no field {column!r}", "Fix or remove it, or pass another text_column")
    if "prompt" in row and "completion" in row:
        prompt, completion = (_turns_or_text(row[name], name) for name in ("prompt", "completion"))
        if isinstance(prompt, str) and isinstance(completion, str):
            return Completion(prompt, completion)
        before = [_turn("user", prompt)] if isinstance(prompt, str) else prompt
        return before + ([_turn(ASSISTANT, completion)] if isinstance(completion, str) else completion), len(before)
    if "instruction" in row and ("output" in row or "response" in row):
        question = "\n\n".join(filter(None, (_string(row, "instruction"), _string(row, "input"))))
        answer = _string(row, "output" if "output" in row else "response")
        return [*_history(row), _turn("user", question), _turn(ASSISTANT, answer)], 0
    raise Refused("it is not a conversation", _LAYOUTS)


def _turn(role: str, content: Any) -> Message:
    return {"role": role, "content": content}


def _role(turn: Message) -> Any:
    return turn.get("role") or turn.get("from")


def _string(row: dict[str, Any], name: str) -> str:
    if not isinstance(value := row.get(name, ""), str):
        raise Refused(f"its field {name!r} is not a string")
    return value


def _history(row: dict[str, Any]) -> list[Message]:
    pairs = _decoded(row.get("history") or [], "history")
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise Refused("its history is not a list of pairs, each a question and an answer")
    return [_turn(role, text) for pair in pairs for role, text in zip(("user", ASSISTANT), pair, strict=True)]


def _turns_or_text(value: Any, name: str) -> list[Message] | str:
    """A string is text, unless it is the JSON of messages, as a CSV file has them."""
    if not isinstance(value, str):
        return _objects(value, name)
    try:
        turns = _objects(value, name) if value.startswith("[") else []
    except Refused:
        return value
    return (
        turns if turns and all("role" in turn and turn.keys() & {"content", "tool_calls"} for turn in turns) else value
    )


def _decoded(value: Any, name: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise Refused(f"its field {name!r} is a string, but not JSON ({error})") from None


def _objects(value: Any, name: str) -> list[dict[str, Any]]:
    """The list may be a JSON string, and so may each item."""
    items = _decoded(value, name)
    if isinstance(items, list):
        items = [item if type(item) is dict else _decoded(item, name) for item in items]
        if all(type(item) is dict for item in items):
            return items
    raise Refused(f"its field {name!r} is not a list of objects")


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _text(content: Any) -> str:
    """Join content that comes as a list of parts. Anything but text is refused."""
    if not isinstance(content, list):
        raise Refused("a message's content is neither a string nor a list of parts")
    texts: list[Any] = []
    for part in content:
        kind = (part.get("type") or "text") if isinstance(part, dict) else "text"
        texts.append(part.get("text") if isinstance(part, dict) else part)
        if kind != "text" or not isinstance(texts[-1], str):
            raise Refused(f"a message has a part of type {kind!r} that is not text", "Only text is supported")
    return "".join(texts)


def _from_sharegpt(turn: Message) -> Message:
    speaker = turn.pop("from")
    if not isinstance(speaker, str) or speaker not in _SHAREGPT_ROLES:
        raise Refused(f"it has the unknown role {speaker!r}", f"Rename it to one of {', '.join(_SHAREGPT_ROLES)}")
    if "value" not in turn:
        raise Refused(f"a turn from {speaker!r} has no value")
    value = turn.pop("value")
    if speaker != "function_call":
        return _turn(_SHAREGPT_ROLES[speaker], value) | turn
    calls = _decoded(value, speaker)
    return _turn(ASSISTANT, "") | {"tool_calls": calls if isinstance(calls, list) else [calls]} | turn


class _Builder:
    def __init__(self, padded: bool) -> None:
        self._padded = padded
        self.conversation = Conversation()

    def add(self, turn: Message, *, trained: bool) -> None:
        message = {key: value for key, value in turn.items() if value is not None}
        if "role" not in message and "from" in message:
            message = _from_sharegpt(message)
        if not isinstance(message.get("role"), str):
            raise Refused("a message has no role")
        if not isinstance(message.get("content", ""), str):
            message["content"] = _text(message["content"])
        weight = message.pop("weight", 1)
        if len(message) != 2 or "content" not in message:
            self._complete(message)
        if message["role"] == ASSISTANT:
            if weight not in (0, 1):
                raise Refused(f"an answer has the weight {weight!r}", "Give it 0 or 1")
            self.conversation.has_weight_0 |= not weight
            if weight and trained:
                self.conversation.answers.append(len(self.conversation.messages))
        self.conversation.messages.append(message)

    def add_context(self, row: dict[str, Any]) -> None:
        conversation = self.conversation
        if row.get("tools"):
            conversation.tools = _objects(self._stripped(row["tools"]), "tools") or None
        if given := row.get("chat_template_kwargs"):
            variables = _decoded(given, "chat_template_kwargs")
            if not isinstance(variables, dict):
                raise Refused("its field 'chat_template_kwargs' is not an object")
            conversation.variables = _without_nulls(variables) if self._padded and variables is given else variables
            if taken := conversation.variables.keys() & SET_FOR_EACH_ROW:
                raise Refused(f"its chat_template_kwargs have {min(taken)!r}", "Remove that key")

    def _complete(self, message: Message) -> None:
        """Reasoning goes under the names that templates read, and calls into the form that they expect."""
        if (reasoning := next((message[name] for name in _REASONING_NAMES if name in message), None)) is not None:
            if not isinstance(reasoning, str):
                raise Refused("a message's reasoning is not a string")
            message[REASONING] = reasoning
            message.setdefault("thinking", reasoning)
        calls = message.pop("tool_calls", None) or []
        if old_style := message.pop("function_call", None):
            calls = calls or [old_style]
        if calls := _objects(calls, "tool_calls"):
            message["tool_calls"] = list(map(self._call, calls))
        if not message.keys() & _PAYLOADS:
            raise Refused(f"a message of the role {message['role']!r} has no content")

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        call = {key: value for key, value in call.items() if value is not None}
        if "function" not in call:
            call["function"] = {key: call.pop(key) for key in ("name", "arguments") if key in call}
        function = call["function"]
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise Refused("a tool call has no name")
        given = function.get("arguments") or {}
        arguments = _decoded(given, "arguments") if isinstance(given, str) else self._stripped(given)
        if not isinstance(arguments, dict):
            raise Refused("the arguments of a tool call are not an object")
        function = {key: value for key, value in function.items() if value is not None} | {"arguments": arguments}
        return call | {"type": call.get("type", "function"), "function": function}

    def _stripped(self, value: Any) -> Any:
        """What is in a JSON string has no padding, and stays as it is."""
        stripped = _without_nulls(value) if self._padded else value
        self.conversation.lost_nulls |= self._padded and stripped != value
        return stripped
