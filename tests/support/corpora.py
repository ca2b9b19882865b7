"""A corpus for tests of whole jobs."""

import gzip
import random
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import contents, pretokenize, texts_of, write_jsonl


@pytest.fixture(scope="session")
def mixed(tmp_path_factory):
    """About ten units in four formats, with its `texts`, and the `bytes` that one worker makes of it."""
    rng, folder, out = random.Random(0), tmp_path_factory.mktemp("mixed"), tmp_path_factory.mktemp("clean")
    texts = [f"{i} é\n" + rng.randbytes(rng.randrange(1, 2000)).hex() for i in range(4000)]
    write_jsonl(folder / "1.jsonl", texts[:1200])
    packed = write_jsonl(folder / "2.jsonl.gz", texts[1200:3200])
    packed.write_bytes(gzip.compress(packed.read_bytes(), 1))
    pq.write_table(pa.table({"text": texts[3200:]}), folder / "3.parquet")
    (folder / "4.csv").write_text("text\nlast\n")
    assert texts_of(pretokenize(folder, out, workers=1)) == [*texts, "last"]
    return SimpleNamespace(folder=folder, texts=[*texts, "last"], bytes=contents(out))
