PYTHON ?= python3
VENV ?= .venv
# The release that the tests are known to pass on.
TORCH ?= torch==2.13.0

BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q --numprocesses=2

.PHONY: demo test test-all lint

demo: $(VENV)/.examples
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev
	KERAS_BACKEND=tensorflow $(PYTEST) -m "not slow"

test-all: test $(VENV)/.backends
	KERAS_BACKEND=tensorflow $(PYTEST) -m slow
	KERAS_BACKEND=jax $(PYTEST)
	KERAS_BACKEND=torch $(PYTEST)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.examples $(VENV)/.dev: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

$(VENV)/.backends: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev,jax,torch]" "$(TORCH)"
	touch $@
