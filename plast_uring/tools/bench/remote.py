"""Training from a server, with a delay added to each request. The server and the proxy share our cores."""

import contextlib
import functools
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...config import Config
from ...errors import WorkerError
from ...loader import Loader
from . import data, s3_server
from .measure import Comparison, Results, in_turn, median_of
from .proxy import Proxy
from .web_server import WebServer

MAX_BYTES = 2**30  # many times what is fetched ahead
ROWS = (
    "stream_vs_download",
    "stream_cpu",
    "stream_checked",
    "first_batch",
    "four_ranks",
    "listing",
    "listing_vs_datasets",
)
_DELAY_S = 0.02
_SHARDS = 8
_DOWNLOADS = {"with_s3fs": "s3fs get", "with_ranges": "16 threads of ranges"}


def compare(folder: Path, texts: Sequence[str], size: int, rounds: int) -> Results:
    parts = [listings(folder, 32 if size == MAX_BYTES else 2, with_peer=size == MAX_BYTES)]
    if size < MAX_BYTES:
        parts.append(Results({}, ["The S3 rows are left out: they take a full run."]))
    elif (kind := s3_server.installed()) is None:
        parts.append(Results({}, ["The S3 rows are left out: they need s3fs, and SeaweedFS (weed) or moto."]))
    else:
        (folder / "s3").mkdir()
        with s3_server.running(kind, folder / "s3") as port:
            parts.append(first_batch(folder, port, texts))
            # moto reads all of an object for each range, so it gets small ones, and is the limit on both sides.
            parts.append(streaming(folder, port, size if kind != "moto" else size // 16, rounds))
        parts.append(Results({}, [f"The S3 server is {kind}."]))
    return Results({key: row for part in parts for key, row in part.rows.items()}, [n for p in parts for n in p.notes])


def streaming(folder: Path, port: int, size: int, rounds: int) -> Results:
    # A little less, since a round size would leave no part of a turn at the end, and flatter the ranks.
    _write_noise(folder / "remote", size * 15 // 16, _SHARDS)
    url, size = _upload(folder / "remote", port), sum(p.stat().st_size for p in (folder / "remote").glob("*.bin"))
    with Proxy(port, _DELAY_S) as proxy:

        def clocks(job: str, **options: Any) -> Any:
            return _run(job, url, proxy, folder, 1, options)[0]

        sides = {job: functools.partial(clocks, job) for job in ("stream", *_DOWNLOADS)}
        runs = in_turn(sides | {"unchecked": functools.partial(clocks, "stream", verify=False)}, rounds)
        proxy.take()
        for rank in range(4):
            clocks("stream", rank=rank, world_size=4)
        fetched = sum(request.bytes for request in proxy.take())
    rates, cpu = median_of(runs, lambda run: size / 1e6 / run[0]), median_of(runs, lambda run: run[1] * 2**30 / size)
    fastest = max(_DOWNLOADS, key=rates.__getitem__)
    name = _DOWNLOADS[fastest]
    rows = {
        "stream_vs_download": Comparison("S3, empty cache", "MB/s", rates["stream"], name, rates[fastest], 0.7),
        "stream_cpu": Comparison("S3, client's CPU", "s/GiB", cpu["stream"], name, cpu[fastest], 1 / 0.7, True),
        "stream_checked": Comparison("S3, checked", "MB/s", rates["stream"], "unchecked", rates["unchecked"], 0.9),
        "four_ranks": Comparison("S3, 4 ranks and caches", "MB", fetched / 1e6, "the shards", size / 1e6, 1.25, True),
    }
    return Results(rows, [])


def first_batch(folder: Path, port: int, texts: Sequence[str]) -> Results:
    """Shards and rows both end at multiples of 2,048 tokens, as a row that lies in two files must take two requests."""
    counts = []
    for shards in (4, 400):  # of one size in all
        tokens = np.resize(np.frombuffer(texts[0].encode(), np.uint8), 2**18 * 100 // shards).astype(np.uint16)
        data.write_documents(folder / f"first-{shards}", tokens, np.array([len(tokens)]), shards)
        url = _upload(folder / f"first-{shards}", port)
        with Proxy(port, _DELAY_S) as proxy, tempfile.TemporaryDirectory(dir=folder) as cache:
            options: Any = {"storage_options": s3_server.options(proxy.url), "config": Config(cache_dir=cache)}
            with Loader(url, seq_len=2048, batch_size=32, output="tokens", **options) as loader:
                loader.batch_at(0)
            counts.append(len(proxy.take()))
    row = Comparison("first batch, 400 shards", "requests", counts[1], "4 shards", counts[0], 1, True)
    return Results({"first_batch": row}, ["A first batch takes one more request for each row that lies in two shards."])


def listings(folder: Path, processes: int, with_peer: bool) -> Results:
    (repo := folder / "hub" / "bench" / "files").mkdir(parents=True)
    for number in range(1000):  # with a suffix that datasets does not know, it would look into each file
        (repo / f"part-{number}.txt").write_bytes(b"ab" * 32)
    with WebServer(folder / "hub") as server, Proxy(server.server_port, _DELAY_S) as proxy:

        def count(job: str, copies: int) -> int:
            _run(job, "hf://datasets/bench/files/*.txt", proxy, folder, copies, {})
            return sum(request.is_listing for request in proxy.take())

        job, ours = f"Hub, {processes} processes open", count("open_ours", processes)
        rows = {"listing": Comparison(job, "listings", ours, "one process", count("open_ours", 1), 1.1, True)}
        if not with_peer or importlib.util.find_spec("datasets") is None:
            return Results(rows, ["The listings of datasets are left out: that takes the library and a full run."])
        try:
            theirs = count("open_datasets", processes)
        except WorkerError:
            return Results(rows, ["The listings of datasets are left out: it failed on our stand-in for the Hub."])
    return Results(rows | {"listing_vs_datasets": Comparison(job, "listings", ours, "datasets", theirs, 1, True)}, [])


def _write_noise(folder: Path, size: int, shards: int) -> None:
    """Ids that do not compress. SeaweedFS would gzip others, and unpack MiBs for each range that it is asked for."""
    tokens = np.random.default_rng(0).integers(2**16, size=size // shards // 2, dtype=np.uint16)
    data.write_documents(folder, tokens, np.array([len(tokens)]), shards, highest_id=2**16 - 1)


def _upload(folder: Path, port: int) -> str:
    url = f"s3://{s3_server.BUCKET}/{folder.name}"
    s3_server.filesystem(f"http://127.0.0.1:{port}").put(f"{folder}/", url, recursive=True, batch_size=4)
    return url


def _run(job: str, url: str, proxy: Proxy, folder: Path, copies: int, options: dict[str, Any]) -> list[Any]:
    """Copies of a job that start together, and share an empty cache."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch, contextlib.ExitStack() as stack:
        own = {"PLAST_URING_CACHE_DIR": scratch, "HF_HOME": scratch, "HF_ENDPOINT": proxy.url}
        env = os.environ | s3_server.ENVIRONMENT | own | {"HF_UPDATE_DOWNLOAD_COUNTS": "0"}
        command = [sys.executable, "-m", f"{__package__}.remote_jobs", job, url, proxy.url, scratch]
        command.append(json.dumps(options))
        start = functools.partial(subprocess.Popen, command, env=env, stdout=subprocess.PIPE)
        started = [stack.enter_context(start()) for _ in range(copies)]
        printed = [process.communicate()[0] for process in started]
        if any(process.returncode for process in started):
            raise WorkerError(f"the benchmark's job {job} failed. Its messages are above.")
        return list(map(json.loads, printed))
