"""simulation.py engine|loader FIRST_SEED [COUNT]: the io_uring engine, compiled against simulated_liburing.h.

A seed fixes the work and every fault, so one that fails fails again. Where it draws several readers, the system
chooses their turns, and that may take some tries. Prints, as JSON, how often each event happened.
"""

import ast
import collections
import contextlib
import ctypes
import faulthandler
import importlib.util
import json
import os
import random
import resource
import shlex
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import oracle
from extents import UNTOUCHED, page_aligned, random_job, write_files

import plast_uring as pu
from plast_uring.engine import PAGE, Counters, backend
from plast_uring.engine._descriptors import Descriptors

ROOT = Path(__file__).parents[2]
SOURCE = Path("plast_uring/engine/_uring.pyx")
MODULE = "plast_uring.engine._uring"


def translate(folder):
    """The engine as C, with the directives of setup.py. The last build's is taken if it is current."""
    built, inputs = ROOT / "build" / SOURCE.with_suffix(".c"), [ROOT / SOURCE, *ROOT.glob("plast_uring/**/*.pxd")]
    if built.exists() and all(path.stat().st_mtime <= built.stat().st_mtime for path in inputs):
        return built
    from Cython.Build import cythonize

    tables = (node for node in ast.walk(ast.parse((ROOT / "setup.py").read_text())) if isinstance(node, ast.Dict))
    (directives,) = (ast.literal_eval(node) for node in tables if ast.unparse(node).startswith("{'language_level'"))
    with contextlib.chdir(ROOT):
        (extension,) = cythonize(str(SOURCE), build_dir=str(folder), compiler_directives=directives, quiet=True)
    return extension.sources[0]


def build(folder):
    """Compile the engine into the folder, unless it is there. CFLAGS may ask for sanitizers."""
    library = folder / "_uring.so"
    if not library.exists():
        (folder / "liburing.h").symlink_to(ROOT / "tests/support/simulated_liburing.h")
        includes = [
            f"-I{path}" for path in (folder, ROOT / SOURCE.parent, ROOT / "plast_uring", sysconfig.get_path("include"))
        ]
        compiler = shlex.split(f"{os.environ.get('CC', 'cc')} {os.environ.get('CFLAGS', '')} -O0 -shared -fPIC")
        flags = ["-D_GNU_SOURCE", "-Werror=implicit-function-declaration", *includes]
        environment = os.environ | {"LD_PRELOAD": ""}  # the compiler needs no sanitizer
        subprocess.run([*compiler, *flags, translate(folder), "-o", library], check=True, env=environment)
    return library


def load(library):
    specification = importlib.util.spec_from_file_location(MODULE, library)
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module


class Meddler:
    """The simulated engine beside the real one, with no faults but those that a test chooses."""

    def __init__(self, library):
        importlib.import_module(MODULE)  # first, or the simulated one would take its name
        self._module, self._library = load(library), ctypes.CDLL(library)

    def engine_class(self, meddle):
        """From now on `meddle` gets the length of each read, and gives a length to read or a negative errno."""
        self._callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(meddle)
        ctypes.c_void_p.in_dll(self._library, "sim_meddle").value = ctypes.cast(self._callback, ctypes.c_void_p).value
        self._library.sim_begin(ctypes.c_uint64(0))
        return self._module.UringEngine


class Kernel:
    """Puts the simulated engine in the real one's place, and has the controls of simulated_liburing.h."""

    def __init__(self, library):
        sys.modules[MODULE] = self.module = load(library)
        self._library = shared = ctypes.CDLL(library)
        self._events = ctypes.c_char_p.in_dll(shared, "sim_event_names").value.decode().split()
        self._odds, self._counts = (
            (ctypes.c_int64 * len(self._events)).in_dll(shared, name) for name in ("sim_odds", "sim_counts")
        )
        self._fatal_left, self.open_rings, self.trace = (
            ctypes.c_int64.in_dll(shared, name) for name in ("sim_fatal_left", "sim_open_rings", "sim_trace")
        )
        self._open_files = 1024
        resource.getrlimit = lambda _: (self._open_files, self._open_files)  # for the engine's cache of descriptors

    def begin(self, seed, rng):
        """Each seed has its own mix of faults, since one kind can hide another. One in three has fatal ones."""
        self._library.sim_begin(ctypes.c_uint64(seed))
        self._odds[:] = [rng.choice([0, 0, 20, 300]) for _ in self._events]
        self._fatal_left.value = self._fatal = rng.choice([0, 0, 0, 0, 1, 4])
        self._open_files = rng.choice([4, 8, 1024, 1024])
        self._explained = 0

    def explain(self, error):
        """An error needs a fatal fault of its own, and names the file."""
        self._explained += 1
        if self._explained > self._fatal - self._fatal_left.value:
            raise AssertionError("an error that no fault explains") from error
        assert isinstance(error, OSError) and ".bin at byte " in str(error), error

    def counts(self):
        return dict(zip(self._events, self._counts, strict=True))


class Jobs:
    """The engine alone: any extents, any number of jobs queued, and an end that may come with reads in flight."""

    def __init__(self, folder):
        self._files, self._data = write_files(folder)

    def run(self, kernel, rng, tally):
        size = rng.choice([16, 16, 17, 40, 256]) * PAGE
        memory = page_aligned(size + PAGE)
        descriptors, depth = Descriptors(self._files, rng.random() < 0.6, "none"), rng.choice([1, 2, 3, 8, 64])
        engine = kernel.module.UringEngine(descriptors, Counters().values, memory[:size], depth)
        engine.register_later(memory[: rng.choice([size, size // 2])], rng.choice([1, 5, 1000]))
        waiting, patience = collections.deque(), rng.choice([1, 3, 12])
        ring_failures = kernel.counts()["SUBMIT_FAILED"]
        for _ in range(rng.randint(1, 5)):
            while not waiting or (len(waiting) < patience and rng.random() < 0.6):
                extents, slot, expected = random_job(rng, self._data, rng.choice([100, 9000, 9000, 40_000]))
                engine.submit(extents, slot)
                waiting.append((slot, expected))
            slot, expected = waiting.popleft()
            try:
                assert engine.wait()
            except pu.PlastError as error:
                kernel.explain(error)
                tally["errors"] += 1
                if kernel.counts()["SUBMIT_FAILED"] > ring_failures:  # the slot is then the engine's until its end
                    break
            else:
                assert np.array_equal(slot, expected), "a slot has wrong bytes"
                tally["checked"] += 1
            slot[:] = 0  # it is the caller's again
        assert (memory[size:] == UNTOUCHED).all(), "the staging area was overrun"
        del memory, descriptors, waiting, slot  # from here on only the engine keeps them
        if rng.random() < 0.2:
            engine.interrupt()
        if rng.random() < 0.5:
            engine.close()


class Loaders:
    """A whole loader, whose batches must be the oracle's whatever errors come between them."""

    def __init__(self, folder):
        self._corpora = []
        for dtype, cuts in (("u2", []), ("u2", [1, 2048, 2049, 9000, 30_000]), ("u4", range(777, 40_000, 3000))):
            tokens, own = np.arange(40_001, dtype=dtype), Path(tempfile.mkdtemp(dir=folder))
            for number, part in enumerate(np.split(tokens, cuts)):
                part.tofile(own / f"{number}.bin")
            self._corpora.append(pu.open_dataset(own, dtype=dtype, format="raw"))

    def run(self, kernel, rng, tally):
        dataset, seq_len = rng.choice(self._corpora), rng.choice([50, 256, 1000, 2048])
        batch_size, world_size, shifted = rng.randint(1, 6), rng.choice([1, 1, 3]), rng.random() < 0.7
        rank, shuffle = rng.randrange(world_size), rng.choice([False, "full", "block"])
        sizes = {"block_samples": rng.choice([2, 5]), "lanes": rng.choice([1, 4])}
        order = {"shuffle": shuffle, "seed": rng.randrange(4), "repeat": rng.random() < 0.5, "drop_last": True}
        config = pu.Config(
            backend="uring",
            direct=rng.random() < 0.6,
            ring_size=rng.choice([1, 2**17, 2**18]),
            queue_depth=rng.choice([1, 2, 3, 8, 64]),
            readers=rng.choice([1, 1, 1, 2, 3, 6]),
        )
        backend._READS_BEFORE_REGISTERING = rng.choice([1, 10, 1000])
        loader = pu.Loader(
            dataset,
            seq_len=seq_len,
            batch_size=batch_size,
            rank=rank,
            world_size=world_size,
            output="pairs" if shifted else "tokens",
            config=config,
            **order | (sizes if shuffle == "block" else {}),
        )
        expected = oracle.Order((dataset.num_tokens - shifted) // seq_len, **order, **sizes)
        with loader:
            loop, batches = iter(loader), []
            for _ in range(rng.randint(1, 16)):
                state = loader.state_dict()
                try:
                    batches.append(next(loop))
                except StopIteration:
                    loop = iter(loader)
                except pu.PlastError as error:
                    kernel.explain(error)
                    assert loader.state_dict() == state, "an error moved the loader"
                    tally["errors"] += 1
                if config.readers == 1 or rng.random() < 0.3:
                    let_others_finish()
        for batch in batches:
            samples = np.array(expected.step(batch_size * world_size))[rank * batch_size :][:batch_size, 1:]
            tokens = samples * seq_len + np.arange(seq_len)
            assert np.array_equal(batch, (tokens, tokens + 1) if shifted else tokens), "a batch is wrong"
            tally["checked"] += 1


def let_others_finish():
    """Until the reading threads have nothing to do. How far a lone one reads ahead then depends on the seed alone.

    The state is read without the GIL, so a thread that sleeps does not wait for that.
    """
    pause_s = 0.0002
    for thread in threading.enumerate():
        while thread is not threading.current_thread() and thread.is_alive() and not sleeps(thread):
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, 0.01)


def sleeps(thread):
    try:
        with open(f"/proc/self/task/{thread.native_id}/stat", "rb", buffering=0) as file:
            return b") S " in file.read(100)
    except OSError:  # it has just ended
        return False


def simulate(folder, kind, seeds):
    kernel, tally = Kernel(build(folder)), {"checked": 0, "errors": 0, "trace": 0}
    work = {"engine": Jobs, "loader": Loaders}[kind](Path(tempfile.mkdtemp(dir=folder)))
    for seed in seeds:
        rng = random.Random(seed)
        kernel.begin(seed, rng)
        faulthandler.dump_traceback_later(120, exit=True)
        try:
            work.run(kernel, rng, tally)
            assert kernel.open_rings.value == 0, "a ring was left open"
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        tally["trace"] ^= kernel.trace.value
    return kernel.counts() | tally


if __name__ == "__main__":
    faulthandler.enable()
    kind, first, count = sys.argv[1], int(sys.argv[2]), int(sys.argv[3] if sys.argv[3:] else 1)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(os.environ.get("SIMULATION_FOLDER", scratch))  # where one build serves several runs
        print(json.dumps(simulate(folder, kind, range(first, first + count))))
