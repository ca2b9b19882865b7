"""The benchmark's own parts. `make bench-quick` runs every group."""

import itertools

import numpy as np
import pytest
from helpers import URING_PROBLEM, needs

from plast_uring.cli import main
from plast_uring.engine import machine
from plast_uring.tools.bench import beyond_memory, chart, job, loops
from plast_uring.tools.bench.data import write_shards

ROWS = 4 * job.BATCH_SIZE  # in each shard


@pytest.fixture
def shards(tmp_path):
    """Every token of a row is the row's number."""
    for number in range(2):
        rows = np.arange(number * ROWS, (number + 1) * ROWS, dtype=np.uint16)
        rows.repeat(job.SEQ_LEN).tofile(tmp_path / f"{number}.bin")
    return job.shards_in(tmp_path)


@pytest.mark.parametrize("loop", [loops.numpy_gather, loops.fadvise, loops.memmap_views, loops.memmap_copies])
def test_a_baseline_does_the_whole_job(shards, loop):
    rows = np.concatenate(list(itertools.islice(loop(shards), 8)))
    shuffles = loop in (loops.numpy_gather, loops.fadvise)
    assert rows.shape == (2 * ROWS, job.SEQ_LEN) and rows.dtype == (np.int64 if shuffles else np.uint16)
    assert (rows == rows[:, :1]).all() and sorted(rows[:, 0]) == list(range(2 * ROWS))
    assert (rows[:, 0].tolist() != list(range(2 * ROWS))) == shuffles


def test_data_beyond_memory_stays_out_of_the_page_cache(tmp_path, monkeypatch):
    write_shards(tmp_path, ["some text"], 12 * 2**20)
    shards = job.shards_in(tmp_path)
    job.drop_cache(shards)
    if URING_PROBLEM or not machine.direct_alignment(str(shards[0])) or beyond_memory.cached_bytes(shards[0]):
        pytest.skip("needs io_uring, and O_DIRECT on a disk")
    assert not beyond_memory.compare(tmp_path).rows
    monkeypatch.setattr(beyond_memory, "memory_limit", lambda: 2**20)
    assert beyond_memory.compare(tmp_path).rows["page_cache"].ratio > 0.1  # the loader still takes it to fit
    monkeypatch.setattr(machine, "memory_limit", lambda: 2**20)
    assert beyond_memory.compare(tmp_path).rows["page_cache"].ratio < 0.01


def test_the_chart_shows_each_figure(tmp_path):
    needs("matplotlib")
    figure = chart.new_figure()
    chart.draw(figure, {"warm": {"grain": 89.2, "NumPy gather": 1379}, "cold": {"grain": 3.14}}, f"{tmp_path}/a.svg")
    shown = [
        {label.get_text(): text.get_text() for label, text in zip(axes.get_yticklabels(), axes.texts, strict=True)}
        for axes in figure.axes
    ]
    assert shown == [{"grain": "89", "NumPy gather": "1,379"}, {"grain": "3.1"}]
    assert "<svg" in (tmp_path / "a.svg").read_text()


@pytest.mark.parametrize("name", ["chart.txt", "missing/chart.svg"])
def test_a_bad_place_for_the_chart_is_refused_before_the_run(tmp_path, capsys, name):
    assert main(["bench", "--dir", str(tmp_path), "--chart", str(tmp_path / name)]) != 0
    assert "--chart must name" in capsys.readouterr().err
