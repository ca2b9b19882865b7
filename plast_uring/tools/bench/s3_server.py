"""A real S3 server on loopback, which takes any credentials: SeaweedFS, or moto's."""

import contextlib
import importlib.util
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...errors import WorkerError

BUCKET = "bucket"
ENVIRONMENT = {  # for clients, so that none looks anywhere else
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_DEFAULT_REGION": "us-east-1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
    "HF_HUB_DISABLE_XET": "1",
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}
_START_S = 90


def installed() -> str | None:
    """The faster of the two."""
    if importlib.util.find_spec("s3fs") is None:
        return None
    return "SeaweedFS" if shutil.which("weed") else "moto" if importlib.util.find_spec("moto") else None


def options(url: str) -> dict[str, Any]:
    """The `storage_options` that lead to a server, or to its proxy."""
    return {"endpoint_url": url, "key": "dummy", "secret": "dummy"}


def filesystem(url: str) -> Any:
    import fsspec

    return fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False, **options(url))


@contextlib.contextmanager
def running(kind: str, folder: Path) -> Iterator[int]:
    """Its port. It has one empty bucket."""
    port, *others = _free_ports(8)
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    if kind == "SeaweedFS":
        names = [f"{part}.port{grpc}" for part in ("s3", "master", "volume", "filer") for grpc in ("", ".grpc")]
        command = ["weed", "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"]
        command += ["-s3.ip.bind=127.0.0.1", "-master.telemetry=false", "-volume.max=0", "-s3.port.iceberg=0"]
        command += ["-master.volumeSizeLimitMB=512", *map("-{}={}".format, names, [port, *others])]
    quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd=folder, env=os.environ | ENVIRONMENT, **quiet) as process:
        try:
            deadline = time.monotonic() + _START_S
            while not _answers(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise WorkerError(f"{kind} did not start. Run `{' '.join(command)}` to see why.")
                time.sleep(0.05)
            filesystem(f"http://127.0.0.1:{port}").call_s3("create_bucket", Bucket=BUCKET)
            yield port
        finally:
            process.kill()


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _answers(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
