"""The keyword arguments of `pretokenize`, and their checks."""

import codecs
import dataclasses
import re
from dataclasses import dataclass
from typing import Any

from .. import arguments
from ..errors import ArgumentError, ArgumentTypeError
from ..formats.native import manifest
from ..text import base, corpus, plain
from ..tokenizer import SPECIAL_TOKENS
from ..tokenizer.chat import Chat, conversations
from ..tokenizer.chat import options as chat_options

ON_ERROR = ("raise", "skip")
EXECUTORS = ("local", "ray")
_PER_INPUT = ("text_column", "fields")  # of `Reading`; what they choose is recorded elsewhere
_MAX_PARTS = 2**20


@dataclass(frozen=True)
class Options:
    tokenizer: Any
    reading: corpus.Reading
    split: str | None
    eos: int | str | None
    bos: int | str | None
    special_tokens: str
    chat: Chat | None
    dtype: str | None
    shard_size: int
    workers: int | None
    skip: bool
    shuffle_documents: int | None
    overwrite: bool
    append: bool
    on_ray: bool
    task: tuple[int, int] | None
    progress: bool
    storage_options: Any = dataclasses.field(default=None, repr=False)

    def recorded(self) -> dict[str, Any]:
        """The options that affect the output, except those that the manifest records elsewhere."""
        reading = {name: value for name, value in dataclasses.asdict(self.reading).items() if name not in _PER_INPUT}
        if reading["separator"] is None:
            del reading["separator"]
        if self.special_tokens != "text":  # so that the jobs of 0.1.0, which lack the key, are known again
            reading["special_tokens"] = self.special_tokens
        return {"shard_size": self.shard_size, "shuffle_documents": self.shuffle_documents, **reading}


def check(given: dict[str, Any]) -> Options:
    def optional(name: str, checker: Any, *limits: Any) -> Any:
        return None if given[name] is None else checker(name, given[name], *limits)

    reading, chat = check_reading(given), chat_options.check("chat", given.get("chat"))
    options = Options(
        tokenizer=given["tokenizer"],
        reading=dataclasses.replace(reading, fields=conversations.fields(reading.text_column)) if chat else reading,
        split=given["split"],
        eos=given["eos"],
        bos=given["bos"],
        special_tokens=arguments.choice("special_tokens", given["special_tokens"], SPECIAL_TOKENS),
        chat=chat,
        dtype=optional("dtype", _dtype),
        shard_size=arguments.size("shard_size", given["shard_size"]),
        workers=optional("workers", arguments.integer, 1),
        skip=arguments.choice("on_error", given["on_error"], ON_ERROR) == "skip",
        shuffle_documents=optional("shuffle_documents", arguments.integer, 0, 2**64 - 1),
        overwrite=arguments.boolean("overwrite", given["overwrite"]),
        append=arguments.boolean("append", given["append"]),
        on_ray=optional("executor", arguments.choice, EXECUTORS) == "ray",
        task=optional("task", _task),
        progress=arguments.boolean("progress", given["progress"]),
        storage_options=given.get("storage_options"),
    )
    if options.chat and options.tokenizer is None:
        raise ArgumentError("chat needs a tokenizer to render conversations with. Pass one, or leave chat out.")
    if options.overwrite and options.append:
        raise ArgumentError("overwrite and append cannot be used together. Pass one of them.")
    if options.shuffle_documents is not None and (options.append or options.task):
        other, remedy = (
            ("append", "Pass all inputs and overwrite") if options.append else ("task", "Use executor='ray'")
        )
        raise ArgumentError(f"shuffle_documents needs the whole corpus, so it cannot be used with {other}. {remedy}.")
    return options


def check_reading(given: dict[str, Any]) -> corpus.Reading:
    column, name, encoding = given["text_column"], given["text_format"], given["encoding"]
    if (separator := given["separator"]) is not None:
        if not isinstance(separator, str) or len(separator.strip(base.BLANK).splitlines()) != 1:
            raise ArgumentError(
                f"separator must be the text of one line, such as '<|endoftext|>', not {separator!r}. For blank lines, "
                "pass document_per='paragraph'."
            )
        if given["document_per"] != "file":
            raise ArgumentError("separator and document_per both say where a document ends. Pass one of them.")
    return corpus.Reading(
        None if column is None else _column("text_column", column),
        None if name is None else arguments.choice("text_format", name, corpus.TEXT_FORMATS),
        arguments.choice("document_per", given["document_per"], plain.DOCUMENT_PER),
        None if encoding is None else _encoding("encoding", encoding),
        separator and separator.strip(base.BLANK),
    )


def check_for_iterable(options: Options) -> None:
    if options.split is not None:
        raise ArgumentError("an iterable has no splits. Leave split out, and pass the rows of the one that you want.")
    if options.reading.separator is not None:
        raise ArgumentError(
            "separator splits files into documents, but each item of an iterable is one document already. Leave "
            "separator out, or pass the files' paths."
        )
    if options.task or options.on_ray:
        raise ArgumentError(
            f"an iterable can only be tokenized locally, not with {'task' if options.task else 'executor=ray'}. "
            "Save it to files first."
        )


def _column(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise ArgumentTypeError(f"{name} must be the name of a column, not {value!r}")
    return value


def _dtype(name: str, value: Any) -> str:
    return arguments.choice(name, arguments.integer_dtype(name, value).name, manifest.MAX_ID)


def _encoding(name: str, value: Any) -> str:
    try:
        "a".encode(value)  # refuses codecs such as base64
        return codecs.lookup(value).name.removesuffix("-sig")
    except (LookupError, TypeError, ValueError):
        raise ArgumentError(f"{name} must name a text encoding such as 'cp1252' or 'gbk', not {value!r}") from None


def _task(name: str, value: Any) -> tuple[int, int]:
    numbers = value
    if isinstance(value, str) and (match := re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", value)):
        numbers = tuple(map(int, match.groups()))
    if not isinstance(numbers, tuple | list) or len(numbers) != 2:
        raise ArgumentError(f"{name} must be a part such as '0/8', the first of eight, not {value!r}")
    count = arguments.integer(f"the number of parts in {name}", numbers[1], 1, _MAX_PARTS)
    return arguments.integer(f"{name}, whose {count} parts count from 0,", numbers[0], 0, count - 1), count
