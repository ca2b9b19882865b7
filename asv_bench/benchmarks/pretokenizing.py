from plast_uring.tools.bench.measure import Results

from . import common


class Pretokenize(common._Comparisons):
    params = (
        (
            "pretokenize",
            "pretokenize_parquet",
            "pretokenize_zstd",
            "pretokenize_memory",
            "pretokenize_memory_limit",
            "pretokenize_vs_reference",
            "pretokenize_vs_fastokens",
            "pretokenize_vs_gigatoken",
            "pretokenize_vs_datatrove",
            "pretokenize_vs_datasets",
        ),
    )

    def setup_cache(self) -> Results:
        return common.measure("pretokenize")


class Chat(common._Comparisons):
    params = (("chat_vs_trl",),)

    def setup_cache(self) -> Results:
        return common.measure("chat")
