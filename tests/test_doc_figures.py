"""The diagrams in the manual show what a loader really does."""

import re

import numpy as np
import pytest
from helpers import TESTS

import plast_uring as pu


def drawn(page, label):
    """What follows a label at the start of a line of a diagram."""
    (line,) = re.findall(rf"^{label}  +(.*)", (TESTS.parent / "docs" / page).read_text(), re.MULTILINE)
    return line


def numbers(text):
    return [int(number) for number in re.findall(r"\d+", text)]


def order_of_20_samples(folder, **arguments):
    np.arange(20 * 4, dtype=np.uint16).tofile(folder / "tokens.bin")
    data = pu.open_dataset(folder / "tokens.bin", format="raw", dtype="uint16")
    with pu.Loader(data, seq_len=4, batch_size=2, output=["sample_ids"], backend="mmap", **arguments) as loader:
        return np.array([batch["sample_ids"] for batch in loader])


def test_block_shuffle(tmp_path):
    lanes = order_of_20_samples(tmp_path, shuffle="block", block_samples=4).T.tolist()
    assert lanes == [numbers(drawn("loading.md", f"lane {lane}").rpartition("]")[0]) for lane in (0, 1)]


def test_ranks(tmp_path):
    shown = np.reshape(numbers(drawn("loading.md", "samples")), (3, 2, 2))
    for rank in (0, 1):
        assert order_of_20_samples(tmp_path, rank=rank, world_size=2)[:3].tolist() == shown[:, rank].tolist()


@pytest.mark.parametrize("packing", ["concat", "best_fit", "pad"])
def test_packing(tmp_path, packing):
    documents = iter(drawn("packing.md", "documents").split())
    data = pu.pretokenize(documents, tmp_path / "tokens", tokenizer="bytes", eos=None)
    every_token = {"shuffle": False, "drop_last": False, "order": 2, "output": ["input_ids", "labels"]}
    with pu.Loader(
        data, seq_len=8, batch_size=1, packing=packing, pad_id=ord("."), backend="mmap", **every_token
    ) as loader:
        rows = [bytes(batch["input_ids"][0].tolist()).decode() for batch in loader]
    assert sorted(rows) == sorted(drawn("packing.md", packing).split())
