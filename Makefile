# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin

# The test packages are huge, so Python compiles only the modules that it meets, and must keep them.
unexport PYTHONDONTWRITEBYTECODE
.venv/.has-test .venv/.has-bench .venv/.has-ci: PIP_FLAGS := --no-compile

.PHONY: install test lint bench

install: .venv/.has-all

test: .venv/.has-test
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile

lint: .venv/.has-all .venv/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.has-bench
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet $(PIP_FLAGS) --editable '.[$*]'
	touch $@
