PYTHON ?= python3
VENV ?= .venv
FLOORS ?= .venv-floors
WITHOUT_EXTRAS := tests/methods/test_methods.py tests/analysis tests/cli/test_start.py tests/exporting \
	tests/numerics/test_training_memory.py tests/operators/test_against_runtime.py \
	tests/operators/test_recurrent.py tests/model/test_checkpoint.py tests/targets/test_target.py
BIN := $(VENV)/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4

# Python compiles the few modules that are imported, which is quicker than pip compiling them all.
export PYTHONDONTWRITEBYTECODE :=

.PHONY: demo test test-arm64 test-all test-floors lint docs other-cpus clients

demo: $(VENV)/.core
	$(BIN)/bittrue demo

test: $(VENV)/.dev
	$(PYTEST) -m "not slow"

# The exactness cases again, with each file also run on two emulated Arm64 CPUs.
test-arm64: other-cpus
	OTHER_CPUS="cortex-a72 neoverse-n1" $(PYTEST) tests/operators tests/numerics/test_cpus.py tests/backends/test_litert.py \
		tests/numerics/test_blocks.py tests/model/test_generation.py::test_other_cpus_give_the_same_bits
	OTHER_CPUS="Haswell cortex-a72" $(PYTEST) tests/numerics/test_pairs.py

test-all: test-arm64 clients
	$(PYTEST)
	OMP_NUM_THREADS=1 $(BIN)/python tests/pytorch_samples.py

# The oldest releases that pyproject.toml allows, with no extras, in an environment of their own.
test-floors:
	$(PYTHON) -m venv $(FLOORS)
	$(FLOORS)/bin/python tests/floors.py > $(FLOORS)/floors.txt
	$(FLOORS)/bin/pip install -q --no-compile -c $(FLOORS)/floors.txt -e . pytest pytest-xdist hypothesis
	$(FLOORS)/bin/bittrue demo -o $(FLOORS)/demo
	OMP_NUM_THREADS=1 $(FLOORS)/bin/pytest -q -n auto --maxprocesses 4 -m "not slow" $(WITHOUT_EXTRAS)

other-cpus: $(VENV)/.other-cpus

clients: $(VENV)/.clients

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(BIN)/mkdocs build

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

$(VENV)/.clients: $(VENV)/.dev tests/clients/environments.py
	$(BIN)/python tests/clients/environments.py
	touch $@
