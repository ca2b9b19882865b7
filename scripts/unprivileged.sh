#!/bin/sh
# Runs the engine's tests through io_uring as a user who is not root, with a memlock limit of 8 MiB.
# Started as root, it becomes `nobody`. VENV names an environment with the tests' packages.
set -eu
cd "$(dirname "$0")/.."
python=$(cd "${VENV:-.venv}" && pwd)/bin/python
scratch=$(mktemp -d /tmp/unprivileged.XXXXXX)
trap 'rm -rf "$scratch"' EXIT
trap 'exit 1' INT TERM
umask 022
chmod 755 "$scratch"
mkdir "$scratch/home"
cp -r --no-preserve=mode pyproject.toml plast_uring tests "$scratch"
path=$scratch
become=

ask() { "$python" -c "import os, sys, sysconfig; print($1)"; }

if [ "$(id -u)" = 0 ]; then
    become="setpriv --reuid=nobody --regid=$(id -g nobody) --clear-groups --inh-caps=-all --no-new-privs"
    chown nobody "$scratch/home"

    # What lies in a home that only root may enter is copied, less the large folders that these tests do not use.
    within_reach() {
        if $become test -r "$1"; then
            echo "$1"
        else
            copy=$(mktemp -d "$scratch/copy.XXXXXX")
            tar -C "$1" -cf - --anchored --exclude='./lib/python*/site-packages' --exclude='./lib/python*/test' \
                --exclude='./lib/python*/config-*' --exclude='*.opt-?.pyc' --exclude=./nvidia --exclude=./torch \
                --exclude=./triton --exclude=./jaxlib --exclude=./ray --exclude=./cupy --mode=a+rX . |
                tar -C "$copy" -xf -
            echo "$copy"
        fi
    }
    while read -r packages; do
        path=$path:$(within_reach "$packages")
    done <<END
$(ask '"\n".join(folder for folder in sys.path if folder.endswith("-packages"))')
END
    prefix=$(within_reach "$(ask 'os.path.realpath(sys.base_prefix)')")
    python=$prefix/$(ask 'os.path.relpath(os.path.realpath(sys.executable), os.path.realpath(sys.base_prefix))')
    export LD_LIBRARY_PATH="$prefix/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
fi

cd "$scratch"
HOME=$scratch/home TMPDIR=$scratch/home PYTHONPATH=$path PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
    prlimit --memlock=8388608 $become "$python" -c '
import os, pathlib, resource, sys
import numpy as np, pytest
import plast_uring as pu

status = dict(line.split(":", 1) for line in pathlib.Path("/proc/self/status").read_text().splitlines())
assert 0 not in os.getresuid(), "this is root"
assert not int(status["CapEff"], 16), "this user has capabilities, which may lift the limit"
assert resource.getrlimit(resource.RLIMIT_MEMLOCK) == (8 * 2**20, 8 * 2**20)

# The loaders of eight ranks, each with a ring of eight times the limit. None may fall back to mmap.
tokens = np.arange(2**20, dtype="u4")
tokens.tofile("home/tokens.bin")
data = pu.open_dataset("home/tokens.bin", dtype="u4")
options = {"seq_len": 2048, "batch_size": 4, "output": "tokens", "world_size": 8}
loaders = [pu.Loader(data, rank=rank, config=pu.Config(direct=rank < 4), **options) for rank in range(8)]
assert np.array_equal(np.sort([list(loader) for loader in loaders], axis=None), tokens)
assert {loader.backend for loader in loaders} == {"uring"}
print(f"user {os.getuid()}, memlock 8 MiB: eight loaders read through io_uring")
sys.exit(pytest.main(["--quiet", "-p", "no:cacheprovider", *sys.argv[1:]]))
' tests/engine/test_engine.py tests/loader/test_faults.py \
    -k 'not simulated_library and (test_engine or (not mmap and (shrinks or few_files or forked or leave_no)))'
