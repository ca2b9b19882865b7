# `make demo` and `make test` each do all the set-up they need.
PYTHON ?= $(firstword $(foreach name,python3 python3.14 python3.13 python3.12 python3.11,$(shell \
	$(name) -c 'import sys; sys.version_info >= (3, 11) and print("$(name)")' 2>/dev/null)) python3)
VENV ?= .venv
BIN := $(VENV)/bin
comma := ,
# The tests start many interpreters, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE
COMPILED := $(shell find plast_uring -name '*.pyx' -o -name '*.pxd' -o -name '*.h')

.PHONY: demo test test-gpu test-trainers test-sanitized test-unprivileged lint bench-quick setup setup-dev clean

demo: setup
	$(BIN)/plast-uring demo

test: setup
	$(BIN)/python -m pytest --numprocesses=2 --dist=worksteal $(PYTEST_ARGS)

# Needs a GPU, and in the same environment CuPy and the CUDA builds of torch and JAX: docs/frameworks.md.
test-gpu: setup
	$(BIN)/python -m pytest -m gpu $(PYTEST_ARGS)

# Each adapter against its real trainer, in an environment of its own. TRAINERS=torchtitan picks one.
TRAINERS ?= $(basename $(notdir $(wildcard tests/adapters/trainers/*.txt)))
test-trainers: setup
	for name in $(TRAINERS); do VENV=$(VENV) sh scripts/test-trainers.sh $$name $(PYTEST_ARGS) || exit; done

# The engine's tests under AddressSanitizer and UBSan, and as a user who is not root, with a memlock limit.
test-sanitized: setup-dev
	VENV=$(VENV) sh scripts/sanitize.sh

test-unprivileged: setup
	VENV=$(VENV) sh scripts/unprivileged.sh

lint: setup-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(abspath $(BIN)):$$PATH" cython-lint $(filter-out %.h,$(COMPILED))
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# Runs each asv benchmark once on a little data, to see that it works. asv keeps a file in HOME.
bench-quick: setup-dev
	cd asv_bench && export HF_HOME="$${HF_HOME:-$$HOME/.cache/huggingface}" HOME="$$PWD/.asv" BENCH_QUICK=1 && \
		mkdir -p .asv && $(abspath $(BIN))/asv machine --yes >/dev/null && \
		$(abspath $(BIN))/asv run --python=same --launch-method=forkserver --quick --show-stderr --bench track_ratio

setup setup-dev:
	@sh scripts/system-packages.sh $(PYTHON) $(VENV)/.liburing
	@$(MAKE) --silent $(VENV)/$(if $(findstring dev,$@),.dev,.built)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# An install compiles everything, so the one with the tools for development counts for both.
$(VENV)/.built $(VENV)/.dev: pyproject.toml setup.py $(COMPILED) $(wildcard $(VENV)/.liburing) | $(BIN)/pip
	@echo "Building into $(VENV); this takes a minute or two"
	$(BIN)/pip install --quiet --editable '.[test$(if $(findstring .dev,$(@F)),$(comma)dev)]' $(PIP_ARGS)
	touch $(VENV)/.built $@

clean:
	rm -rf $(VENV) build plast_uring.egg-info asv_bench/.asv
	find plast_uring -name '*.so' -delete
