PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# Python compiles the few modules that are imported, which is quicker than pip compiling them all.
export PYTHONDONTWRITEBYTECODE :=

.PHONY: demo test lint

demo: $(VENV)/.core
	$(BIN)/bittrue demo

test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4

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
