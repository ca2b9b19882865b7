"""From the `chat` argument and the tokenizer's files to all that fixes a conversation's ids."""

import dataclasses
import datetime
import os
import re
from dataclasses import dataclass
from typing import Any

from ... import arguments
from ...errors import ArgumentError
from ..tokenizer import Tokenizer
from ..tokenizer_files import TokenizerFiles, read_file, read_object
from .options import Chat

DEFAULT, TOOL_USE = "default", "tool_use"  # the names of the templates that are taken unasked
_TEMPLATE_FILES = {DEFAULT: "chat_template.jinja", TOOL_USE: "additional_chat_templates/tool_use.jinja"}
_JINJA = re.compile(r"\{[{%]")


@dataclass(frozen=True)
class ChatSettings:
    """Plain JSON. The manifest records it, and workers get it with each unit."""

    template: dict[str, str]  # by name; empty if the tokenizer has none
    variables: dict[str, Any]  # the user's, over the named special tokens
    train_on: str
    text_column: str | None
    bos: int | None  # before a prompt that is a string
    eos: int | None  # after its completion, and after a last answer that the template does not end
    date: str | None  # today, for a template that reads the clock

    def record(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def on_date_of(self, record: Any) -> "ChatSettings":
        """Use an earlier job's date if nothing else differs, so that the job can be resumed on another day."""
        earlier = dataclasses.replace(self, date=record.get("date")) if isinstance(record, dict) else self
        return earlier if earlier.date and earlier.record() == record else self


def resolve(chat: Chat, files: TokenizerFiles, tokenizer: Tokenizer, column: str | None) -> ChatSettings:
    from . import sandbox  # only now, as jinja2 takes its time

    config = _config(files)
    templates = _templates(chat.template, files, config)
    for source in templates.values():
        sandbox.parse(source)
    markers = {"bos_token": tokenizer.bos, "eos_token": tokenizer.eos}
    variables = {name: tokenizer.spelling(marker) for name, marker in markers.items() if marker is not None}
    variables |= _special_tokens(config) | dict(chat.variables or {})
    date = datetime.date.today().isoformat() if any(sandbox.CLOCK in source for source in templates.values()) else None
    return ChatSettings(templates, variables, chat.train_on, column, tokenizer.bos, tokenizer.eos, date)


def _config(files: TokenizerFiles) -> dict[str, Any]:
    if (wrapper := files.wrapper) is not None:
        return {**getattr(wrapper, "special_tokens_map", {}), "chat_template": getattr(wrapper, "chat_template", None)}
    paths = map(files.beside, ("special_tokens_map.json", "tokenizer_config.json"))
    return {key: value for path in paths if path for key, value in read_object(path).items()}


def _special_tokens(config: dict[str, Any]) -> dict[str, str]:
    extra = config.get("extra_special_tokens")
    named = {key: value for key, value in config.items() if key.endswith("_token")}
    named |= extra if isinstance(extra, dict) else {}
    spelled = {key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()}
    return {key: value for key, value in sorted(spelled.items()) if isinstance(value, str)}


def _templates(wanted: arguments.PathLike | None, files: TokenizerFiles, config: dict[str, Any]) -> dict[str, str]:
    if isinstance(wanted, str) and _JINJA.search(wanted):
        return {DEFAULT: wanted}
    if wanted is not None and os.path.isfile(path := arguments.path("template", wanted)):
        return {DEFAULT: _read_template(path)}
    own = _own_templates(files, config)
    if wanted is None and (DEFAULT in own or not own):
        return {name: own[name] for name in _TEMPLATE_FILES if name in own}
    if isinstance(wanted, str) and wanted in own:
        return {DEFAULT: own[wanted]}
    problem = f"{files.name} has no default chat template" if wanted is None else f"there is no template {wanted}"
    names = f", or one of the tokenizer's: {', '.join(map(repr, own))}" if own else ""
    raise ArgumentError(f"{problem}. Pass Chat(template=...) (--chat-template) with Jinja text or its file{names}.")


def _own_templates(files: TokenizerFiles, config: dict[str, Any]) -> dict[str, str]:
    if files.beside(_TEMPLATE_FILES[DEFAULT]):
        return {name: _read_template(path) for name, file in _TEMPLATE_FILES.items() if (path := files.beside(file))}
    found = config.get("chat_template") or {}
    if isinstance(found, list):
        found = {entry.get("name"): entry.get("template") for entry in found if isinstance(entry, dict)}
    named = found if isinstance(found, dict) else {DEFAULT: found}
    return {name: source for name, source in named.items() if isinstance(source, str)}


def _read_template(path: str) -> str:
    return read_file(path).decode()
