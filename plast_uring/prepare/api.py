"""`pretokenize`, the public entry point. `options.py` checks its arguments, and `job.py` does the work."""

import sys
from collections.abc import Iterable
from typing import Any

from numpy.typing import DTypeLike

from .. import arguments
from ..dataset import Dataset, open_dataset
from ..files.remote import StorageOptions, is_remote
from ..tokenizer.chat import Chat


def pretokenize(
    inputs: arguments.PathLike | Iterable[Any],
    out: arguments.PathLike,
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
    chat: Chat | bool | None = None,
    dtype: DTypeLike | None = None,
    shard_size: int | str = "2GiB",
    workers: int | None = None,
    on_error: str = "raise",
    shuffle_documents: int | None = None,
    overwrite: bool = False,
    append: bool = False,
    executor: str | None = None,
    task: str | tuple[int, int] | None = None,
    progress: bool = True,
    storage_options: StorageOptions | None = None,
) -> Dataset | Any:  # None only with `task`, which is no reason to make every caller check
    """Tokenize a corpus on all cores, and write the token ids to a folder that `Loader` can train from.

        data = pretokenize("corpus/*.jsonl", "tokens/", tokenizer="openai-community/gpt2")  # rows: {"text": "..."}
        loader = Loader(data, seq_len=2048, batch_size=32)

    Each row of the corpus is one document, and is stored as `[bos] + ids + [eos]` in binary files called shards.

    If the call is interrupted, repeat it: with files as input, it resumes. Repeating a finished call does nothing, for
    files and for a `datasets.Dataset`. Anything else in `out` is an error unless you pass `overwrite` or `append`.
    docs/pretokenizing.md has the details.

    Args:
        inputs: A file, a folder, a glob or a URL, or a list of them. The files may be JSON, Parquet, Arrow, CSV, plain
            text, tar archives and more, compressed or not. Or pass the documents themselves: a `datasets.Dataset`, or
            any iterable of strings or dicts. Strings in a list are paths, so pass a list of texts as `iter(texts)`.
        out: The output folder or URL.
        tokenizer: A model's name on the Hugging Face Hub, a `tokenizer.json` or its folder, a tokenizer object from
            tokenizers, transformers or tiktoken, or "bytes" for one token per byte. Pass None if `inputs` yields rows
            of ids already, and then give `eos` as an id or None.
        split: The split to read, such as "train", if the folder or glob has several.
        text_column: The column that holds the text; "a.b" is a nested one. By default the column named `text`, or
            else the only column of strings.
        text_format: "json", "csv", "unquoted-tsv" or "text", for files whose format is not recognised.
        document_per: What one document is in plain text files: a "file", a "line" or a "paragraph".
        separator: In place of `document_per`: split plain text at lines that hold only this, such as "<|endoftext|>".
        encoding: The encoding of files that are not UTF-8, UTF-16 or UTF-32, such as "cp1252".
        eos: The token to add after each document: its text, its id, or None to add nothing. "auto" uses the one that
            the model's files declare.
        bos: Likewise, before each document. "auto" adds one only if the model's tokenizer does.
        special_tokens: What to do if the text contains a special token, such as "<|endoftext|>". "text" tokenizes it
            as ordinary text. "parse" gives it the special token's id.
        chat: True, or a `Chat`, if each row is a conversation. It is rendered with the tokenizer's chat template, and
            stored with a loss mask that covers the assistant's messages. `text_column` then names the list of messages.
        dtype: How ids are stored: "uint16" or "uint32". By default uint16, if the tokenizer's highest id fits.
        shard_size: The largest size of a shard, in bytes or as a string. A larger document gets a shard to itself.
        workers: The number of processes. By default one for each usable core, as far as memory allows. The output does
            not depend on it.
        on_error: What to do with a row that cannot be parsed or has no valid text. "raise" stops the job. "skip"
            leaves the row out, and lists it in `bad_rows.jsonl` in `out`.
        shuffle_documents: A seed. With one, the documents are stored in random order.
        overwrite: Replace the dataset in `out`. The old one stays until the new one is complete.
        append: Add the inputs that the dataset in `out` does not have yet.
        executor: "ray" runs the workers on a Ray cluster. All machines must see the inputs and `out`.
        task: For a job array: "3/64" runs only part 3 of 64, counted from 0. The last to finish completes the dataset.
        progress: Show a progress bar and a summary on stderr.
        storage_options: Credentials and options for URLs, such as `{"anon": True}`. Also a dict of those for each
            scheme, or an fsspec filesystem.

    Returns:
        The finished `Dataset`. With `task`, it is None as long as other parts are unfinished.
    """
    given = locals().copy()
    from . import job, options  # a training run, and each worker, would pay for these imports

    summary = job.run(inputs, out, options.check(given), shows_summary=progress)
    if progress:
        print(summary, file=sys.stderr)
    if is_remote(out):
        return open_dataset(out, storage_options=storage_options)
    return open_dataset(summary.out) if summary.complete else None
