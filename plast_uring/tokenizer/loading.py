"""Making a `Tokenizer`: the one that the user names, or the one that a dataset has."""

import dataclasses
import hashlib
import itertools
from typing import Any

import orjson

from .. import arguments
from ..errors import ArgumentError, DataError, damaged
from ..files import Folder
from ..formats import Layout, native
from ..formats.native import manifest
from .encoders import Encoder, Form
from .tokenizer import Tokenizer
from .tokenizer_files import TokenizerFiles, locate

_BYTES_SHA256 = hashlib.sha256(b"bytes").hexdigest()


def load(
    source: Any, bos: int | str | None = None, eos: int | str | None = None, special_tokens: str = "text"
) -> Tokenizer:
    """From whatever `pretokenize` takes, or from what `locate` has made of that."""
    files = source if isinstance(source, TokenizerFiles) else locate(source)
    tokenizer = Tokenizer(files.definition, special_tokens=special_tokens)
    try:
        vocabulary = tokenizer.encoder().vocabulary()
        highest_id = max(vocabulary.values())
    except Exception as error:  # the older API raises plain Exception
        raise DataError(
            f"cannot load {files.name}: {str(error).rstrip('.')}. It must be a tokenizer.json, and one that "
            "tokenizers 1.0 has saved needs that version."
        ) from error
    if files.definition and orjson.loads(files.definition)["model"].get("dropout"):
        raise ArgumentError(f"{files.name} has BPE dropout, so its ids would be random. Set dropout to null in it.")

    def marker(name: str, value: Any) -> int | None:
        if isinstance(value, str) and value not in vocabulary:
            raise ArgumentError(f"{files.name} has no token {value!r}. Pass one of its tokens, or an id, as {name}.")
        if isinstance(value, str):
            return vocabulary[value]
        return None if value is None else arguments.integer(f"{name} for {files.name}", value, 0, highest_id)

    if eos == "auto" and (eos := files.declared_eos()) is None:
        raise ArgumentError(
            f"{files.name} does not declare an EOS token. Pass the token or its id as eos (--eos), "
            "or eos=None (--eos none) for documents with no end marker."
        )
    if bos == "auto":
        bos = _own_bos(tokenizer.encoder(), vocabulary, files.name)
    record = {
        "file": None if files.definition is None else native.TOKENIZER_FILE,
        "sha256": hashlib.sha256(files.definition or b"bytes").hexdigest(),
        # The same for every version of the library, and for every way to save the tokenizer.
        "vocabulary_sha256": hashlib.sha256(orjson.dumps(vocabulary, option=orjson.OPT_SORT_KEYS)).hexdigest(),
    }
    return dataclasses.replace(
        tokenizer, record=record, highest_id=highest_id, bos=marker("bos", bos), eos=marker("eos", eos)
    )


def _own_bos(encoder: Encoder, vocabulary: dict[str, int], name: str) -> int | None:
    """The id that the tokenizer itself puts before a text, if any."""
    for text in itertools.chain("a", itertools.islice(vocabulary, 100)):  # a small one may have no way to spell "a"
        try:
            plain, marked = encoder.encode([text], Form())[0].tolist(), encoder.with_own_markers(text)
        except Exception:
            continue
        starts = [i for i in range(len(marked)) if plain and marked[i : i + len(plain)] == plain]
        if starts in ([0], [1]):
            return marked[0] if starts == [1] else None
    raise ArgumentError(f"cannot tell which BOS {name} adds. Pass the token or its id as bos, or bos=None for none.")


def of_dataset(layout: Layout, given: Tokenizer | None = None) -> Tokenizer | None:
    """`given`, unless the dataset is known to have another. Without it, the dataset's own, if it has one."""
    folder = layout.shards[0].file.folder
    if given is None:
        return stored_in(folder, manifest.read(folder)) if layout.format == native.NAME else None
    if layout.vocabulary not in (None, given.record["vocabulary_sha256"]):
        raise ArgumentError(f"{folder} was made with another tokenizer. Leave tokenizer out: its own is used.")
    return given


def stored_in(folder: Folder, content: manifest.Manifest) -> Tokenizer | None:
    record = content.tokenizer
    if record["file"] is None:
        return Tokenizer(None, record, content.highest_id) if record.get("sha256") == _BYTES_SHA256 else None
    file = folder.file(record["file"])
    definition = file.read()
    if hashlib.sha256(definition).hexdigest() != record.get("sha256"):
        raise damaged(file.path, f"its SHA-256 is not the one in {manifest.NAME}")
    return Tokenizer(definition, record, content.highest_id)
