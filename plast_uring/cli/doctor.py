"""Check io_uring, O_DIRECT, the GPU and the tokenizer libraries on this machine, and say how to fix what fails."""

import argparse
import json
import os
import platform
import resource
import tempfile
from importlib import metadata
from typing import NamedTuple

from .. import arguments
from ..config import Config
from ..deliver import cuda
from ..engine.backend import uring_problem
from ..engine.machine import direct_alignment
from ..errors import PlastError, printable, trying_to
from ..tokenizer import encoders, families


class Finding(NamedTuple):
    ok: bool
    detail: str


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", nargs="?", default=".", metavar="PATH", help="a folder on the disk to test (default: .)"
    )


def run(args: argparse.Namespace) -> None:
    findings = {
        "io_uring": _uring(),
        "O_DIRECT": _direct(arguments.path("PATH", args.path)),
        "memlock": _memlock(),
        "CuPy": _cupy(),
        "tokenizers": _tokenizers(),
        "fastokens": _fastokens(),
        "config": _config(),
    }
    if args.json:
        print(json.dumps({name: finding._asdict() for name, finding in findings.items()}))
        return
    for name, (ok, detail) in findings.items():
        print(f"{name:<12}{'ok' if ok else 'no':<4}{printable(detail)}")


def _uring() -> Finding:
    if os.environ.get("PLAST_URING_BACKEND") == "mmap":  # some seccomp filters kill a process that tries
        return Finding(False, "not tried, because PLAST_URING_BACKEND is mmap")
    if problem := uring_problem():
        return Finding(False, f"{problem}. Until then the mmap backend gives the same batches.")
    return Finding(True, f"a real read worked on Linux {platform.release()}")


def _direct(path: str) -> Finding:
    with trying_to(f"open {path}"):
        files = [entry.path for entry in os.scandir(path) if entry.is_file()] if os.path.isdir(path) else [path]
        readable = [file for file in files if os.stat(file).st_size and os.access(file, os.R_OK)]
    if readable:
        alignment = direct_alignment(readable[0])
    else:
        try:
            with tempfile.NamedTemporaryFile(dir=path, buffering=0) as file:
                file.write(bytes(4096))
                alignment = direct_alignment(file.name)
        except OSError:
            return Finding(False, f"not tried, because {path} has no file to read. Name a shard, or its folder.")
    if alignment is None:
        return Finding(False, f"refused in {path}, so reads there use the page cache. ext4 and XFS allow it.")
    return Finding(True, f"a real read worked in {path}, with an alignment of {alignment} bytes")


def _memlock() -> Finding:
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit == resource.RLIM_INFINITY:
        return Finding(True, "unlimited")
    if limit >= 2**20:
        return Finding(True, f"{limit >> 10} KiB, which is enough")
    return Finding(
        False,
        f"{limit >> 10} KiB. Some kernels count io_uring's queue against this limit. A loader then uses a smaller "
        "queue, or mmap. Raise it with `ulimit -l 8192`, or Docker's --ulimit memlock=-1.",
    )


def _cupy() -> Finding:
    if problem := cuda.gpu_problem():
        return Finding(False, f"{problem} Batches on the CPU do not need it.")
    cupy = cuda.load_cupy()
    return Finding(True, f"{cupy.__version__}, with NVRTC and {cupy.cuda.runtime.getDeviceCount()} GPU(s)")


def _tokenizers() -> Finding:
    try:
        version = metadata.version("tokenizers")
    except metadata.PackageNotFoundError:
        return Finding(False, "not installed: pip install 'tokenizers>=1'")
    if version.startswith("0."):
        return Finding(
            True, f"{version}, which is many times slower than 1.0 for tokenizers that fastokens does not support"
        )
    return Finding(True, version)


def _fastokens() -> Finding:
    try:
        version = metadata.version("fastokens")
        if encoders.library_version() < families.OLDEST_REFERENCE:
            oldest = ".".join(map(str, families.OLDEST_REFERENCE))
            return Finding(False, f"not used, as tokenizers is too old: pip install 'tokenizers>={oldest},<1'")
        if not Config().fastokens:
            return Finding(False, "turned off by PLAST_URING_FASTOKENS or the config file, so tokenizers is used")
    except (ImportError, PlastError) as error:
        return Finding(False, f"not available, so tokenizers is used: {error}")
    return Finding(True, f"{version}, which is used for GPT-2, Llama, Qwen, DeepSeek, Mistral and others")


def _config() -> Finding:
    try:
        return Finding(True, ", ".join(f"{name}={value}" for name, value in vars(Config()).items()))
    except PlastError as error:
        return Finding(False, str(error))
