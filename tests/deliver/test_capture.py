"""Loaders beside the capture of a CUDA graph: on the double, and under the `gpu` mark on real hardware."""

import concurrent.futures
import gc

import numpy as np
import pytest
from fake_cupy import CAPTURE_MODES, CUDARuntimeError, Gpu
from helpers import raises, take
from rigs import Double, Real

import plast_uring as pu
from plast_uring.deliver import cuda

OPTIONS = {"seq_len": 100, "batch_size": 5, "repeat": True}


def loader_on(rig, data, readers=1):
    return pu.Loader(
        data, config=pu.Config(backend="mmap", ring_size="160KiB", readers=readers), **OPTIONS, **rig.options
    )


@pytest.fixture(params=["cupy", "torch"])
def framework(request):
    return request.param


@pytest.fixture(params=["double", "double that cannot register", pytest.param("real", marks=pytest.mark.gpu)])
def rig(request, framework, monkeypatch):
    if request.param == "real":
        return Real(framework)
    return Double(framework, Gpu(seed=2, can_register=request.param == "double"), monkeypatch)


def reading(rig, data, mode):
    """The loader's threads have work for certain, since they have slots back and the test waits for their copies."""
    with loader_on(rig, data, readers=2) as loader:
        batches = take(loader, 1)
        with concurrent.futures.ThreadPoolExecutor(1) as other, rig.capture(mode):
            other.submit(drain, loader, 20).result()
        loader.seek(1)
        return batches + take(loader, 30)


def drain(loader, chunks):
    """Give slots back without making batches, whose allocation by the framework is not the loader's to exempt."""
    for _ in range(chunks):
        loader._producer._read_ahead.take()
    loader._producer.move(loader._producer.position)


def closing(rig, data, mode):
    loader = loader_on(rig, data)
    batches = take(loader, 31)
    with rig.capture(mode):
        loader.close()
        del loader
        gc.collect()
    return batches


def dropping(rig, data, mode):
    loader = loader_on(rig, data)
    batches = take(loader, 31)
    with rig.capture(mode):
        del loader
        gc.collect()
    return batches


@pytest.mark.parametrize("mode", CAPTURE_MODES)
@pytest.mark.parametrize("case", [reading, closing, dropping])
@pytest.mark.pairwise
def test_a_capture_is_not_spoiled(rig, counting, case, mode):
    batches = rig.fetch(case(rig, counting, mode))
    np.testing.assert_equal(batches, take(pu.Loader(counting, backend="mmap", **OPTIONS), 31))
    if isinstance(rig, Double):
        gc.collect()
        assert (rig.gpu.allocated, rig.gpu.pinned, rig.gpu.local.capture_mode) == ({}, {}, 0)


@pytest.mark.parametrize(
    ("case", "mode"),
    [(reading, "global"), *((case, mode) for case in (closing, dropping) for mode in ("global", "thread_local"))],
)
def test_without_the_exemption_it_is(counting, monkeypatch, case, mode):
    rig = Double("cupy", Gpu(), monkeypatch)
    monkeypatch.setattr(cuda, "_exchange_capture_mode", lambda mode: 0)
    with pytest.raises(CUDARuntimeError, match="StreamCaptureInvalidated"):
        case(rig, counting, mode)


def test_a_batch_cannot_be_taken_into_a_graph(rig, counting):
    with loader_on(rig, counting) as loader:
        batches = take(loader, 2)
        with rig.capture("global"), raises(RuntimeError, "CUDA graph", "outside the graph"):
            take(loader, 1)
        batches += take(loader, 2)
    np.testing.assert_equal(rig.fetch(batches), take(pu.Loader(counting, backend="mmap", **OPTIONS), 4))
