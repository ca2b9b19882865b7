"""Compiles a CUDA kernel's own source for the host, where its threads run one after another."""

import ctypes
import functools
import os
import shlex
import subprocess
import tempfile

BEFORE = """
#define __global__
#define __device__ static
static thread_local struct { unsigned x; } gridDim, blockIdx, threadIdx;
"""
AFTER = """
struct InOrder {  // braces evaluate their arguments from left to right
    template <class Kernel, class... Values> InOrder(Kernel kernel, Values... values) { kernel(values...); }
};

template <class... Parameters>
static int run(void (*kernel)(Parameters...), unsigned blocks, unsigned threads, const long long *values, int count)
{
    static_assert(((sizeof(Parameters) == 8) && ...), "CuPy passes a Python int as 64 bits");
    if (count != sizeof...(Parameters))
        return 1;
    gridDim.x = blocks;
    for (blockIdx.x = blocks; blockIdx.x--;)
        for (threadIdx.x = threads; threadIdx.x--;) {
            const long long *value = values;
            InOrder{kernel, (Parameters)*value++...};
        }
    return 0;
}

extern "C" int launch(unsigned blocks, unsigned threads, const long long *values, int count)
{
    return run(KERNEL, blocks, threads, values, count);
}
"""


@functools.cache
def compiled(source, name):
    """A function of (blocks, threads, arguments). CFLAGS may ask for sanitizers."""
    compiler = shlex.split(f"{os.environ.get('CC', 'cc')} -O1 {os.environ.get('CFLAGS', '')}")
    flags = ["-x", "c++", "-std=c++17", "-fno-exceptions", "-shared", "-fPIC", f"-DKERNEL={name}"]
    with tempfile.TemporaryDirectory() as folder:
        path, environment = f"{folder}/kernel.so", os.environ | {"LD_PRELOAD": ""}  # the compiler needs no sanitizer
        text = BEFORE + source + AFTER
        subprocess.run([*compiler, *flags, "-", "-o", path], input=text, text=True, check=True, env=environment)
        library = ctypes.CDLL(path)

    def launch(blocks, threads, arguments):
        values = (ctypes.c_int64 * len(arguments))(*arguments)
        assert library.launch(blocks, threads, values, len(arguments)) == 0, "the wrong number of arguments"

    return launch
