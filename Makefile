PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
LOWEST := $(VENV)/lowest
# The tests start hundreds of interpreters, and each would compile the whole package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint chat soak bench lowest releases

demo: $(VENV)/.core
	$(BIN)/ebbstore demo

test: $(VENV)/.dev
	$(BIN)/pytest -n 4 --dist worksteal $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

chat: $(VENV)/.dev
	$(BIN)/python examples/chat/app.py

soak: $(VENV)/.dev
	EBBSTORE_MATRIX=full $(BIN)/pytest -n 4 --dist worksteal
	$(BIN)/python -m tests.faults.soak --kills 3000 $(ARGS)
	$(BIN)/python -m tests.faults.power

bench: $(VENV)/.bench
	$(BIN)/pytest benchmarks --quiet --benchmark-quiet --timeout 900 $(ARGS)

# What each release stored, and the examples of its manual. They come from the releases' commits.
releases: $(VENV)/.dev
	$(BIN)/pytest tests/releases $(ARGS)

# The demo, and tests of each extra, on the lowest versions that pyproject.toml allows.
lowest:
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/pip install --quiet uv pytest pytest-timeout
	$(LOWEST)/bin/uv pip install --quiet --python $(LOWEST) --resolution lowest-direct \
		--editable ".[postgres,s3,web]"
	$(LOWEST)/bin/ebbstore demo >/dev/null
	$(LOWEST)/bin/pytest --quiet tests/postgres/test_restarts.py tests/bucket/test_object_deletion.py \
		tests/bucket/test_versions.py tests/web/test_stream_events.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
