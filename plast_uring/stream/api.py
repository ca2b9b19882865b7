"""`TextStream`, the public class. It finds the files and loads the tokenizer, and producer.py does the rest."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .. import arguments
from ..config import Config, resolve
from ..dataset import OnTheFly
from ..errors import ArgumentTypeError
from ..files import remote


class TextStream(OnTheFly):
    """Text files that a `Loader` tokenizes as it reads them, so that you can train without pretokenizing.

        text = TextStream("corpus/", tokenizer="openai-community/gpt2")
        for inputs, targets in Loader(text, seq_len=2048, batch_size=32):  # never ends
            ...

    Each document gets the tokens that `pretokenize` would give it. The loader has no `len` or `seek`, and each of its
    ranks has a state of its own. docs/streaming-text.md is the full guide.

    Args:
        source: A file, folder (searched recursively), glob or URL, or a list of them.
        tokenizer: A name on the Hugging Face Hub, a `tokenizer.json` or its folder, a tokenizer object, or "bytes".
        split: The split to read, such as "train", if the folder has several.
        text_column: The field with the text. By default it is `text`, or else the only column of strings.
        text_format, document_per, separator, encoding: How the files are parsed, as for `pretokenize`.
        eos, bos: The token or id to put after and before each document. None adds none, and "auto" follows the
            tokenizer.
        special_tokens: What happens to text such as "<|endoftext|>" within a document. "text" encodes it as ordinary
            text, and "parse" gives it the special token's id.
        on_error: What happens at a row that cannot be read. "raise" stops. "skip" leaves the row out, warns once, and
            counts it in the loader's `stats()`.
        scan_options: A `pyarrow.dataset.ParquetFragmentScanOptions`, to tune how Parquet is read. The batches stay the
            same.
        config: Settings for the cache and for downloads: a `Config`, or the path of a TOML file.
        storage_options: For a URL: fsspec's options, such as credentials, or an fsspec filesystem.
    """

    def __init__(
        self,
        source: arguments.PathLike | Sequence[arguments.PathLike],
        *,
        tokenizer: Any,
        split: str | None = None,
        text_column: str | None = None,
        text_format: str | None = None,
        document_per: str = "file",
        separator: str | None = None,
        encoding: str | None = None,
        eos: int | str | None = "auto",
        bos: int | str | None = "auto",
        special_tokens: str = "text",
        on_error: str = "raise",
        scan_options: Any = None,
        config: Config | arguments.PathLike | None = None,
        storage_options: remote.StorageOptions | None = None,
    ) -> None:
        given = locals().copy()
        from ..prepare import options  # a run on token shards would pay for these imports
        from ..text import finding, guesses
        from ..tokenizer import SPECIAL_TOKENS, loading
        from . import files

        if not isinstance(source, str | os.PathLike | list | tuple) and not remote.is_remote(source):
            raise ArgumentTypeError(
                f"source must be a path or a list of paths, not {type(source).__name__}. An iterable cannot be "
                "divided among ranks or resumed: save it to files, or pretokenize it."
            )
        if scan_options is not None and type(scan_options).__name__ != "ParquetFragmentScanOptions":
            raise ArgumentTypeError(
                f"scan_options must be a pyarrow.dataset.ParquetFragmentScanOptions, not {type(scan_options).__name__}"
            )
        skip = arguments.choice("on_error", on_error, options.ON_ERROR) == "skip"
        arguments.choice("special_tokens", special_tokens, SPECIAL_TOKENS)
        reading = options.check_reading(given)
        settings = resolve(config, None)
        paths, passed_over = finding.find(source, os.devnull, storage_options, settings, reading, split)
        passed_over.warn()
        with ThreadPoolExecutor(1) as thread:  # loading a tokenizer and waiting for a server take about as long
            opened = thread.submit(files.Files, paths, reading, scan_options, skip=skip)
            found = loading.find(tokenizer, with_markers=True)
            self._tokenizer = own = loading.load(found, bos, eos, special_tokens, fast=settings.fastokens)
            own.prepare()
            _ = own.fingerprint, own.awkward_xxh3  # made here, so that state_dict stays quick
            if eos == "auto" and special_tokens == "text":
                loading.warn_of_end_of_turn(own)
            self._files = opened.result()
        guesses.warn("the corpus", guesses.count((file.column for file in self._files.examples()), text_column))

    def _producer(self, settings: Any) -> Any:
        from .producer import TextProducer

        return TextProducer(repr(self), self._files, self._tokenizer, settings)

    def __repr__(self) -> str:
        return f"<TextStream of {len(self._files.paths)} file(s)>"
