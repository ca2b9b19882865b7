"""A GPU to test on, for each framework: a real one, or the double with the real framework's work queued on it."""

import contextlib
from types import SimpleNamespace

import numpy as np
from fake_cupy import CAPTURE_MODES, Gpu
from helpers import needs, raises


def to_numpy(batch):
    if isinstance(batch, dict):
        return {name: to_numpy(value) for name, value in batch.items()}
    if isinstance(batch, tuple | list):
        return type(batch)(map(to_numpy, batch))
    if isinstance(batch, int):
        return batch
    return batch.get() if hasattr(batch, "get") else np.asarray(batch.cpu() if hasattr(batch, "cpu") else batch)


@contextlib.contextmanager
def refusing_a_wrong_kernel(patch, right, wrong, field):
    """The double compiles `wrong` in place of `right`. A loader's trial batch must then fail, and leave no memory."""
    gpu = Gpu().install(patch)
    compile_source = gpu.compile
    gpu.compile = lambda source, name: compile_source(source.replace(right, wrong), name)
    with raises(RuntimeError, f"wrong {field!r} in a trial batch", "on the CPU"):
        yield
    assert (gpu.allocated, gpu.pinned) == ({}, {})


class Double:
    def __init__(self, framework, gpu, patch):
        self.framework, self.gpu = framework, gpu
        self.options = {"framework": framework, "device": "cuda"}
        self._side = gpu.new_stream("side")
        if framework != "cupy":
            getattr(self, f"_queue_{framework}")(needs(framework), patch)
        gpu.install(patch)

    @contextlib.contextmanager
    def step(self, side_stream=False):
        """The consumer's context for fetching a batch."""
        self.gpu.local.stream = self._side if side_stream else 0
        yield

    def capture(self, mode):
        return self.gpu.capture(mode)

    def fetch(self, batches):
        self.gpu.finish()
        assert self.gpu.faults == []
        return to_numpy(batches)

    def _queue_torch(self, torch, patch):
        gpu, real_empty = self.gpu, torch.empty

        def empty(*shape, device=None, **options):
            if getattr(device, "type", None) != "cuda":
                return real_empty(*shape, device=device, **options)
            assert device.index == gpu.device
            tensor = real_empty(*shape, **options)
            tensor.numpy().fill(77)
            return gpu.new_output(tensor, tensor.data_ptr())

        current_stream = gpu.counted(lambda device: gpu.current_stream, "get_current_stream")
        patch.setattr(torch, "empty", gpu.counted(empty))
        patch.setattr(torch._C, "_cuda_getCurrentRawStream", current_stream, raising=False)
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.cuda, "current_device", lambda: gpu.device)
        patch.setattr(torch.Tensor, "cuda", lambda tensor, device: tensor)
        patch.setattr(torch.Tensor, "cpu", lambda tensor: (gpu.finish(), tensor)[1])

    def _queue_jax(self, jax, patch):
        from plast_uring.deliver import jax_fields, to_jax

        gpu, real_compiled, real_import = self.gpu, jax_fields.compiled, jax.dlpack.from_dlpack
        events, compute = gpu.new_stream("default"), gpu.new_stream("default")

        def from_dlpack(source):
            """As on a GPU, the array is ready when the stream that JAX names has got this far."""
            source.__dlpack__(stream=self.import_stream and events)
            return SimpleNamespace(memory=source._words().host, ready=gpu.enqueue(events))

        class Late:
            def __array__(self, dtype=None, copy=None):
                gpu.finish()
                return np.asarray(self.value)

            def block_until_ready(self):
                gpu.host_wait(self.mark)

        def compiled(output, batch_size):
            real = real_compiled(output, batch_size)

            def call(imported, lines):
                made, following = {name: Late() for name in output.fields}, Late()

                def run():
                    gpu.find(gpu.allocated, imported.memory.ctypes.data, 1, "JAX read freed memory")
                    fields, following.value = real(real_import(imported.memory), getattr(lines, "value", lines))
                    for name, value in fields.items():
                        made[name].value = np.array(value)

                following.mark = gpu.enqueue(compute, run, after=imported.ready)
                return dict(made), following

            return gpu.counted(call, "launch")

        self.options["device"], self.import_stream = None, True  # or None: a JAX that names no stream
        patch.setattr(jax.dlpack, "from_dlpack", gpu.counted(from_dlpack))
        patch.setattr(jax, "device_put", gpu.counted(jax.device_put))
        patch.setattr(jax_fields, "compiled", compiled)
        patch.setattr(to_jax, "_gpu_of", lambda device: 0)


class Real:
    """Puts a few milliseconds of work before each batch, so that the host runs far ahead of the GPU."""

    def __init__(self, framework):
        self.framework = framework
        self.options = {"framework": framework, "device": "cuda"}
        self._library = library = __import__(framework)
        if framework == "jax":
            self._matrix = library.numpy.zeros((4096, 4096))
        else:
            self._matrix = library.zeros((4096, 4096), **({"device": "cuda"} if framework == "torch" else {}))
            self._side = library.cuda.Stream() if framework == "torch" else library.cuda.Stream(non_blocking=True)

    @contextlib.contextmanager
    def step(self, side_stream=False):
        with self._side if side_stream and self.framework != "jax" else contextlib.nullcontext():
            if not side_stream:
                for _ in range(40):  # no product of matrices, for which CuPy would need cuBLAS
                    self._matrix + self._matrix
            yield

    @contextlib.contextmanager
    def capture(self, mode):
        """With torch's own means for torch, and else with CuPy's. Then the graph is replayed."""
        if self.framework == "torch":
            cuda = self._library.cuda
            graph, counter = cuda.CUDAGraph(), self._library.zeros(1, device="cuda")
            with cuda.graph(graph, capture_error_mode=mode):
                counter += 1
                yield
            graph.replay()
        else:
            cupy = __import__("cupy")
            counter = cupy.full(1, -1)
            counter += 1  # compiles the kernel
            cupy.cuda.runtime.deviceSynchronize()
            with cupy.cuda.Stream(non_blocking=True) as stream:
                stream.begin_capture(CAPTURE_MODES.index(mode))
                try:
                    counter += 1
                    yield
                finally:
                    graph = stream.end_capture()
            graph.launch()
        assert counter.item() == 1

    def fetch(self, batches):
        __import__("cupy").cuda.runtime.deviceSynchronize()
        return to_numpy(batches)
