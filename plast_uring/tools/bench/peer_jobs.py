"""The pretokenize job as datatrove and `datasets` do it, as a program that imports nothing of ours.

Arguments: the peer, a tokenizer.json, a folder of JSON Lines files, an output folder, and the number of processes.
Each side ends a document with id 0, and prints the number of its tokens.
"""

import glob
import os
import sys
from typing import Any

PEERS = ("datatrove", "datasets")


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


if __name__ == "__main__":
    os.environ.update(TOKENIZERS_PARALLELISM="false", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    os.environ.update(HF_DATASETS_DISABLE_PROGRESS_BARS="1", DATATROVE_COLORIZE_LOGS="0")
    job = with_datatrove if sys.argv[1] == "datatrove" else with_datasets
    print(job(sys.argv[2], sys.argv[3], sys.argv[4], int(sys.argv[5])))
