"""Preparing conversations as TRL's `SFTTrainer` does it, as a program that imports nothing of ours.

Arguments: a tokenizer's folder, a JSON Lines file, a folder to work in, the row's length and the number of processes.
It prints the seconds, the tokens and those that are trained on. Imports, the model and reading the file are not timed.
"""

import os
import sys
import time


def prepare(tokenizer_folder: str, corpus: str, work: str, seq_len: int, processes: int) -> tuple[float, int, int]:
    import datasets
    import pyarrow.compute as pc
    import transformers
    from trl import SFTConfig, SFTTrainer

    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_folder)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes))
    rows = datasets.Dataset.from_json(corpus, cache_dir=work)  # not `load_dataset`, which reports to the Hub
    job = {"max_length": seq_len, "packing": True, "assistant_only_loss": True, "dataset_num_proc": processes}
    settings = SFTConfig(work, use_cpu=True, bf16=False, report_to="none", **job)
    started = time.perf_counter()
    trainer = SFTTrainer(model, settings, train_dataset=rows, processing_class=tokenizer)
    seconds = time.perf_counter() - started
    labels = pc.list_flatten(trainer.train_dataset.data.column("labels"))
    return seconds, len(labels), pc.sum(pc.not_equal(labels, -100)).as_py()


if __name__ == "__main__":
    os.environ.update(TOKENIZERS_PARALLELISM="false", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    os.environ.update(HF_DATASETS_DISABLE_PROGRESS_BARS="1")
    print(*prepare(sys.argv[1], sys.argv[2], sys.argv[3], int(sys.argv[4]), int(sys.argv[5])))
