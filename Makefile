PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4

# Python compiles the few modules that are imported, which is quicker than pip compiling them all.
export PYTHONDONTWRITEBYTECODE :=

.PHONY: demo test test-arm64 test-all lint other-cpus

demo: $(VENV)/.core
	$(BIN)/bittrue demo

test: $(VENV)/.dev
	$(PYTEST) -m "not slow"

# The exactness cases again, with each file also run on two emulated Arm64 CPUs.
test-arm64: other-cpus
	OTHER_CPUS="cortex-a72 neoverse-n1" $(PYTEST) tests/operators tests/numerics/test_cpus.py tests/backends/test_litert.py \
		tests/numerics/test_blocks.py tests/simulation/test_generation.py::test_other_cpus_give_the_same_bits
	OTHER_CPUS="Haswell cortex-a72" $(PYTEST) tests/numerics/test_pairs.py

test-all: test-arm64
	$(PYTEST)
	OMP_NUM_THREADS=1 $(BIN)/python tests/pytorch_samples.py

other-cpus: $(VENV)/.other-cpus

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q --no-compile -c constraints.txt -e .
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q --no-compile -c constraints.txt -e ".[dev]"
	touch $@ $(VENV)/.core

$(VENV)/.other-cpus: $(VENV)/.dev
	$(BIN)/python tests/other_cpus.py
	$(BIN)/python tests/xir.py
	touch $@
