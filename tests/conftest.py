import gc
import os

import numpy as np
import pytest
import simulation
from corpora import mixed  # noqa: F401
from effort import IN_FULL, cases
from helpers import URING_PROBLEM, write_bare
from hypothesis import HealthCheck, settings
from inline import run_jobs_inline
from pairwise import spare_cases
from servers import s3_port, site  # noqa: F401

import plast_uring as pu

settings.register_profile(
    "seeded",
    max_examples=cases(60, quick=25),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=HealthCheck,
)
settings.load_profile("seeded")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the three frameworks share one GPU
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
os.environ["OMP_NUM_THREADS"] = "1"  # the idle threads of torch and NumPy spin, also in each program that a test starts
if not IN_FULL:
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # these programs take longer to compile than to run


def pytest_collection_modifyitems(config, items):
    """Tests of a real GPU run only when they are asked for, and then a missing GPU is a failure."""
    if "gpu" not in config.option.markexpr:
        deselect(config, items, [item for item in items if item.get_closest_marker("gpu")])
        if not IN_FULL:
            deselect(config, items, spare_cases(item for item in items if item.get_closest_marker("pairwise")))


def deselect(config, items, unwanted):
    config.hook.pytest_deselected(items=unwanted)
    unwanted = set(unwanted)
    items[:] = [item for item in items if item not in unwanted]


@pytest.fixture(scope="module", autouse=True)
def frozen_objects():
    gc.collect()
    gc.freeze()  # else each full collection walks the millions of objects that torch and JAX have made


@pytest.fixture(scope="session", autouse=True)
def quick_jobs():
    with pytest.MonkeyPatch.context() as patch:
        if not IN_FULL:
            run_jobs_inline(patch)
        yield


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch, tmp_path_factory):
    for name in list(os.environ):
        if name.startswith(("PLAST_URING_", "SLURM_", "OMPI_", "PMI", "PALS_")) or name in ("RANK", "WORLD_SIZE"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PLAST_URING_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "cache"))
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_UPDATE_CHECK", "1")


@pytest.fixture(params=["uring", "direct", "mmap"])
def config(request):
    """Each way to read."""
    if request.param == "mmap":
        return pu.Config(backend="mmap")
    if URING_PROBLEM:
        pytest.skip(URING_PROBLEM)
    return pu.Config(backend="uring", direct=request.param == "direct")


def pytest_itemcollected(item):
    """So that `-k "not simulated_library"` keeps to the real kernel."""
    item.extra_keyword_matches.update({"simulated_library"}.intersection(item.fixturenames))


@pytest.fixture(scope="session")
def simulated_library(tmp_path_factory):
    """The io_uring engine, compiled against simulated_liburing.h."""
    return simulation.build(tmp_path_factory.mktemp("simulation"))


@pytest.fixture(scope="session")
def meddled(simulated_library):
    return simulation.Meddler(simulated_library).engine_class


@pytest.fixture(scope="session")
def counting(tmp_path_factory):
    """10,007 tokens that equal their positions, in shards of very different sizes."""
    return write_bare(tmp_path_factory.mktemp("counting"), np.arange(10_007, dtype="u2"), [1, 1, 40, 3000, 3003, 9000])
