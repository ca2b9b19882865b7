"""`pretokenize`."""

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
    """Tokenize a corpus into shards. Each document becomes `[bos] + ids + [eos]`.

    A job that was stopped goes on from its finished units, and running a finished job again does nothing. Any other
    dataset in `out` is an error unless `overwrite` or `append` is given.

    Args:
        inputs: A file, folder (searched recursively), glob or URL, or a list of them, which keeps its order. Or any
            other iterable of strings or rows, such as a `datasets.Dataset`.
        out: The folder or URL for the dataset.
        tokenizer: A Hub name, a `tokenizer.json` or its folder, a tokenizer object, a `tiktoken.Encoding`, or
            "bytes". With None and an `eos`, `inputs` is an iterable of rows of ids.
        split: Such as "train" or "validation", where a folder or glob has several.
        text_column: By default `text` in any letter case, else the only column with strings. `a.b` is nested.
        text_format: "json", "csv", "unquoted-tsv" or "text", where a file's content and name do not tell.
        document_per: In plain text: "file", "line" or "paragraph".
        separator: In plain text, a line that parts documents, such as "<|endoftext|>".
        encoding: Of text files that are neither UTF-8 nor UTF-16 or UTF-32, such as "cp1252".
        eos: A token or an id; None for no marker; "auto" for the one declared beside the tokenizer.
        bos: Likewise; "auto" gives a BOS if the tokenizer adds one itself.
        special_tokens: Text that spells one stays "text". With "parse" it becomes the token's id.
        chat: True or a `Chat`: each row is a conversation, which gets the ids of the tokenizer's chat template, and a
            mask that keeps the loss to its answers. `text_column` then names a field with the messages.
        dtype: "uint16" or "uint32". By default the narrowest that holds the highest id.
        shard_size: The upper limit of a `.bin`. A longer document gets a shard to itself.
        workers: Processes; by default one for each core that a cgroup allows. The output does not depend on it.
        on_error: "skip" leaves out bad rows, and lists them in `bad_rows.jsonl` in `out`.
        shuffle_documents: A seed, to shuffle whole documents across the corpus.
        overwrite: Replace what is in `out`, once the new dataset is complete.
        append: Add the inputs that the dataset in `out` does not have yet.
        executor: "ray" runs the workers on a Ray cluster, over shared storage.
        task: "I/N" runs part I, from 0, of N. The part that ends last completes the dataset.
        progress: Show a progress bar and a summary on stderr.
        storage_options: For URLs: fsspec's options, or those for each scheme under its name, or a filesystem.

    Returns:
        The dataset. With `task`, None while other parts are unfinished.
    """
    given = locals().copy()
    from . import job, options  # a training run, and each worker, would pay for these imports

    summary = job.run(inputs, out, options.check(given), shows_summary=progress)
    if progress:
        print(summary, file=sys.stderr)
    if is_remote(out):
        return open_dataset(out, storage_options=storage_options)
    return open_dataset(summary.out) if summary.complete else None
