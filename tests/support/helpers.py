import importlib.util
import itertools
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import forking
import numpy as np
import pytest
import xxhash

import plast_uring as pu
from plast_uring.engine.backend import uring_problem
from plast_uring.formats.native import megatron_index

SUPPORT = Path(__file__).parent
TESTS = SUPPORT.parent
FIXTURES = TESTS / "fixtures"
URING_PROBLEM = uring_problem()
needs_uring = pytest.mark.skipif(bool(URING_PROBLEM), reason=str(URING_PROBLEM))


def needs(library):
    """Import an extra. CI names those that its environment has in TEST_EXTRAS, so that none is skipped unseen."""
    if library in os.environ.get("TEST_EXTRAS", "").split():
        return __import__(library)
    return pytest.importorskip(library)


def needs_installed(library):
    """Like `needs`, where only another process uses the extra: it spares this one the import."""
    if not importlib.util.find_spec(library):
        needs(library)


def write_bare(folder, tokens, cuts=()):
    folder.mkdir(exist_ok=True)
    for number, part in enumerate(np.split(tokens, cuts)):
        part.tofile(folder / f"part_{number}.bin")
    return pu.open_dataset(folder, dtype=tokens.dtype, format="raw")


def write_documents(folder, documents, cuts=(), dtype="uint16", eos=None, vocabulary="a"):
    """Our format, with any ids. `cuts` are the numbers of the documents with which shards begin."""
    folder.mkdir()
    shards = []
    for number, (first, stop) in enumerate(itertools.pairwise([0, *cuts, len(documents)])):
        lengths = np.array([len(document) for document in documents[first:stop]], np.int64)
        tokens = np.array(list(itertools.chain(*documents[first:stop])), dtype)
        index, name = b"".join(megatron_index.encode(lengths, tokens.itemsize)), f"shard_{number:05d}"
        tokens.tofile(folder / f"{name}.bin")
        (folder / f"{name}.idx").write_bytes(index)
        sums = {"xxh3": xxhash.xxh3_64_hexdigest(tokens), "index_xxh3": xxhash.xxh3_64_hexdigest(index)}
        shards.append({"name": name, "tokens": len(tokens), "documents": len(lengths), **sums})
    manifest = {"format": "plast_uring", "version": 1, "dtype": dtype, "bos": None, "eos": eos, "job": {}}
    manifest |= {"highest_id": 60_000 if dtype == "uint16" else 200_000, "empty_documents": 0, "shards": shards}
    manifest |= {key: sum(shard[key] for shard in shards) for key in ("tokens", "documents")}
    manifest["tokenizer"] = {"file": None, "sha256": None, "vocabulary_sha256": vocabulary}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return pu.open_dataset(folder)


def counting_documents(lengths, first=1):
    """Documents in which no id occurs twice."""
    return [list(range(a, b)) for a, b in itertools.pairwise(np.cumsum([first, *lengths]).tolist())]


def write_jsonl(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def pretokenize(inputs, out, **options):
    return pu.pretokenize(inputs, out, **{"tokenizer": "bytes", "progress": False, **options})


def texts_of(dataset):
    """The documents of a dataset made with the bytes tokenizer."""
    tokens = dataset.read(0, dataset.num_tokens)
    return [
        part[:-1].astype("u1").tobytes().decode() for part in np.split(tokens, np.flatnonzero(tokens == 256) + 1)[:-1]
    ]


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def id_loader(data, **options):
    return pu.Loader(data, **{"seq_len": 10, "batch_size": 4, "backend": "mmap", "output": ["sample_ids"], **options})


def ids(batches):
    return [batch["sample_ids"].tolist() for batch in batches]


def take(loader, steps):
    """The next batches, over as many loops as that takes."""
    return list(itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), steps))


def python_command(code, *args):
    return [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]


def run_python(code, *args, env=None, forked=False):
    """`forked` is much quicker: forking.py says where it will not do."""
    path = os.pathsep.join(filter(None, [str(SUPPORT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path} | (env or {})
    if forked:
        return forking.run(textwrap.dedent(code), list(map(str, args)), environment)
    return subprocess.run(python_command(code, *args), capture_output=True, text=True, env=environment, timeout=120)


def run_quietly(code, *args, **options):
    done = run_python(code, *args, **options)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def raises(builtin, *parts):
    """Ours and the built-in, with a message that has each of the parts."""

    def check(error):
        assert isinstance(error, pu.PlastError)
        assert [part for part in parts if str(part) not in str(error)] == [], str(error)
        return True

    return pytest.raises(builtin, check=check)
