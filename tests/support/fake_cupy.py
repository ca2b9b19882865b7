"""A double of the CuPy calls that we make, with streams that run as late, or as early, as CUDA allows.

Device memory is host memory. Work is queued, and runs only when a wait of the host forces it or when its stream is
`eager`. So a missing wait gives a wrong batch, where an eager double would hide it. A kernel is compiled for the host
from its own source. The double also keeps CUDA's rules for what may be called while a graph is captured.
"""

import collections
import contextlib
import ctypes
import functools
import itertools
import random
import sys
import threading
import weakref
from types import SimpleNamespace

import host_kernel
import numpy as np

from plast_uring.deliver import cuda

POISON = 0xEE
CAPTURE_MODES = ("global", "thread_local", "relaxed")  # in the order of CUDA's numbers
LIBC = ctypes.CDLL(None)


class CUDARuntimeError(RuntimeError):
    pass


def poisoned(size, alignment=256):
    """With no room to spare, so that AddressSanitizer sees a kernel that reads past its end."""
    address = ctypes.c_void_p()
    assert LIBC.posix_memalign(ctypes.byref(address), ctypes.c_size_t(alignment), ctypes.c_size_t(size)) == 0
    owner = (ctypes.c_uint8 * size).from_address(address.value)
    weakref.finalize(owner, LIBC.free, address).atexit = False
    memory = np.frombuffer(owner, np.uint8)
    memory[:] = POISON
    return memory


class Gpu:
    """`eager` names the streams that run at once: "copy", "default" and "side". With a seed, chance decides."""

    def __init__(self, eager=(), seed=None, ignored_line=None, can_register=True, devices=2):
        self.eager, self.random = eager, None if seed is None else random.Random(seed)
        self.ignored_line = ignored_line  # (file, line) of a wait that is to have no effect
        self.can_register, self.devices = can_register, devices
        self.lock = threading.RLock()
        self.local = threading.local()
        self.handles = itertools.count(100)
        self.queues = collections.defaultdict(collections.deque)  # by stream
        self.queued, self.done = collections.Counter(), collections.Counter()
        self.streams = {}  # handle: (kind, device)
        self.events = {}  # handle: [device, the (stream, count of operations) of its last record]
        self.pinned, self.allocated = {}, {}  # address: bytes
        self.faults = []
        self.copies = []  # (thread, device, bytes)
        self.copies_asked, self.copies_done = collections.Counter(), collections.Counter()  # by their target
        self.allocations = 0
        self.outputs = weakref.WeakValueDictionary()  # address: an array of a framework's, with its `stream`
        self.calls = []  # (thread, name)
        self.contexts = set()  # (thread, device) for each device that a thread has made current
        self.captures = []
        self.failed = False
        self.idle = False  # work is dropped, so that only the loader's own time is left
        self.compile = host_kernel.compiled
        self.module = make_module(self)

    def install(self, patch):
        patch.setitem(sys.modules, "cupy", self.module)
        for name in [name for name in sys.modules if name.startswith("cupyx")]:
            patch.delitem(sys.modules, name)  # it loads lazily, and would take the double for CuPy
        driver = SimpleNamespace(cuThreadExchangeStreamCaptureMode=self.exchange_capture_mode)
        patch.setattr(cuda, "_driver", lambda: driver)
        return self

    def counted(self, function, name=None):
        @functools.wraps(function)
        def call(*arguments, **options):
            if not self.idle:
                self.calls.append((threading.current_thread(), name or function.__name__))
            return function(*arguments, **options)

        return call

    def select(self, device):
        self.local.device = device
        self.contexts.add((threading.current_thread(), device))

    def exchange_capture_mode(self, pointer):
        pointer[0], self.local.capture_mode = getattr(self.local, "capture_mode", 0), pointer[0]
        return 0

    @contextlib.contextmanager
    def capture(self, mode):
        """On a new current stream. Raises at its end if it was spoiled."""
        own = SimpleNamespace(thread=threading.current_thread(), mode=mode, stream=self.new_stream("side"), spoiled=[])
        before, self.local.stream = self.current_stream, own.stream
        self.captures.append(own)
        try:
            yield
        finally:
            self.captures.remove(own)
            self.local.stream = before
            if own.spoiled:
                raise CUDARuntimeError(f"cudaErrorStreamCaptureInvalidated, by {own.spoiled}")

    def unsafe(self, call):
        """A call that allocates, frees or waits. The rules are those of cudaThreadExchangeStreamCaptureMode."""
        mode = CAPTURE_MODES[getattr(self.local, "capture_mode", 0)]
        for capture in list(self.captures):
            if capture.thread is threading.current_thread():
                forbidden = "relaxed" not in (mode, capture.mode)
            else:
                forbidden = mode == capture.mode == "global"
            if forbidden:
                capture.spoiled.append(call)
                raise CUDARuntimeError("cudaErrorStreamCaptureUnsupported")

    @property
    def device(self):
        return getattr(self.local, "device", 0)

    def new_stream(self, kind):
        handle = next(self.handles)
        self.streams[handle] = (kind, self.device)
        return handle

    def resolve(self, handle):
        """0 and 1 mean the default stream of the calling thread's current device."""
        if handle in (0, 1):
            handle = -1 - self.device
            self.streams[handle] = ("default", self.device)
        return handle

    @property
    def current_stream(self):
        return getattr(self.local, "stream", 0)

    def enqueue(self, handle, work=None, after=None):
        with self.lock:
            if self.failed:
                raise CUDARuntimeError("cudaErrorIllegalAddress")
            stream = self.resolve(handle)
            for capture in self.captures:
                if capture.stream == stream:
                    capture.spoiled.append("work of ours in the graph")
            self.queues[stream].append((None if self.idle else work, after))
            self.queued[stream] += 1
            mark = (stream, self.queued[stream])
            self.run_the_eager()
            return mark

    def run_the_eager(self):
        progress = True
        while progress:
            progress = False
            for stream, queue in list(self.queues.items()):
                wanted = self.random.random() < 0.15 if self.random else self.streams[stream][0] in self.eager
                while wanted and queue and not (queue[0][1] and self.done[queue[0][1][0]] < queue[0][1][1]):
                    self.run_to((stream, self.done[stream] + 1))
                    progress = True

    def run_to(self, mark):
        """Run what the mark depends on, and nothing else."""
        stream, count = mark
        while self.done[stream] < count:
            work, after = self.queues[stream].popleft()
            if after:
                self.run_to(after)
            if work:
                work()
            self.done[stream] += 1

    def host_wait(self, mark):
        self.unsafe("a wait")
        with self.lock:
            if self.failed:
                raise CUDARuntimeError("cudaErrorIllegalAddress")
            if mark and not self.is_ignored():
                self.run_to(mark)
                self.run_the_eager()

    def finish(self):
        with self.lock:
            for stream, count in list(self.queued.items()):
                self.run_to((stream, count))

    def is_ignored(self):
        frame = self.ignored_line and sys._getframe()
        while frame and (frame.f_code.co_filename, frame.f_lineno) != self.ignored_line:
            frame = frame.f_back
        return frame is not None

    def find(self, table, address, size, fault):
        for start, memory in list(table.items()):
            if start <= address and address + size <= start + len(memory):
                return memory[address - start :][:size]
        self.faults.append(fault)
        return np.zeros(size, np.uint8)

    def allocate(self, table, memory):
        self.unsafe("an allocation")
        table[memory.ctypes.data] = memory
        self.allocations += 1
        return memory.ctypes.data

    def free(self, table, address):
        """At once, with no wait. It spoils the content."""
        self.unsafe("freeing")
        table.pop(address)[:] = POISON

    def new_output(self, array, address):
        """As in a framework's pool, it lasts until the work that is queued for it has run."""
        array.stream = self.resolve(self.current_stream)
        self.outputs[address] = array
        return array

    def launch(self, kernel, blocks, threads, arguments, stream):
        assert {type(argument) for argument in arguments} == {int}
        outputs = [self.outputs[argument] for argument in arguments if argument in self.outputs]
        assert all(output.stream == self.resolve(stream) for output in outputs)
        slot = arguments[0]
        expected = self.copies_asked[slot]

        def run(kept=outputs):
            """On other bytes than its own the kernel would follow wild offsets, and end the process."""
            if slot in self.allocated and self.copies_done[slot] == expected:
                kernel(blocks, threads, arguments)
            else:
                self.faults.append("a kernel read freed memory, or ran before or after its chunk was there")

        self.enqueue(stream, run)


def make_module(gpu):
    """The names of the parameters are CuPy's; test_cuda.py compares them with the real ones."""

    def getDeviceCount():
        return gpu.devices

    def getDevice():
        return gpu.device

    def setDevice(device):
        gpu.select(device)

    def malloc(size):
        return gpu.allocate(gpu.allocated, poisoned(size))

    def free(ptr):
        gpu.free(gpu.allocated, ptr)

    def hostAlloc(size, flags):
        return gpu.allocate(gpu.pinned, poisoned(size + 256, 4096)[256:])  # CUDA does not promise a page

    def freeHost(ptr):
        gpu.free(gpu.pinned, ptr)

    def hostRegister(ptr, size, flags):
        if not gpu.can_register:
            raise CUDARuntimeError("cudaErrorNotSupported")
        gpu.allocate(gpu.pinned, np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(ptr)))

    def hostUnregister(ptr):
        gpu.unsafe("unpinning")
        del gpu.pinned[ptr]

    def memcpyAsync(dst, src, size, kind, stream):
        def copy():
            source = gpu.find(gpu.pinned, src, size, "a copy read memory that is not pinned")
            if not np.array_equal(source, asked):
                gpu.faults.append("a slot was written before its copy ran")
                return
            gpu.find(gpu.allocated, dst, size, "a copy wrote to freed memory")[:] = source
            gpu.copies_done[dst] += 1

        assert kind == 1 and gpu.streams[stream] == ("copy", gpu.device)
        asked = None if gpu.idle else gpu.find(gpu.pinned, src, size, "a copy is of memory that is not pinned").copy()
        gpu.copies.append((threading.current_thread(), gpu.device, size))
        gpu.copies_asked[dst] += 1
        gpu.enqueue(stream, copy)

    def deviceSynchronize():
        gpu.unsafe("a wait")
        gpu.finish()

    def streamIsCapturing(stream):
        return any(capture.stream == stream for capture in gpu.captures)

    def eventRecord(event, stream):
        with gpu.lock:
            if gpu.streams[gpu.resolve(stream)][1] != gpu.events[event][0]:
                raise CUDARuntimeError("cudaErrorInvalidResourceHandle")
            gpu.events[event][1] = gpu.enqueue(stream)

    def streamWaitEvent(stream, event, flags=0):
        if not gpu.is_ignored():
            gpu.enqueue(stream, after=gpu.events[event][1])

    class Device:
        def __init__(self, device=None):
            self.id = gpu.device if device is None else device

        def __enter__(self):
            self.previous = gpu.device
            gpu.select(self.id)

        def __exit__(self, *exception):
            gpu.select(self.previous)

    class Stream:
        def __init__(self, null=False, non_blocking=False):
            assert non_blocking and not null
            self.ptr = gpu.new_stream("copy")

        def synchronize(self):
            gpu.host_wait((self.ptr, gpu.queued[self.ptr]))

    class Event:
        def __init__(self, block=False, disable_timing=False):
            assert block and disable_timing
            self.ptr = next(gpu.handles)
            gpu.events[self.ptr] = [gpu.device, None]

        def synchronize(self):
            gpu.host_wait(gpu.events[self.ptr][1])

    class UnownedMemory:
        def __init__(self, ptr, size, owner, device_id=-1):
            self.bytes = gpu.find(gpu.allocated, ptr, size, "an array was made of freed memory")

    class MemoryPointer:
        def __init__(self, mem, offset):
            self.bytes = mem.bytes[offset:]

    class ndarray:
        def __init__(self, shape, dtype=float, memptr=None):
            self.host = np.empty(shape, dtype) if memptr is None else np.ndarray(shape, dtype, memptr.bytes)
            self.data = SimpleNamespace(ptr=self.host.ctypes.data)

        def __array__(self, dtype=None, copy=None):
            """CuPy has none. With this, NumPy stands in for what the demo computes on the GPU."""
            return self.get()

        def get(self):
            gpu.finish()
            return self.host

        def __dlpack__(self, *, stream=None):
            assert stream == -1
            return self.host.__dlpack__()

        def __dlpack_device__(self):
            return self.host.__dlpack_device__()

    class RawKernel:
        def __init__(self, code, name):
            self._source = code, name

        def compile(self):
            gpu.unsafe("loading a kernel")
            self._kernel, self._device = gpu.compile(*self._source), gpu.device

        def __call__(self, grid, block, args, **kwargs):
            assert self._device == gpu.device, "CuPy would compile it again"
            gpu.launch(self._kernel, *grid, *block, args, kwargs["stream"].ptr)

    RawKernel.compile, RawKernel.__call__ = gpu.counted(RawKernel.compile), gpu.counted(RawKernel.__call__, "launch")

    def empty(shape, dtype=float):
        result = ndarray(shape, dtype)
        if not gpu.idle:
            result.host.fill(77)
        return gpu.new_output(result, result.data.ptr)

    def asarray(a):
        result = ndarray(a.shape, a.dtype)
        result.host[...] = a
        return result

    def get_current_stream():
        return SimpleNamespace(ptr=gpu.current_stream)

    def namespace(*members, **more):
        named = {member.__name__: member if isinstance(member, type) else gpu.counted(member) for member in members}
        return SimpleNamespace(**named, **more)

    runtime = namespace(
        *(getDeviceCount, getDevice, setDevice, malloc, free, hostAlloc, freeHost, hostRegister, hostUnregister),
        *(memcpyAsync, eventRecord, streamWaitEvent, streamIsCapturing, deviceSynchronize, CUDARuntimeError),
        memcpyHostToDevice=1,
    )
    api = namespace(Device, Stream, Event, UnownedMemory, MemoryPointer, get_current_stream, runtime=runtime)
    return namespace(ndarray, RawKernel, empty, asarray, cuda=api, __version__="0 (a double)")
