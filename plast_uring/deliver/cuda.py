"""Every CUDA call that moves or orders memory: the pinned ring, the copy stream, and the waits around them.

Each slot of the ring has a private buffer on the device, and a chunk goes through the pair like this:

1. `reclaim`: the host sees the slot's last copy end. Only then may the disk write to it.
2. `send`: the copy stream waits for the buffer's last reader, then copies the slot.
3. `Reading`: the consumer's stream waits for that copy, and makes a batch in memory of its own.

Steps 1 and 2 run in the loader's threads, and step 3 in the consumer's. tests/deliver/test_cuda.py takes out each
wait in turn, and sees a batch go wrong.
"""

import contextlib
import ctypes
import functools
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._memory import private_memory
from ..errors import DeviceError, PlastError

PAGE = 4096
_PORTABLE = 1  # pinned for every device, in both cudaHostRegister and cudaHostAlloc
_RELAXED_CAPTURE = 2
_INSTALL = "pip install '.[cuda12]' in the plast_uring checkout, or '.[cuda13]' for CUDA 13"
_Pinned = list[tuple[Any, Callable[[], object]]]  # memory that must stay mapped, and how it is unpinned


def _nothing() -> None:
    pass


def load_cupy() -> Any:
    """CuPy, once it has shown a GPU: the import alone succeeds without a driver."""
    try:
        import cupy
    except ImportError as error:
        reason = "is not installed" if error.name == "cupy" else f"fails to load ({' '.join(str(error).split())})"
        raise DeviceError(f"batches on a GPU need CuPy, which {reason}. Run {_INSTALL}.") from error
    try:
        if not cupy.cuda.runtime.getDeviceCount():
            raise RuntimeError("no device")
    except Exception as error:
        raise DeviceError(
            f"CuPy {cupy.__version__} finds no GPU ({error}). Check the driver with nvidia-smi, and that the extra "
            f"fits its CUDA version: {_INSTALL}."
        ) from error
    return cupy


def choose_gpu(number: int | None) -> int:
    """Check a GPU's number. None stands for the calling thread's current one."""
    runtime = load_cupy().cuda.runtime
    if number is not None and not 0 <= number < (count := runtime.getDeviceCount()):
        raise DeviceError(f"there is no GPU {number}: this process sees {count}. Check CUDA_VISIBLE_DEVICES.")
    return int(runtime.getDevice() if number is None else number)


def compile_kernel(gpu: int, source: str, name: str) -> Any:
    cupy = load_cupy()
    with using(cupy, gpu, "compile a kernel"):
        try:
            kernel = cupy.RawKernel(source, name)
            kernel.compile()
        except Exception as error:  # each version of CuPy has its own for a missing library
            raise DeviceError(
                f"CuPy cannot compile the kernel that makes batches ({' '.join(str(error).split())}). It needs NVRTC "
                f"and CUDA's headers: run {_INSTALL}."
            ) from error
    return kernel


def gpu_problem() -> str | None:
    """Why batches cannot be made on the current GPU, or None once a kernel has been compiled for it."""
    try:
        compile_kernel(choose_gpu(None), 'extern "C" __global__ void nothing() {}', "nothing")
    except DeviceError as error:
        return str(error)
    return None


@functools.cache
def _driver() -> Any:
    return ctypes.PyDLL("libcuda.so.1")  # unlike CDLL this keeps the GIL, which a busy caller is slow to give back


def _exchange_capture_mode(mode: int) -> int:
    """Set the calling thread's mode, and return what it was. CuPy has no wrapper for this."""
    value = ctypes.c_int(mode)
    if status := _driver().cuThreadExchangeStreamCaptureMode(ctypes.pointer(value)):
        raise RuntimeError(f"cuThreadExchangeStreamCaptureMode failed with CUDA error {status}")
    return value.value


@contextlib.contextmanager
def using(cupy: Any, gpu: int, action: str) -> Iterator[None]:
    """For calls that allocate, free or wait: makes the GPU current, and lets them run beside a graph's capture.

    While any thread captures a CUDA graph in the default mode, such a call ends the capture, unless the thread that
    makes it is in the relaxed mode. That is safe for us, since none of this work belongs in a graph.
    """
    try:
        with cupy.cuda.Device(gpu):
            cupy.cuda.runtime.setDevice(gpu)  # gives a new thread the context that the driver's calls expect
            mode = _exchange_capture_mode(_RELAXED_CAPTURE)
            try:
                yield
            finally:
                _exchange_capture_mode(mode)
    except PlastError:
        raise
    except (RuntimeError, MemoryError) as error:
        raise DeviceError(
            f"cannot {action} on GPU {gpu}: {error}. If memory ran out, lower ring_size. Otherwise the fault may lie "
            "in earlier work on this GPU, which CUDA_LAUNCH_BLOCKING=1 shows."
        ) from error


class DeviceBuffer:
    """A slot's copy on the device. It lies outside CuPy's pool, which hands out a freed block with no wait.

    Its uploader frees it. A destructor could run in any thread at any time, and so within a capture.
    """

    def __init__(self, cupy: Any, gpu: int, slot: NDArray[np.uint8]) -> None:
        self.cupy = cupy
        self.gpu = gpu
        self.slot = slot
        self.copied = cupy.cuda.Event(block=True, disable_timing=True)
        self.consumed = cupy.cuda.Event(block=True, disable_timing=True)
        self.wait_for_reader: Callable[[], object] = _nothing  # for work on a stream that we cannot name
        self.address: int = cupy.cuda.runtime.malloc(slot.nbytes)

    def __dlpack__(self, *, stream: int | None = None, **newer_options: Any) -> Any:
        """Export the buffer as 32-bit words, and make `stream` wait for the copy.

        CuPy's own export would make it wait for the current stream instead.
        """
        if stream is None:
            self.copied.synchronize()
        else:
            self.cupy.cuda.runtime.streamWaitEvent(stream, self.copied.ptr)
        return self._words().__dlpack__(stream=-1)

    def __dlpack_device__(self) -> Any:
        return self._words().__dlpack_device__()

    def _words(self) -> Any:
        cupy, size = self.cupy, self.slot.nbytes
        memory = cupy.cuda.UnownedMemory(self.address, size, None, self.gpu)
        return cupy.ndarray((size // 4,), np.uint32, cupy.cuda.MemoryPointer(memory, 0))


class Reading:
    """Work that the block puts on the caller's stream sees the whole copy, and ends before the next one starts.

    It runs for each batch, so it makes only the calls that it must.
    """

    __slots__ = ("_buffer", "_current_stream", "_other_gpu", "_stream")

    def __init__(self, buffer: DeviceBuffer, current_stream: Callable[[], int]) -> None:
        self._buffer = buffer
        self._current_stream = current_stream

    def __enter__(self) -> int:
        """Returns the stream."""
        buffer, runtime = self._buffer, self._buffer.cupy.cuda.runtime
        self._other_gpu = None
        if (current := runtime.getDevice()) != buffer.gpu:  # the handle of the default stream means the current GPU's
            self._other_gpu = current
            runtime.setDevice(buffer.gpu)
        try:
            self._stream = stream = self._current_stream()
            if runtime.streamIsCapturing(stream):
                raise DeviceError(
                    "a batch cannot be taken while its stream captures a CUDA graph: replaying the graph would not "
                    "advance the loader. Take each batch outside the graph, and copy it into the graph's inputs."
                )
            # Both waits are made for every batch, since a new stream may have the handle of one that has waited.
            runtime.streamWaitEvent(stream, buffer.copied.ptr)
            # The batch before may be on another stream. After this wait, one record stands for both.
            runtime.streamWaitEvent(stream, buffer.consumed.ptr)
        except BaseException:
            self._restore()
            raise
        return stream

    def __exit__(self, *exception: object) -> None:
        try:
            self._buffer.cupy.cuda.runtime.eventRecord(self._buffer.consumed.ptr, self._stream)
        finally:
            self._restore()

    def _restore(self) -> None:
        if self._other_gpu is not None:
            self._buffer.cupy.cuda.runtime.setDevice(self._other_gpu)


class Uploader:
    """Owns the pinned memory, the buffers and the copy stream. Closing or dropping it waits for the GPU to be done.

    Several threads may `reclaim` and `send` at once, each for another slot.
    """

    def __init__(self, gpu: int) -> None:
        self._cupy = cupy = load_cupy()
        self._gpu = gpu
        with using(cupy, gpu, "create a stream"):
            self._stream = cupy.cuda.Stream(non_blocking=True)  # any other kind is ordered with torch's default one
        self._buffers: dict[int, DeviceBuffer] = {}  # by the address of the slot
        self._pinned: _Pinned = []
        self._tidy_up = tidy_up = functools.partial(_tidy_up, cupy, gpu, os.getpid())
        self.close = weakref.finalize(self, _release, tidy_up, self._stream, self._buffers, self._pinned)
        self.close.atexit = False  # at exit its owner closes it, after the threads that send have ended

    def select_gpu(self) -> None:
        """Make the GPU current in one of our threads. Threads begin on GPU 0, and would create a context there."""
        self._cupy.cuda.runtime.setDevice(self._gpu)

    def pin(self, size: int) -> NDArray[np.uint8]:
        """Page-aligned pinned memory. Our own mapping comes first: it has huge pages, and O_DIRECT can read into it."""
        memory, runtime = private_memory(size), self._cupy.cuda.runtime
        with using(self._cupy, self._gpu, f"pin a read-ahead buffer of {size} bytes"):
            try:
                runtime.hostRegister(memory.ctypes.data, size, _PORTABLE)
            except runtime.CUDARuntimeError:  # not every device can
                address = runtime.hostAlloc(size + PAGE, _PORTABLE)
                owner: Any = (ctypes.c_uint8 * (size + PAGE)).from_address(address)
                free = functools.partial(runtime.freeHost, address)
                weakref.finalize(owner, self._tidy_up, free).atexit = False  # once no array is left
                self._pinned.append((owner, _nothing))
                return np.frombuffer(owner, np.uint8, size, -address % PAGE)
        self._pinned.append((memory, functools.partial(runtime.hostUnregister, memory.ctypes.data)))
        return memory

    def adopt(self, slots: Sequence[NDArray[np.uint8]]) -> None:
        """Give each slot a buffer. They are kept for as long as the ring is cut the same way."""
        if [(s.ctypes.data, len(s)) for s in slots] != [(at, len(own.slot)) for at, own in self._buffers.items()]:
            with using(self._cupy, self._gpu, f"allocate {sum(map(len, slots))} bytes for batches"):
                _free(self._stream, self._buffers)
                for slot in slots:
                    self._buffers[slot.ctypes.data] = DeviceBuffer(self._cupy, self._gpu, slot)

    def reclaim(self, slot: NDArray[np.uint8]) -> None:
        """Return once the slot may be written. No stream can hold back a disk read, so the host has to wait."""
        with using(self._cupy, self._gpu, "finish a copy"):
            self._buffers[slot.ctypes.data].copied.synchronize()

    def send(self, slot: NDArray[np.uint8], size: int) -> DeviceBuffer:
        """Start to copy the first `size` bytes of a slot."""
        runtime, stream, address = self._cupy.cuda.runtime, self._stream.ptr, slot.ctypes.data
        buffer = self._buffers[address]
        with using(self._cupy, self._gpu, "copy tokens"):
            buffer.wait_for_reader()
            runtime.streamWaitEvent(stream, buffer.consumed.ptr)
            runtime.memcpyAsync(buffer.address, address, size, runtime.memcpyHostToDevice, stream)
            runtime.eventRecord(buffer.copied.ptr, stream)
        return buffer


def _free(stream: Any, buffers: dict[int, DeviceBuffer]) -> None:
    stream.synchronize()
    while buffers:
        _, buffer = buffers.popitem()
        buffer.wait_for_reader()
        buffer.consumed.synchronize()
        buffer.cupy.cuda.runtime.free(buffer.address)


def _release(tidy_up: Callable[..., None], stream: Any, buffers: dict[int, DeviceBuffer], pinned: _Pinned) -> None:
    tidy_up(functools.partial(_free, stream, buffers), *(unpin for _, unpin in pinned))
    pinned.clear()


def _tidy_up(cupy: Any, gpu: int, pid: int, *calls: Callable[[], object]) -> None:
    if pid == os.getpid():  # CUDA is unusable in a forked child
        with contextlib.suppress(DeviceError), using(cupy, gpu, "close"):  # a failed GPU touches no memory any more
            for call in calls:
                call()
