#!/bin/sh
# test-trainers.sh NAME [PYTEST ARGUMENTS]: tests an adapter against its real trainer, in an environment of its own.
# tests/adapters/trainers/NAME.txt says what to install there: each line has the arguments of one `pip install`.
# The tests are tests/adapters/test_NAME.py, less a version after a hyphen. VENV names the environment to build on.
set -eu
cd "$(dirname "$0")/.."
name=$1 module=${1%%-*}
shift
base=$(cd "${VENV:-.venv}" && pwd)
wanted=tests/adapters/trainers/$name.txt
own=$base/trainers/$name

site() { "$1/bin/python" -c 'import site; print(site.getsitepackages()[0])'; }

if ! cmp -s "$wanted" "$own/installed.txt"; then
    "$base/bin/python" -c 'import torch' 2>/dev/null || "$base/bin/pip" install --quiet torch==2.13.0
    "$base/bin/python" -m venv --clear --without-pip "$own"
    echo "import site; site.addsitedir('$(site "$base")')" >"$(site "$own")/base.pth"
    grep -v '^#' "$wanted" | xargs -r -L 1 "$own/bin/python" -m pip install --quiet --only-binary=tokenizers
    cp "$wanted" "$own/installed.txt"
fi
PYTHONPATH=$(site "$own")${PYTHONPATH:+:$PYTHONPATH}  # before any other version of the trainer
export PYTHONPATH
TEST_EXTRAS="torch $module" exec "$own/bin/python" -m pytest "tests/adapters/test_$module.py" "$@"
