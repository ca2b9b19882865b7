"""The CUDA module on the double: its waits, what it allocates, and how it fails."""

import ast
import gc
import inspect
import json
import os
import re
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from fake_cupy import Gpu
from helpers import needs, raises, run_python, run_quietly, take
from lockstep import reader_first
from rigs import Double

import plast_uring as pu
from plast_uring.cli import demo, main
from plast_uring.deliver import cuda
from plast_uring.deliver.row_table import LINE_BYTES
from plast_uring.loader import producer
from plast_uring.tools.bench import gpu as gpu_bench

SMALL = {"seq_len": 100, "batch_size": 5, "config": pu.Config(backend="mmap", ring_size="160KiB")}
WAITS = {
    f"{node.lineno}: {ast.unparse(node)}": node.lineno
    for node in ast.walk(ast.parse(Path(cuda.__file__).read_text()))
    if isinstance(node, ast.Call) and re.search("wait|synchronize", ast.unparse(node.func), re.IGNORECASE)
}


def goes_wrong(data, framework, eager, ignored_line):
    """Whether a run gives a wrong batch, or touches freed memory."""
    with pu.Loader(data, repeat=True, **SMALL) as loader:
        expected = take(loader, 40)
    with pytest.MonkeyPatch.context() as patch:
        gpu = Gpu(eager, ignored_line=(cuda.__file__, ignored_line))
        rig, batches = Double(framework.removesuffix(" with no stream"), gpu, patch), []
        if framework == "jax with no stream":
            rig.import_stream = None
        patch.setattr(producer, "try_gpu", lambda output, target: None)  # it would catch some of them first
        reader_first(patch)
        with pu.Loader(data, repeat=True, **SMALL, **rig.options) as loader:
            loop = iter(loader)
            for step in range(40):
                with rig.step(side_stream=step % 3 == 2):
                    batches.append(next(loop))
        gpu.finish()
        return bool(gpu.faults) or not np.array_equal(rig.fetch(batches), expected)


@pytest.fixture(scope="module")
def hostile_runs(counting):
    """Runs in which one wait has no effect. Slots hold several batches, so that two streams read one twin."""
    needs("jax")

    def run(line):
        for framework in ("cupy", "jax", "jax with no stream"):
            for eager in ([], ["copy"], ["default", "side"], ["copy", "side"]):
                yield goes_wrong(counting, framework, eager, line)

    return run


def test_with_every_wait_all_is_well(hostile_runs):
    assert len(WAITS) >= 10
    assert not any(hostile_runs(None))


@pytest.mark.parametrize("wait", WAITS)
def test_without_any_one_wait_something_goes_wrong(hostile_runs, wait):
    assert any(hostile_runs(WAITS[wait]))


@pytest.fixture
def gpu(monkeypatch):
    return Double("cupy", Gpu(seed=3), monkeypatch).gpu


def test_tokens_cross_once_at_their_stored_width_and_ahead_of_need(gpu, counting, monkeypatch):
    reader_first(monkeypatch)
    with pu.Loader(counting, seq_len=100, batch_size=4, backend="mmap", framework="cupy") as loader:
        gpu.copies.clear()
        next(iter(loader))
    threads, _, sizes = zip(*gpu.copies[:4], strict=True)
    assert threading.current_thread() not in threads
    step_bytes = 4 * (101 * 2 + LINE_BYTES) + 5 * 4
    assert sizes == tuple(steps * step_bytes for steps in (1, 4, 16, 4))  # the 25 steps of the epoch


def test_the_consumer_never_waits_for_the_gpu(gpu, counting, monkeypatch):
    waiters, wait = set(), gpu.host_wait
    with pu.Loader(counting, framework="cupy", **SMALL) as loader:
        monkeypatch.setattr(gpu, "host_wait", lambda mark: (waiters.add(threading.current_thread()), wait(mark)))
        take(loader, 100)
        assert waiters and threading.current_thread() not in waiters


@pytest.mark.parametrize("can_register", [True, False])
@pytest.mark.parametrize("end", ["close", "drop"])
@pytest.mark.pairwise
def test_memory_is_allocated_once_and_released_at_the_end(gpu, counting, config, can_register, end):
    gpu.can_register = can_register
    loader = pu.Loader(counting, seq_len=100, batch_size=5, config=config, framework="cupy")
    batches = take(loader, 3)
    allocations = gpu.allocations
    assert [len(memory) >> 20 for memory in gpu.pinned.values()] == [83]  # 64 MiB, and the tables of such short rows
    loader.seek(1)
    batches += take(loader, 50)
    assert gpu.allocations == allocations
    loader.close() if end == "close" else (loader := None)
    gc.collect()
    gpu.finish()
    assert (gpu.pinned, gpu.allocated, gpu.faults) == ({}, {}, [])
    assert all((targets.get() == inputs.get()[:, :1] + np.arange(1, 101)).all() for inputs, targets in batches)


@pytest.mark.parametrize("framework", ["cupy", "torch"])
@pytest.mark.parametrize(("device", "current", "expected"), [("cuda", 1, 1), ("cuda:1", 0, 1), (0, 1, 0), (1, 0, 1)])
def test_the_device_is_picked(monkeypatch, counting, framework, device, current, expected):
    rig = Double(framework, Gpu(), monkeypatch)
    rig.gpu.local.device = current
    with pu.Loader(counting, framework=framework, device=device, **SMALL) as loader, rig.step():
        batch = next(iter(loader))
    assert {device for _, device, _ in rig.gpu.copies} == {expected} and rig.gpu.device == current
    assert {device for thread, device in rig.gpu.contexts if thread is not threading.current_thread()} == {expected}
    np.testing.assert_equal(rig.fetch(batch), next(iter(pu.Loader(counting, **SMALL))))


def test_a_gpu_that_is_not_there(gpu, counting):
    with raises(RuntimeError, "no GPU 2", "CUDA_VISIBLE_DEVICES"):
        pu.Loader(counting, framework="cupy", device="cuda:2", **SMALL)
    with raises(TypeError, "device", "'cpu'"):
        pu.Loader(counting, framework="cupy", device="cpu", **SMALL)


def test_a_gpu_that_fails_is_an_error_and_no_hang(gpu, counting):
    with pu.Loader(counting, framework="cupy", **SMALL) as loader:
        take(loader, 3)
        gpu.failed = True
        with pytest.raises(RuntimeError, match="cudaErrorIllegalAddress"):
            take(loader, 1)
        with raises(RuntimeError, "cudaErrorIllegalAddress", "GPU 0"):
            take(loader, 1)
        assert loader.state_dict()["position"] == 15


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_refused_and_leaves_the_parent_alone(gpu, counting):
    with pu.Loader(counting, framework="cupy", **SMALL) as loader:
        take(loader, 1)
        if (child := os.fork()) == 0:
            try:
                take(loader, 1)
            except pu.PlastError as error:
                loader.close()
                os._exit(7 if "fork" in str(error) and gpu.pinned else 1)
            finally:
                os._exit(2)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        assert len(take(loader, 50)) == 50


def test_exit_without_close_waits_for_the_gpu_and_is_quiet(counting):
    code = """
        import atexit, sys, pytest
        from fake_cupy import Gpu
        gpu = Gpu()
        atexit.register(lambda: (gpu.finish(), print(gpu.pinned, gpu.faults)))
        gpu.install(pytest.MonkeyPatch())
        import plast_uring as pu
        data = pu.open_dataset(sys.argv[1], dtype="u2", format="raw")
        loader = pu.Loader(data, seq_len=10, batch_size=2, framework="cupy", backend="mmap")
        next(iter(loader))
    """
    assert run_quietly(code, Path(counting._source.layout.shards[0].path).parent) == "{} []\n"


@pytest.mark.parametrize("framework", ["cupy", "torch", "jax"])
def test_cuda_without_cupy_names_the_extra(monkeypatch, counting, framework):
    if framework != "cupy":
        needs(framework)
    monkeypatch.setitem(sys.modules, "cupy", None)
    with raises(RuntimeError, "CuPy", ".[cuda12]", ".[cuda13]"):
        pu.Loader(counting, framework=framework, device="cuda", **SMALL)


@pytest.mark.filterwarnings("ignore:.*(fork|pin_memory|io_uring)")
def test_the_gpu_benchmark_runs_on_the_double_and_prints_each_row_as_it_ends(monkeypatch, tmp_path, capsys):
    torch, double = needs("torch"), Gpu(eager=["copy", "default"])
    Double("torch", double, monkeypatch), Double("jax", double, monkeypatch)
    monkeypatch.setattr("plast_uring.deliver.to_jax._named_device", lambda *name: needs("jax").devices("cpu")[0])
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor, non_blocking=False: tensor)
    sizes = {"_MATRIX_SIDE": 8, "_COPIES": 1, "_RUN_SECONDS": 0.01, "_LARGE_BATCH": 64, "RING_BYTES": 2**22}
    for name, value in sizes.items():
        monkeypatch.setattr(gpu_bench, name, value)
    printed, pairs = [], gpu_bench._pairs
    monkeypatch.setattr(gpu_bench, "_pairs", lambda *given: (printed.append(capsys.readouterr().out), pairs(*given))[1])
    assert main(["bench", "--only=gpu", "--quick", f"--dir={tmp_path}"]) == 0
    assert printed[0].count("GPU, ") == 5 and capsys.readouterr().out.count("GPU, ") == 2
    assert double.faults == []


def test_the_demo_checks_the_kernel_and_trains_on_the_gpu(monkeypatch, capsys):
    double = Gpu().install(monkeypatch)
    vars(double.module).update({name: getattr(np, name) for name in ("ones", "log", "bincount", "ravel")})
    monkeypatch.setattr(demo, "_TEXT_CHARS", 2**20)
    monkeypatch.setattr(demo, "_TIMED_STEPS", 10)
    assert main(["demo", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["gpu_problem"] is None and result["tokens_per_second"]["gpu"] > 0 and double.faults == []
    assert result["loss"][-1] < 3 < 5.5 < result["loss"][0]


@pytest.mark.gpu
def test_the_demo_uses_a_real_gpu(capsys):
    assert main(["demo", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["gpu_problem"] is None and result["loss"][-1] < 3


def test_importing_imports_no_framework():
    code = """
        import sys, plast_uring, plast_uring.cli
        print({"torch", "jax", "cupy"} & set(sys.modules))
    """
    assert run_quietly(code) == "set()\n"


@pytest.fixture(scope="module")
def real_cupy():
    return needs("cupy")


def test_cuda_without_a_driver_names_the_extra(real_cupy, counting):
    code = """
        import sys, plast_uring as pu
        pu.Loader(pu.open_dataset(sys.argv[1], dtype="u2"), seq_len=1, batch_size=1, framework="cupy")
    """
    done = run_python(code, counting._source.layout.shards[-1].path, env={"CUDA_VISIBLE_DEVICES": ""})
    assert re.search(r"DeviceError: CuPy .* finds no GPU.*\.\[cuda12\]", done.stderr.splitlines()[-1])


def real_parameters(thing):
    """Compiled functions have their signature in the first line of the docstring."""
    for source in (thing, getattr(thing, "__init__", None)):
        if match := re.match(r"\s*[\w.]+\((.*?)\)", getattr(source, "__doc__", None) or ""):
            return [re.split("[=:]", part)[0].split()[-1] for part in match[1].split(",") if part.strip()]
    return list(inspect.signature(thing).parameters)


def members(double, real, path):
    for name, member in vars(double).items():
        if not name.startswith("_") or name.startswith("__dlpack") or name == "__call__":
            assert hasattr(real, name), f"{path}.{name}"
            yield f"{path}.{name}", member, getattr(real, name)
            if isinstance(member, type | type(Gpu().module)):
                yield from members(member, getattr(real, name), f"{path}.{name}")


def test_the_double_has_the_names_and_parameters_of_real_cupy(real_cupy):
    compared = 0
    for path, double, real in members(Gpu().module, real_cupy, "cupy"):
        if isinstance(double, int):
            assert double == real, path
        elif callable(double) and not path.endswith("Error"):
            ours, theirs = (
                [name.strip("*") for name in names if name.strip("*") not in ("self", "", "kwargs")]
                for names in (inspect.signature(double).parameters, real_parameters(real))
            )
            assert ours == theirs[: len(ours)], path
            compared += 1
    assert compared > 20
    assert issubclass(real_cupy.cuda.runtime.CUDARuntimeError, RuntimeError)
    assert issubclass(real_cupy.cuda.memory.OutOfMemoryError, MemoryError)


def test_real_cupy_describes_memory_that_it_does_not_own(real_cupy):
    """Without a driver it can still describe memory, if not allocate it."""
    buffer = cuda.DeviceBuffer.__new__(cuda.DeviceBuffer)
    buffer.cupy, buffer.gpu, buffer.address, buffer.slot = real_cupy, 0, 8192, np.empty(4096, np.uint8)
    words = buffer._words()
    assert (words.data.ptr, words.shape, words.dtype) == (8192, (1024,), np.uint32)


def test_real_cupy_launches_on_any_stream_that_has_a_handle(real_cupy):
    """A launch gets as far as the driver, or the missing kernel, only after it has read its arguments."""

    class Stream:
        @property
        def ptr(self):
            asked.append(True)
            return 0

    asked, function = [], real_cupy.cuda.function.Function
    with pytest.raises(RuntimeError, match=r"(?i)cuda"):
        function.__new__(function)((1,), (1,), (2**47, 0), stream=Stream())
    assert asked
