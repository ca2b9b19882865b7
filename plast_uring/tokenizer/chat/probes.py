"""Probes: made-up conversations in which each field is a word that occurs nowhere else.

Templates drop data without an error, and some put one role's text into another's turn. What a template does depends on
a conversation's shape, so a probe of the same shape shows it.
"""

import re
from typing import Any, NamedTuple

from .conversations import ASSISTANT, REASONING, Message

_INLINE_END = "</think>"


class Turn(NamedTuple):
    """The shape of a message."""

    role: str
    content: bool | None = True  # False if it is blank, and None if there is no such key
    reasoning: bool = False
    inline_reasoning: bool = False
    calls: int = 0


class Word(NamedTuple):
    text: str
    message: int | None  # None for the tools
    field: str  # in an error's words
    is_reasoning: bool = False


class Probe(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None
    words: list[Word]


def shape(messages: list[Message]) -> tuple[tuple[Any, ...], ...]:
    """The shape of each message. These are plain tuples with the fields of a `Turn`, for speed."""
    return tuple(
        (
            message["role"],
            None if (content := message.get("content")) is None else bool(content) and not content.isspace(),
            bool(message.get(REASONING)),
            message["role"] == ASSISTANT and _INLINE_END in (content or "") and _has_inline_reasoning(content),
            len(message.get("tool_calls", ())),
        )
        for message in messages
    )


def _has_inline_reasoning(content: Any) -> bool:
    return bool(content.partition(_INLINE_END)[0].replace("<think>", "").strip())


def make(turns: list[Turn], has_tools: bool) -> Probe:
    words: list[Word] = []

    def word(message: int | None, field: str, is_reasoning: bool = False) -> str:
        words.append(Word(f"Probe{len(words)}word", message, field, is_reasoning))
        return words[-1].text

    messages: list[Message] = []
    open_calls: list[str] = []
    for number, turn in enumerate(turns):
        message: Message = {"role": turn.role}
        if turn.content is not None:
            inline = f"<think>{word(number, 'reasoning', True)}{_INLINE_END}" if turn.inline_reasoning else ""
            message["content"] = inline + word(number, "content") if turn.content else ""
        if turn.reasoning:
            message[REASONING] = message["thinking"] = word(number, "reasoning", True)
        if turn.calls:
            open_calls = [f"c{number:04}x{call:03}" for call in range(turn.calls)]  # Mistral wants nine characters
            message["tool_calls"] = [_call(name, word(number, "tool calls")) for name in open_calls]
        if turn.role == "tool":
            message |= {"name": "look_up", "tool_call_id": open_calls.pop(0) if open_calls else "c00000000"}
        messages.append(message)
    return Probe(messages, [_tool(word(None, "tools"))] if has_tools else None, words)


def words_in(text: str) -> set[str]:
    return set(re.findall(r"Probe[0-9]+word", text))


def _call(identifier: str, word: str) -> dict[str, Any]:
    return {"id": identifier, "type": "function", "function": {"name": "look_up", "arguments": {"query": word}}}


def _tool(word: str) -> dict[str, Any]:
    query = {"type": "string", "description": "What to look up"}
    parameters = {"type": "object", "properties": {"query": query}, "required": ["query"]}
    return {"type": "function", "function": {"name": "look_up", "description": word, "parameters": parameters}}
