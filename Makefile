# Each target sets up what it needs in .venv. All but `install` take their versions from constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
# Many tests wait for a timeout or a server, so a core has time for more than one worker.
PYTEST := $(BIN)/python -m pytest -n 3 --dist loadfile
TOOLS := $(CURDIR)/.tools
WITH_PROGRAMS := PATH="$(TOOLS)/minio/bin:$(TOOLS)/azurite/node_modules/.bin:$$PATH:/usr/sbin:$(TOOLS)/llama/bin"

# The test packages are huge, so Python compiles only the modules that it meets, and must keep them.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install test test-all programs lint bench tables lock

install: .venv/.installed

# The idle threads of torch and OpenBLAS would spin on the other workers' cores.
test: .venv/.has-test
	OMP_NUM_THREADS=1 $(PYTEST) -m "not heavy" $(ARGS)

test-all: .venv/.has-test-all
	@$(MAKE) --no-print-directory programs || echo "Going on: the tests that need a missing program will skip."
	$(WITH_PROGRAMS) $(PYTEST) $(ARGS)

programs:
	@$(WITH_PROGRAMS) scripts/install_programs.sh "$(TOOLS)"

lint: .venv/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.has-bench
	$(WITH_PROGRAMS) $(BIN)/python -m benchmarks $(ARGS)

tables: .venv/.has-test-all
	for script in scripts/*_table.py; do $(BIN)/python $$script || exit; done

lock: | $(BIN)/python
	$(PIP) --upgrade uv
	$(BIN)/uv pip compile pyproject.toml --extra bench --extra lint --group build --output-file constraints.txt \
		--quiet --upgrade --universal --python-version 3.11 --no-annotate --custom-compile-command "make lock"

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(PIP) --editable '.[all]'
	touch $@

# Older ones have no --build-constraint.
.venv/.pip: constraints.txt | $(BIN)/python
	$(PIP) --constraint constraints.txt --upgrade pip
	touch $@

.venv/.has-%: pyproject.toml .venv/.pip
	$(PIP) --no-compile --constraint constraints.txt --build-constraint constraints.txt --editable '.[$*]'
	touch $@
