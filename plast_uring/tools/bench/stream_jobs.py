"""Batches from Parquet text, as we and as `datasets` stream them, as a program of its own.

Arguments: the side (ours, arrow or lists), a tokenizer.json, the number of steps, and the files. It prints the seconds
from naming the files to the last batch. Each side ends a document with id 0, and makes int64 inputs and targets.
"""

import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

SEQ_LEN = 2048
BATCH_SIZE = 32
_Job = Callable[[str, list[str]], Iterator[Any]]


def ours() -> _Job:
    import pyarrow.parquet  # noqa: F401

    import plast_uring as pu

    def batches(tokenizer_path: str, files: list[str]) -> Iterator[Any]:
        text = pu.TextStream(files, tokenizer=tokenizer_path, eos=0, bos=None)
        return iter(pu.Loader(text, seq_len=SEQ_LEN, batch_size=BATCH_SIZE, rank=0, world_size=1))

    return batches


def with_datasets(*, lists: bool) -> _Job:
    """It reads only the text column, and does not shuffle. The usual `map` has lists, and the fastest Arrow."""
    import datasets
    import pyarrow as pa
    from tokenizers import Tokenizer

    def batches(tokenizer_path: str, files: list[str]) -> Iterator[Any]:
        tokenizer, eos = Tokenizer.from_file(tokenizer_path), np.zeros(1, np.int64)
        compiled = tokenizer.compile() if hasattr(tokenizer, "compile") else None

        def encode(texts: list[str]) -> Iterator[Any]:
            if compiled is None:
                return (np.array(e.ids, np.int64) for e in tokenizer.encode_batch_fast(texts, add_special_tokens=False))
            return (np.from_dlpack(e.ids_dlpack) for e in compiled.encode_batch(texts, add_special_tokens=False))

        def pack_lists(texts: list[str]) -> dict[str, Any]:
            encode_batch = tokenizer.encode_batch_fast if compiled is None else compiled.encode_batch
            tokens = []
            for encoding in encode_batch(texts, add_special_tokens=False):
                tokens += encoding.ids
                tokens.append(0)
            return {"ids": [tokens[at : at + SEQ_LEN + 1] for at in range(0, len(tokens) - SEQ_LEN, SEQ_LEN + 1)]}

        def pack(table: Any) -> Any:
            tokens = np.concatenate([part for ids in encode(table["text"].to_pylist()) for part in (ids, eos)])
            rows = tokens[: len(tokens) - len(tokens) % (SEQ_LEN + 1)]
            return pa.table({"ids": pa.FixedSizeListArray.from_arrays(rows, SEQ_LEN + 1)})

        rows = datasets.load_dataset("parquet", data_files=files, split="train", streaming=True, columns=["text"])
        if lists:
            packed = rows.map(pack_lists, batched=True, input_columns="text", remove_columns="text")
        else:
            packed = rows.with_format("arrow").map(pack, batched=True, remove_columns="text")
        while True:
            for batch in packed.iter(BATCH_SIZE, drop_last_batch=True):
                ids = np.array(batch["ids"], np.int64) if lists else batch["ids"].combine_chunks().flatten().to_numpy()
                tokens = ids.reshape(BATCH_SIZE, -1)
                yield tokens[:, :-1].copy(), tokens[:, 1:].copy()

    return batches


if __name__ == "__main__":
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_UPDATE_DOWNLOAD_COUNTS="0")
    job = ours() if sys.argv[1] == "ours" else with_datasets(lists=sys.argv[1] == "lists")
    started = time.perf_counter()
    for inputs, _ in itertools.islice(job(sys.argv[2], sys.argv[4:]), int(sys.argv[3])):
        assert inputs.shape == (BATCH_SIZE, SEQ_LEN)
    print(time.perf_counter() - started)
