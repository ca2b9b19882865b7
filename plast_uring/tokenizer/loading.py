"""Making a `Tokenizer`: the one that the user names, or the one that a dataset has."""

import dataclasses
import hashlib
import itertools
import re
import warnings
from importlib import util
from typing import Any

import orjson

from .. import arguments
from ..errors import ArgumentError, DataError, damaged, printable
from ..files import Folder
from ..formats import Layout, native
from ..formats.native import manifest
from . import declarations
from .encoders import Encoder, Form, library_version
from .families import Family, family_of
from .tokenizer import Tokenizer
from .tokenizer_files import TokenizerFiles, locate

_END_OF_TURN = re.compile(r"<\|(im_end|eot|eot_id|end|return)\|>|<\|?end_of_turn(_token)?\|?>|<turn\|>", re.IGNORECASE)
_ENDS_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>", "<eos>", "</s>")


def find(source: Any, *, with_markers: bool = False) -> TokenizerFiles:
    """Find the files of `pretokenize`'s `tokenizer`. For `with_markers`, see `declarations.completed`."""
    return declarations.completed(locate(source), with_markers=with_markers)


def family(definition: bytes | None) -> Family | None:
    """What fastokens needs to know, if it may encode."""
    if definition is None or not util.find_spec("fastokens"):
        return None
    return family_of(orjson.loads(definition), library_version())


def load(
    source: Any,
    bos: int | str | None = None,
    eos: int | str | None = None,
    special_tokens: str = "text",
    *,
    fast: bool = False,
) -> Tokenizer:
    """Load `pretokenize`'s `tokenizer`, or the files that `find` has found. `fast` allows fastokens."""
    files = source if isinstance(source, TokenizerFiles) else find(source)
    tokenizer = Tokenizer(files.definition, special_tokens=special_tokens)
    try:
        vocabulary = tokenizer.vocabulary()
        highest_id = max(vocabulary.values())
    except Exception as error:  # the older API raises plain Exception
        raise DataError(
            f"cannot load {files.name}: {str(error).rstrip('.')}. Check that it is a tokenizer.json. A file saved by "
            "tokenizers 1.0 can only be loaded by that version."
        ) from error
    known = family(files.definition) if fast else None
    if files.definition and not known and orjson.loads(files.definition)["model"].get("dropout"):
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
            "or eos=None (--eos none) to add nothing after each document."
        )
    own_bos = bos = _own_bos(tokenizer.encoder(), vocabulary, files.name) if (is_auto := bos == "auto") else bos
    if is_auto and bos is None:
        bos = declarations.bos(files)
    record = {
        "file": None if files.definition is None else native.TOKENIZER_FILE,
        "sha256": _sha256(files.definition),
        # The same for every version of the library, and for every way to save the tokenizer.
        "vocabulary_sha256": hashlib.sha256(orjson.dumps(vocabulary, option=orjson.OPT_SORT_KEYS)).hexdigest(),
        "name": files.model,
    }
    if files.as_saved or bos != own_bos:
        tokenizer.undeclared = files.as_saved or files.definition, marker("bos", own_bos)
    markers: dict[str, Any] = {"bos": marker("bos", bos), "eos": marker("eos", eos)}
    return dataclasses.replace(tokenizer, record=record, highest_id=highest_id, family=known, **markers)


def for_ids(bos: int | str | None, eos: int | str | None, dtype: str) -> Tokenizer:
    """A stand-in for a tokenizer, for rows of ids. Its `highest_id` is the largest that `dtype` holds."""
    if eos == "auto":
        raise ArgumentError("with tokenizer=None, pass the id that ends a document as eos, or eos=None to add none.")
    limit = manifest.MAX_ID[dtype]
    bos_id, eos_id = (
        None if value in (None, "auto") else arguments.integer(f"{name}, with tokenizer=None,", value, 0, limit)
        for name, value in (("bos", bos), ("eos", eos))
    )
    return Tokenizer(None, dict(manifest.NO_TOKENIZER), limit, bos_id, eos_id, takes_ids=True)


def _sha256(definition: bytes | None) -> str:
    return hashlib.sha256(definition or b"bytes").hexdigest()


def without_declarations(tokenizer: Tokenizer) -> Tokenizer:
    """As release 0.1.0 would have loaded it: by the `tokenizer.json` alone, apart from the EOS."""
    if tokenizer.undeclared is None:
        return tokenizer
    (definition, bos), name = tokenizer.undeclared, tokenizer.record["name"]
    if definition == tokenizer.definition:
        return dataclasses.replace(tokenizer, bos=bos, undeclared=None)
    files = TokenizerFiles(name, definition, lambda: None, model=name)
    return load(files, bos, tokenizer.eos, tokenizer.special_tokens, fast=tokenizer.family is not None)


def as_recorded(tokenizer: Tokenizer, sha256: object, bos: object) -> Tokenizer:
    """The tokenizer with which to go on with work that has recorded this hash of its definition and this BOS."""
    if tokenizer.undeclared is None or (sha256, bos) != (_sha256(tokenizer.undeclared[0]), tokenizer.undeclared[1]):
        return tokenizer
    return without_declarations(tokenizer)


def warn_of_declarations(what: str) -> None:
    warnings.warn(
        f"{printable(what)} was made from tokenizer.json alone, without the BOS or added tokens that "
        "tokenizer_config.json and the chat template declare. To stay consistent, it continues without them. To get "
        "them, start over.",
        RuntimeWarning,
        stacklevel=1,
    )


def warn_of_end_of_turn(tokenizer: Tokenizer) -> None:
    """Warn if the EOS is an instruct model's end of a turn. Call it for plain text with `eos="auto"`."""
    if tokenizer.eos is None or not _END_OF_TURN.fullmatch(token := tokenizer.decode([tokenizer.eos])):
        return
    vocabulary = tokenizer.vocabulary()
    better = next((f", such as eos={name!r}" for name in _ENDS_OF_TEXT if name in vocabulary), "")
    warnings.warn(
        f"each document will end with {token!r}, which this instruct model uses to end a chat turn. Pass the token "
        f"that ended its pretraining documents as eos (--eos){better}, or pass eos={token!r} to keep this one.",
        RuntimeWarning,
        stacklevel=1,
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
    return fitting(given, layout.vocabulary, str(folder))


def fitting(given: Tokenizer, vocabulary_sha256: str | None, place: str) -> Tokenizer:
    """`given`, with or without its declared added tokens, whichever matches the dataset. Raises if neither does."""
    if vocabulary_sha256 not in (None, given.record["vocabulary_sha256"]):
        given = without_declarations(given)
    if vocabulary_sha256 not in (None, given.record["vocabulary_sha256"]):
        raise ArgumentError(f"{place} was made with another tokenizer. Leave tokenizer out to use the dataset's own.")
    return given


def stored_in(folder: Folder, content: manifest.Manifest) -> Tokenizer | None:
    record = content.tokenizer
    if record["file"] is None:
        return Tokenizer(None, record, content.highest_id) if record.get("sha256") == _sha256(None) else None
    file = folder.file(record["file"])
    definition = file.read()
    if hashlib.sha256(definition).hexdigest() != record.get("sha256"):
        raise damaged(file.path, f"its SHA-256 is not the one in {manifest.NAME}")
    return Tokenizer(definition, record, content.highest_id)
