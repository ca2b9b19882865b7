#!/bin/sh
# Runs the compiled code under AddressSanitizer and UBSan, in a scratch copy. Any report is a failure.
# VENV names an environment with the tests' packages, Cython and setuptools. The compiler must be GCC.
set -eu
cd "$(dirname "$0")/.."
python=$(cd "${VENV:-.venv}" && pwd)/bin/python
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
trap 'exit 1' INT TERM

# The times are kept, so that Cython translates only what has changed since the last build.
{
    find ./*.py ./*.toml ./*.md plast_uring tests -type f ! -name '*.so' ! -name '*.pyc'
    [ ! -d build/plast_uring ] || find build/plast_uring -type f
} | tar -cf - --format=posix -T - | tar -xf - -C "$scratch"
cd "$scratch"
mkdir reports simulation

export CC="${CC:-gcc}" PLAST_URING_BUILD=uring
export CFLAGS="-O0 -fno-wrapv -fsanitize=address,undefined -fno-sanitize-recover=all"
"$python" setup.py build_ext --inplace >build.log 2>&1 || { cat build.log; exit 1; }

# Python is built without the sanitizer, so that is loaded first, with C++'s library for Arrow's exceptions.
# Python frees little at exit; test_lifetime.py looks for leaks. SIGBUS belongs to the mmap backend.
preload="$($CC -print-file-name=libasan.so) $($CC -print-file-name=libstdc++.so.6)"
export ASAN_OPTIONS="detect_leaks=0:handle_sigbus=0:log_path=$scratch/reports/asan"
export UBSAN_OPTIONS="print_stacktrace=1:log_path=$scratch/reports/ubsan"
export PYTHONMALLOC=malloc PYTHONPATH="$scratch" SIMULATION_FOLDER="$scratch/simulation"

run() {
    status=0
    LD_PRELOAD=$preload "$python" "$@" || status=$?
    if [ $status != 0 ] || [ -n "$(ls reports)" ]; then
        find reports -type f -exec cat {} + >&2
        exit 1
    fi
}

run -c '
import pathlib
from plast_uring.engine import _uring, backend
module = pathlib.Path(_uring.__file__).read_bytes()
assert b"__asan_report" in module and b"__ubsan_handle" in module, f"{_uring.__file__} has no sanitizers"
assert backend.uring_problem() is None, backend.uring_problem()'
run tests/support/simulation.py engine 0 500
run tests/support/simulation.py loader 0 150
# --capture=sys, or what a sanitizer prints as it ends the process would be lost.
run -m pytest --quiet --capture=sys -p no:cacheprovider --basetemp="$scratch/tmp" \
    tests/engine/test_engine.py \
    tests/engine/test_auto_backend.py \
    tests/loader/test_faults.py::test_a_file_that_shrinks_gives_an_error_and_no_wrong_batch \
    tests/loader/test_faults.py::test_an_id_is_never_wrapped \
    tests/deliver/test_kernel.py::test_the_kernel_writes_the_oracles_fields \
    tests/order/test_order.py::test_orders_never_change \
    "tests/loader/test_any_loader.py::test_any_loader_gives_the_oracles_batches[plast_uring]" \
    "tests/loader/test_any_loader.py::test_any_loader_gives_the_oracles_batches[megatron]" \
    "tests/loader/test_any_loader.py::test_any_loader_gives_the_oracles_batches[mds]" \
    "tests/loader/test_any_loader.py::test_any_loader_gives_the_oracles_batches[raw]"
