PYTHON ?= python3
BIN := .venv/bin
OLDEST := .venv/oldest

.PHONY: run test lint pytest test-oldest tables

# make run HOST=0.0.0.0 serves colleagues too; changes then need the operator's token.
HOST = 127.0.0.1
PORT = 8501

run: .venv/installed
	$(BIN)/python -m perf serve --host $(HOST) --port $(PORT)

# Side by side, since the tests often wait for a browser or a server.
test: .venv/installed-dev
	$(MAKE) --jobs 2 lint pytest

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

pytest: .venv/installed-dev
	command -v chromium || command -v chromium-browser || command -v google-chrome || $(BIN)/playwright install chromium
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

# After a change to the shipped results, the estimator or the catalog.
tables: .venv/installed-dev
	$(BIN)/python -m scripts.print_tables

# The lowest version in each of pyproject.toml's ranges, in an environment of its own.
test-oldest: .venv/installed-dev
	$(BIN)/pip install uv
	$(BIN)/uv venv --clear --seed --python $(BIN)/python $(OLDEST)
	$(BIN)/uv pip install --python $(OLDEST) --resolution lowest-direct -e ".[cluster,nf4]"
	$(BIN)/uv pip install --python $(OLDEST) hatchling hypothesis import-linter liger-kernel playwright pytest pytest-xdist trl
	OMP_NUM_THREADS=1 $(OLDEST)/bin/pytest --numprocesses 2 --dist loadfile

.venv/installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -r requirements.txt
	$(BIN)/pip install --no-deps -e .
	touch $@

.venv/installed-dev: .venv/installed requirements-dev.txt
	$(BIN)/pip install -r requirements-dev.txt
	touch $@
