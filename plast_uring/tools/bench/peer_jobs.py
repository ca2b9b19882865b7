"""The pretokenize job as other tools do it, as a program that imports nothing of ours.

Arguments: the peer, a tokenizer.json, the JSON Lines, an output folder, and the number of processes. The slow peers
take a folder of files, and the fast ones a file. Each ends a document with id 0, and prints the number of its tokens.
"""

import glob
import os
import sys
from typing import Any

SLOW_PEERS = ("datatrove", "datasets")  # which encode with tokenizers
FAST_PEERS = ("fastokens", "gigatoken")


def with_datatrove(tokenizer_path: str, corpus: str, out: str, processes: int) -> int:
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer
    from tokenizers import Tokenizer

    eos = Tokenizer.from_file(tokenizer_path).id_to_token(0)
    # The batches of the other peer, and no shuffle, since we do not shuffle either.
    step = DocumentTokenizer(out, tokenizer_path, eos_token=eos, shuffle_documents=False, batch_size=100)
    LocalPipelineExecutor([JsonlReader(corpus), step], processes, processes, f"{out}/logs", start_method="fork").run()
    return sum(map(os.path.getsize, glob.glob(f"{glob.escape(out)}/*.ds"))) // int(step.token_size)


def with_datasets(tokenizer_path: str, corpus: str, out: str, processes: int) -> int:
    import datasets
    import pyarrow.compute as pc
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(tokenizer_path)

    def encode(texts: list[str]) -> dict[str, Any]:
        return {"input_ids": [[*e.ids, 0] for e in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]}

    # Not `load_dataset`, which reports to the Hub.
    rows = datasets.Dataset.from_json(sorted(glob.glob(f"{glob.escape(corpus)}/*")), cache_dir=out)
    options = {"batch_size": 100, "input_columns": "text", "remove_columns": "text", "new_fingerprint": "tokens"}
    tokens = rows.map(encode, batched=True, num_proc=processes, **options)
    return int(pc.sum(pc.list_value_length(tokens.data.column("input_ids"))).as_py())


def with_fastokens(tokenizer_path: str, corpus: str, out: str, processes: int) -> int:
    """A plain pool, in which each process writes the tokens of its part of the file."""
    import multiprocessing

    os.makedirs(out)
    os.environ.update(FASTOKENS_BPE_THREADS="1", RAYON_NUM_THREADS="1")
    cuts = [os.path.getsize(corpus) * number // processes for number in range(processes + 1)]
    parts = [(tokenizer_path, corpus, f"{out}/{number}.bin", *cuts[number : number + 2]) for number in range(processes)]
    with multiprocessing.get_context("fork").Pool(processes) as pool:
        return sum(pool.starmap(_encode_part, parts))


def _encode_part(tokenizer_path: str, corpus: str, path: str, start: int, stop: int) -> int:
    import fastokens
    import numpy as np
    import orjson

    tokenizer, count = fastokens.Tokenizer.from_file(tokenizer_path), 0
    dtype = np.uint16 if tokenizer.vocab_size <= 2**16 else np.uint32
    with open(corpus, "rb", buffering=2**20) as lines, open(path, "wb") as out:
        if start:
            lines.seek(start - 1)
            lines.readline()
        while (left := stop - lines.tell()) > 0:
            texts = [orjson.loads(line)["text"] for line in lines.readlines(max(1, min(2**20, left - 1)))]
            ids, offsets = tokenizer.encode_batch_flat(texts, False, True)
            tokens = np.insert(np.frombuffer(ids, np.uint32).astype(dtype), np.frombuffer(offsets, np.int64)[1:], 0)
            count += out.write(tokens.data) // tokens.itemsize
    return count


def with_gigatoken(tokenizer_path: str, corpus: str, out: str, processes: int) -> int:
    """Its own job for files. It holds all ids in memory, writes nothing, and parses special tokens."""
    os.environ["RAYON_NUM_THREADS"] = str(processes)
    import awkward
    import gigatoken

    rows = gigatoken.Tokenizer(tokenizer_path).encode_files(gigatoken.JsonlFileSource([corpus]))
    return int(awkward.sum(awkward.num(rows))) + len(rows)


if __name__ == "__main__":
    os.environ.update(TOKENIZERS_PARALLELISM="false", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    os.environ.update(HF_DATASETS_DISABLE_PROGRESS_BARS="1", DATATROVE_COLORIZE_LOGS="0")
    job = globals()[f"with_{sys.argv[1]}"]
    print(job(sys.argv[2], sys.argv[3], sys.argv[4], int(sys.argv[5])))
