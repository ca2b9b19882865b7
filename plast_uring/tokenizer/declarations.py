"""What the files beside a `tokenizer.json` add to it, as transformers would: a BOS, added tokens and markers."""

import dataclasses
import re
from typing import Any

import orjson

from ..errors import DataError
from .byte_level import added_token
from .tokenizer_files import TokenizerFiles, read_file, read_object

_MARKER = re.compile(r"<.+>|\[.+\]")  # so not an added token such as a run of spaces, which templates also have


def _config(files: TokenizerFiles) -> dict[str, Any]:
    return read_object(path) if (path := files.beside("tokenizer_config.json")) else {}


def bos(files: TokenizerFiles) -> str | None:
    config = _config(files)
    token = config.get("bos_token") if config.get("add_bos_token") is True else None
    return token.get("content") if isinstance(token, dict) else token


def completed(files: TokenizerFiles, *, with_markers: bool) -> TokenizerFiles:
    """With the added tokens that only `tokenizer_config.json` has. The definition changes only if there are any.

    `with_markers` also makes those added tokens special that the chat template writes, such as `<think>`. Then text
    that spells one stays text.
    """
    config = _config(files)
    template = _template(files, config) if with_markers else ""
    if files.definition is None or not (template or config.get("added_tokens_decoder")):
        return files
    try:
        content = orjson.loads(files.definition)
        added, vocabulary = list(content.get("added_tokens") or ()), content["model"]["vocab"]
        known, ids = {token["content"] for token in added}, {token["id"] for token in added}
    except (ValueError, LookupError, TypeError, AttributeError):
        return files  # the library says what is wrong with it
    for token in _declared_tokens(files, config):
        if token["content"] in known:
            continue
        # The library numbers a new token itself, whatever it is told.
        own = vocabulary.get(token["content"]) if isinstance(vocabulary, dict) else None
        if token["id"] != (max(len(vocabulary) - 1, *ids, 0) + 1 if own is None else own):
            raise DataError(
                f"the tokenizer_config.json of {files.name} gives {token['content']!r} the id {token['id']}, which is "
                "not the next free id in its tokenizer.json. Load the tokenizer with transformers, and pass that "
                "object."
            )
        added.append(token)
        ids.add(token["id"])
    added = [
        t | {"special": True} if _MARKER.fullmatch(t["content"]) and t["content"] in template else t for t in added
    ]
    if added == (content.get("added_tokens") or []):
        return files
    definition = orjson.dumps(content | {"added_tokens": added})
    return dataclasses.replace(files, definition=definition, as_saved=files.definition)


def _declared_tokens(files: TokenizerFiles, config: dict[str, Any]) -> list[dict[str, Any]]:
    try:
        by_id = {int(number): token for number, token in (config.get("added_tokens_decoder") or {}).items()}
        return [
            {key: token.get(key, usual) for key, usual in added_token(token["content"], number, special=False).items()}
            for number, token in sorted(by_id.items())
        ]
    except (ValueError, LookupError, TypeError, AttributeError):
        raise DataError(
            f"the tokenizer_config.json of {files.name} has a damaged added_tokens_decoder. Fix it, or download it "
            "again."
        ) from None


def _template(files: TokenizerFiles, config: dict[str, Any]) -> str:
    """The text of all its chat templates."""
    if templates := getattr(files.wrapper, "chat_template", None) or config.get("chat_template"):
        return str(templates)
    return read_file(path).decode() if (path := files.beside("chat_template.jinja")) else ""
