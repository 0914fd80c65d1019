PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint chat soak bench

demo: $(VENV)/.core
	$(BIN)/ebbstore demo

test: $(VENV)/.dev
	$(BIN)/pytest -n 3 $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

chat: $(VENV)/.dev
	$(BIN)/python examples/chat/app.py

soak: $(VENV)/.dev
	$(BIN)/python -m tests.faults.soak --kills 1000 $(ARGS)

bench: $(VENV)/.bench
	$(BIN)/pytest benchmarks --quiet --benchmark-quiet --timeout 900 $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
