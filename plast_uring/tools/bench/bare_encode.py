"""The tokenizing baseline, as a program: `encode_batch` on texts that need no parsing, with the ids thrown away.

Arguments: a tokenizer.json, a marshalled list of texts, how often to encode them, and the number of threads.
It imports nothing of ours, so that its start-up is the library's alone.
"""

import marshal
import os
import sys

_BATCH_CHARS_PER_THREAD = 4 * 2**20


def main(tokenizer_path: str, texts_path: str, copies: int, threads: int) -> None:
    os.environ["RAYON_NUM_THREADS"] = str(threads)
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(tokenizer_path)
    if hasattr(tokenizer, "compile"):
        tokenizers.set_max_threads(threads)
        encode, options = tokenizer.compile().encode_batch, {"encode_special_tokens": True}
    else:
        encode, options = tokenizer.encode_batch_fast, {}
    with open(texts_path, "rb") as file:
        texts = marshal.loads(file.read())
    step = max(1, _BATCH_CHARS_PER_THREAD * threads * len(texts) // max(1, sum(map(len, texts))))
    for _ in range(copies):
        for start in range(0, len(texts), step):
            encode(texts[start : start + step], add_special_tokens=False, **options)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
