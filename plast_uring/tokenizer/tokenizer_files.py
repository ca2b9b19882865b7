"""From the `tokenizer` argument to a `tokenizer.json`, and to the EOS that is declared beside it."""

import functools
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .. import arguments, charsets
from ..errors import ArgumentError, ArgumentTypeError, DataError, MissingError, trying_to
from .encoders import BYTES_EOS

# In order of authority.
_EOS_KEYS = (
    ("tokenizer_config.json", "eos_token"),
    ("special_tokens_map.json", "eos_token"),
    ("config.json", "eos_token_id"),
    ("generation_config.json", "eos_token_id"),
)


@dataclass(frozen=True)
class TokenizerFiles:
    name: str  # for messages
    definition: bytes | None  # the content of tokenizer.json; None for the built-in tokenizer
    declared_eos: Callable[[], Any]  # a token, an id, a list of ids, or None; it may need the network
    beside: Callable[[str], str | None] = lambda file: None  # the path of another file of the model, if it has that
    wrapper: Any = None  # the object from transformers, which has what those files would
    as_saved: bytes | None = None  # the definition before `declarations` changed it, if it did
    model: str | None = None  # for a manifest, so it has no path


def locate(tokenizer: Any) -> TokenizerFiles:
    if not isinstance(tokenizer, str | os.PathLike):
        return _from_object(tokenizer)
    if tokenizer == "bytes":
        return TokenizerFiles("the bytes tokenizer", None, lambda: BYTES_EOS, model="bytes")
    name = arguments.path("tokenizer", tokenizer)
    looks_local = not isinstance(tokenizer, str) or name.endswith(".json") or name[0] in "./" or name.count("/") > 1
    if not looks_local and not os.path.exists(name):
        path = _from_hub(name, "tokenizer.json")
        if path is None:
            raise MissingError(
                f"the tokenizer {name!r} is neither a local path nor a model with a tokenizer.json on the Hugging Face "
                "Hub or in its cache. Check the name, or pass the path of a tokenizer.json."
            )
        on_hub = functools.cache(functools.partial(_from_hub, name))
        return TokenizerFiles(name, read_file(path), lambda: _declared_eos(on_hub), on_hub, model=name)
    path = os.path.join(name, "tokenizer.json") if os.path.isdir(name) else name

    def beside(file: str) -> str | None:
        return other if os.path.exists(other := os.path.join(os.path.dirname(path), file)) else None

    model = os.path.basename(os.path.abspath(path).removesuffix("/tokenizer.json"))
    return TokenizerFiles(path, read_file(path), lambda: _declared_eos(beside), beside, model=model)


def _from_object(tokenizer: Any) -> TokenizerFiles:
    """Serialise it, so that the caller's object is never changed."""
    if hasattr(tokenizer, "_mergeable_ranks"):
        from . import from_tiktoken

        eos = "<|endoftext|>" if "<|endoftext|>" in tokenizer.special_tokens_set else None
        name = f"the tiktoken encoding {tokenizer.name!r}"
        return TokenizerFiles(name, from_tiktoken.definition(tokenizer), lambda: eos, model=tokenizer.name)
    inner = getattr(tokenizer, "backend_tokenizer", tokenizer)  # transformers wraps one
    if hasattr(inner, "to_str"):
        definition = inner.to_str().encode()
    elif type(inner).__name__ == "CompiledTokenizer":
        (definition,) = inner.__reduce__()[1]
    else:
        raise ArgumentTypeError(
            "tokenizer must be a Hub name, a tokenizer.json or its folder, 'bytes', a tokenizers.Tokenizer, a fast "
            f"tokenizer from transformers or a tiktoken.Encoding, not {type(tokenizer).__name__}"
        )
    name = f"the {type(tokenizer).__name__}"
    source = str(getattr(tokenizer, "name_or_path", "") or type(tokenizer).__name__)
    model = os.path.basename(os.path.abspath(source)) if os.path.exists(source) else source
    eos_token = getattr(tokenizer, "eos_token", None)
    return TokenizerFiles(name, definition, lambda: eos_token, wrapper=tokenizer, model=model)


def read_file(path: str) -> bytes:
    with trying_to(f"read {path}"), open(path, "rb") as file:
        content = file.read()
    try:
        return charsets.decode(content).encode()
    except UnicodeError as error:
        raise DataError(f"{path} is not JSON text ({error}). Download it again, or pass a tokenizer.json.") from None


def read_object(path: str, remedy: str = "Fix it, or download it again") -> dict[str, Any]:
    try:
        return {**json.loads(read_file(path))}
    except (ValueError, TypeError) as error:
        raise DataError(f"{path} is not a JSON object ({error}). {remedy}.") from None


def _from_hub(repo: str, file: str) -> str | None:
    """The cached file, or None if the model has none. A failed download must not pass for that."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    try:
        return hub.hf_hub_download(repo, file)
    except Exception as error:  # the types of network errors depend on the client's version
        absent = isinstance(error, errors.EntryNotFoundError) and (
            not isinstance(error, errors.LocalEntryNotFoundError)
            or hub.constants.HF_HUB_OFFLINE
            or getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404
        )
        if absent or isinstance(error, errors.HFValidationError):
            return None
        raise MissingError(
            f"cannot download {file} of the tokenizer {repo!r} from the Hugging Face Hub ({type(error).__name__}). "
            "Check the name, the network and your login (`hf auth login`), or pass the path of a tokenizer.json."
        ) from error


def _declared_eos(find: Callable[[str], str | None]) -> Any:
    for file, key in _EOS_KEYS:
        if (path := find(file)) is None:
            continue
        value = read_object(path, "Fix it, or pass eos").get(key)
        if isinstance(value, list) and len(value) > 1:
            raise ArgumentError(f"{path} declares several EOS ids, {value}. Pass the one that ends a document as eos.")
        if isinstance(value, list):
            value = value[0] if value else None
        if value is not None:
            return value.get("content") if isinstance(value, dict) else value
    return None
