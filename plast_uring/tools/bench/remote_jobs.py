"""The sides of the remote benchmarks. Each runs in a process of its own, away from the proxy, and prints JSON."""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import urllib3

from ... import Config, Loader, open_dataset
from . import s3_server

_BULK_THREADS = 16
_BULK_BYTES = 8 * 2**20


def _clocks() -> Any:
    """The seconds that pass, and those of CPU time in all of this process's threads."""
    return np.array([time.perf_counter(), time.process_time()])


def stream(url: str, endpoint: str, folder: str, verify: bool = True, **options: Any) -> Any:
    """Both clocks for one epoch, from before the dataset is opened."""
    s3_server.filesystem(endpoint).ls(s3_server.BUCKET)  # as on the other sides, the libraries are loaded by then
    started = _clocks()
    options["config"] = Config(verify=verify)
    with Loader(url, seq_len=2048, batch_size=32, storage_options=s3_server.options(endpoint), **options) as loader:
        for _ in loader:
            pass
        return (_clocks() - started).tolist()


def with_s3fs(url: str, endpoint: str, folder: str) -> Any:
    s3_server.filesystem(endpoint).ls(s3_server.BUCKET)
    started = _clocks()
    s3_server.filesystem(endpoint).get(f"{url}/*.bin", f"{folder}/")
    return (_clocks() - started).tolist()


def with_ranges(url: str, endpoint: str, folder: str) -> Any:
    """As the tools for bulk copies work: threads that each fetch a long range, and write it to its place."""
    s3_server.filesystem(endpoint).ls(s3_server.BUCKET)
    started, fs = _clocks(), s3_server.filesystem(endpoint)
    files = [(item["name"], item["size"], fs.url(item["name"])) for item in fs.ls(url, True) if ".bin" in item["name"]]

    def fetch(part: tuple[str, str, int]) -> None:
        name, link, start = part
        content = pool.request("GET", link, headers={"Range": f"bytes={start}-{start + _BULK_BYTES - 1}"}).data
        descriptor = os.open(os.path.join(folder, os.path.basename(name)), os.O_WRONLY | os.O_CREAT)
        os.pwrite(descriptor, content, start)
        os.close(descriptor)

    with urllib3.PoolManager(maxsize=_BULK_THREADS) as pool, ThreadPoolExecutor(_BULK_THREADS) as threads:
        list(threads.map(fetch, [(name, link, at) for name, size, link in files for at in range(0, size, _BULK_BYTES)]))
    return (_clocks() - started).tolist()


def open_ours(url: str, endpoint: str, folder: str) -> float:
    return open_dataset(url, format="raw", dtype="uint16", storage_options={"endpoint": endpoint}).num_tokens


def open_datasets(url: str, endpoint: str, folder: str) -> float:
    import datasets

    files = {"train": url}
    return float(datasets.load_dataset("text", data_files=files, streaming=True, cache_dir=folder)["train"].num_shards)


if __name__ == "__main__":
    job, *places, options = sys.argv[1:]
    print(json.dumps(globals()[job](*places, **json.loads(options))))
