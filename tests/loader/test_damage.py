"""Whatever is damaged, and whenever: every token that comes out is right, or there is an error.

TEST_EFFORT=20 runs 2,000 seeds.
"""

import collections
import contextlib
import itertools
import os
import random
import shutil
from pathlib import Path

import masked
import numpy as np
import pytest
from effort import EFFORT, cases
from helpers import URING_PROBLEM

import plast_uring as pu
from plast_uring.tools.bench.web_server import WebServer
from plast_uring.tools.convert import convert

SEEDS = cases(100, quick=45)
SEQ_LEN, BATCH_SIZE, SHARD_TOKENS, SHARDS = 300, 2, 4100, 3
BACKENDS = {
    "uring": {"backend": "uring", "direct": False},
    "direct": {"backend": "uring", "direct": True},
    "auto": {"backend": "auto"},
    "mmap": {"backend": "mmap"},
}
PATHS = [*([] if URING_PROBLEM else ["uring", "direct", "auto"]), "mmap", "views", "remote", "cache"]
PATHS += ["read", "document", "convert"]


def version(seed):
    """Documents that fill each shard exactly, so all shards of all versions have the same sizes. No id is 0."""
    rng, documents = np.random.default_rng(seed), []
    for _ in range(SHARDS):
        cuts = np.sort(rng.choice(np.arange(1, SHARD_TOKENS), 99, replace=False))
        documents += np.split(rng.integers(1, 60_000, SHARD_TOKENS), cuts)
    return documents


DOCUMENTS = version(0)
TOKENS = np.concatenate(DOCUMENTS)
POSITIONS = np.concatenate([np.arange(len(document)) for document in DOCUMENTS])


def overwrite(path, content):
    """As a fault of a disk would: the time of modification stays."""
    before = path.stat()
    with path.open("r+b") as file:
        file.write(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def flip_a_bit(rng, path, _):
    content = bytearray(path.read_bytes())
    content[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
    overwrite(path, content)


def zero_a_page(rng, path, _):
    content = np.fromfile(path, np.uint8)
    content[rng.randrange(len(content)) // 4096 * 4096 :][:4096] = 0
    overwrite(path, content.data)


def copy_half(rng, path, _):
    content = np.fromfile(path, np.uint8)
    content[rng.randrange(len(content)) :] = 0
    overwrite(path, content.data)


def swap(rng, path, _):
    """With a file of the same size, if there is one. A shard may take its checksums along."""
    twin = rng.choice([own for own in sorted(path.parent.iterdir()) if own.stat().st_size == path.stat().st_size])
    for suffix in {path.suffix, rng.choice([path.suffix, ".crc"])} if path.stem.startswith("shard") else [None]:
        one, other = (own.with_suffix(suffix) if suffix else own for own in (path, twin))
        contents = one.read_bytes(), other.read_bytes()
        overwrite(one, contents[1]), overwrite(other, contents[0])


def unpack_another_version(rng, path, other):
    """Over one file or over all shards, in place or as new files."""
    if not (other / path.name).exists() or path.name == "manifest.json":
        return flip_a_bit(rng, path, other)
    in_place = rng.random() < 0.5
    for own in rng.choice([[path], sorted(path.parent.glob("shard_*"))]):
        if not in_place:
            own.unlink()
            own.touch()
        overwrite(own, (other / own.name).read_bytes())


DAMAGES = [flip_a_bit, zero_a_page, copy_half, swap, unpack_another_version]


def batches_are_right(rng, data, config, path):
    options = {"output": ["tokens", "sample_ids"], "dtype": "stored", "repeat": True, "config": config}
    if path == "views":
        options |= {"output": "tokens", "shuffle": False, "copy": False}
    else:
        options |= {"shuffle": rng.choice([False, "full", "block"]), "seed": rng.randrange(100)}
        options["output"] = ["input_ids", "sample_ids", *rng.choice([[], ["position_ids"]])]
    with pu.Loader(data, seq_len=SEQ_LEN, batch_size=BATCH_SIZE, **options) as loader:
        steps = len(TOKENS) // (SEQ_LEN * BATCH_SIZE)
        for step in range(2 * steps):
            if step == steps or path == "views":  # a view is checked when it is made, and not when it is used
                loader.seek((step + 1) % steps)  # drops what was read ahead
                loader.seek(step % steps)
            before = loader.state_dict()
            try:
                batch = next(iter(loader))
            except pu.PlastError:
                assert loader.state_dict() == before
                raise
            if path == "views":
                yield np.array_equal(batch.ravel(), TOKENS[step % steps * batch.size :][: batch.size])
                continue
            at = batch["sample_ids"][:, None] * SEQ_LEN + np.arange(SEQ_LEN)
            positions = np.minimum(POSITIONS[at], np.arange(SEQ_LEN))
            yield (batch["input_ids"] == TOKENS[at]).all() and (batch.get("position_ids", positions) == positions).all()


def answers_are_right(rng, place, config, path, scratch):
    """One for each thing that is handed out. The first comes before any is."""
    yield True
    data = pu.open_dataset(place, config=config)
    yield True
    if path == "read":
        for start in rng.sample(range(0, len(TOKENS), 333), 37):
            stop = min(start + rng.randrange(333, 900), len(TOKENS))
            yield np.array_equal(data.read(start, stop), TOKENS[start:stop])
    elif path == "document":
        for number in rng.sample(range(len(DOCUMENTS)), 60):
            yield np.array_equal(data.document(number), DOCUMENTS[number])
    elif path == "convert":
        convert(data, scratch / "converted", "plast_uring", overwrite=True, shard_size=None)
        tokens = np.fromfile(scratch / "converted/shard_00000.bin", "u2")
        lengths = np.fromfile(scratch / "converted/shard_00000.idx", "i4", len(DOCUMENTS), offset=34)
        yield np.array_equal(tokens, TOKENS) and lengths.tolist() == [*map(len, DOCUMENTS)]
    else:
        yield from batches_are_right(rng, data, config, path)


def outcome(seed, root, server, verify):
    rng, path = random.Random(seed), PATHS[seed % len(PATHS)]
    folder, cache = root / "data", root / "cache"
    for old in (folder, cache):
        shutil.rmtree(old, ignore_errors=True)
    shutil.copytree(root / "good", folder)
    reading = BACKENDS.get(path) or BACKENDS["mmap" if URING_PROBLEM or path == "views" else rng.choice([*BACKENDS])]
    config = pu.Config(verify=verify, cache_dir=cache, ring_size=4096, fetch_size=4096, **reading)
    url, server.etags = f"http://127.0.0.1:{server.server_port}", rng.random() < 0.2  # they change with any write
    is_remote = path in ("remote", "cache")
    how = rng.choice(["loader", "loader", "read", "document"]) if is_remote else path
    answers = answers_are_right(rng, f"{url}/data" if is_remote else folder, config, how, root)
    when = rng.choice([1, 2] if path == "convert" else [1, 2, rng.randrange(3, 30)])
    with contextlib.closing(answers):
        if path == "cache" and when < 3:  # an earlier run has filled it
            assert all(answers_are_right(random.Random(seed), f"{url}/data", config, how, root))
        assert all(itertools.islice(answers, when))
        files = sorted(cache.glob("*/" + "?" * 32 + ".*") if path == "cache" else folder.iterdir())
        with contextlib.suppress(FileNotFoundError):  # a draft in the cache may be gone by now
            files = [file for file in files if file.suffix != ".part"]
            rng.choice(DAMAGES[:3] if path == "cache" and rng.random() < 0.5 else DAMAGES)(
                rng, rng.choice(files), root / "other"
            )
        try:
            return path, "right" if all(answers) else "wrong"
        except pu.PlastError:
            return path, "raised"


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    root = Path(tmp_path_factory.mktemp("damage"))
    for name, seed in (("good", 0), ("other", 1)):
        masked.write_native(root / name, version(seed), None, shard_size=2 * SHARD_TOKENS)
    with WebServer(root) as server:
        yield lambda seed, verify: outcome(seed, root, server, verify)


@pytest.mark.timeout(180 * EFFORT)
def test_every_answer_is_right_or_an_error(outcomes):
    found = {seed: outcomes(seed, "auto") for seed in range(SEEDS)}
    counts = collections.Counter(found.values())
    print(dict(sorted(counts.items())))
    assert [seed for seed, (_, result) in found.items() if result == "wrong"] == []
    assert counts["cache", "raised"] == 0, "what the cache has wrong is fetched again"
    assert all(counts[path, "raised"] for path in PATHS if path != "cache")


@pytest.mark.parametrize("path", PATHS)
def test_the_same_fails_without_checksums(outcomes, path):
    """Also for `convert`, which compares the hash of each `.bin` in any case, but not that of an `.idx`."""
    seeds = range(PATHS.index(path), 2000, len(PATHS))
    assert any(outcomes(seed, False) == (path, "wrong") for seed in seeds)
