"""Files, and jobs for an engine with the bytes that they must give."""

import mmap

import numpy as np

from plast_uring.engine import Files

SIZES = (1, 511, 4096, 70_001, 3_000_000)
UNTOUCHED = 0xA5


def write_files(folder):
    generator = np.random.default_rng(0)
    data = [generator.integers(0, 256, size, np.uint8) for size in SIZES]
    paths = [folder / f"{number}.bin" for number in range(len(data))]
    for path, content in zip(paths, data, strict=True):
        content.tofile(path)
    return Files((str(p), p.stat().st_size, p.stat().st_mtime_ns, p.stat().st_ctime_ns) for p in paths), data


def page_aligned(size):
    slot = np.frombuffer(mmap.mmap(-1, size), np.uint8)
    slot[:] = UNTOUCHED
    return slot


def random_job(rng, data, longest=200_000):
    """Extents that are tiny, huge, adjacent, overlapping and at files' tails, with gaps between them in the slot."""
    rows, place = [], 0
    for _ in range(rng.randrange(0, 40)):
        file = rng.randrange(len(data))
        offset = rng.choice([0, rng.randrange(SIZES[file]), SIZES[file] - 1])
        if rows and rng.random() < 0.5:
            file = rows[-1][0]
            offset = min(max(0, rows[-1][1] + rows[-1][2] + rng.choice([0, 0, -2, 3, 600])), SIZES[file] - 1)
        length = min(rng.choice([1, 2, 512, 4096, 4098, longest]), SIZES[file] - offset)
        place += rng.choice([0, 0, 5, (offset - place) % 4096])
        rows.append((file, offset, length, place))
        place += length
    expected = np.full(place + 4096, UNTOUCHED, np.uint8)
    for file, offset, length, place in rows:
        expected[place : place + length] = data[file][offset : offset + length]
    return np.array(rows, np.int64).reshape(-1, 4), page_aligned(len(expected)), expected
