PYTHON ?= python3
BIN := .venv/bin
OLDEST := .venv/oldest

.PHONY: run test lint pytest test-oldest test-library tables

# make run HOST=0.0.0.0 serves colleagues too; changes then need the operator's token.
HOST = 127.0.0.1
PORT = 8501

run: .venv/installed
	$(BIN)/python -m perf serve --host $(HOST) --port $(PORT)

# The tests start many processes, and each would compile the whole package again.
unexport PYTHONDONTWRITEBYTECODE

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

# The lowest version in each of pyproject.toml's ranges, with the oldest stack that the benchmark takes.
test-oldest: .venv/installed-dev
	$(BIN)/pip install uv
	$(BIN)/uv venv --clear --seed --python $(BIN)/python $(OLDEST)
	$(BIN)/uv pip install --python $(OLDEST) --resolution lowest-direct -e ".[cluster,nf4]" "bitsandbytes>=0.50" \
		$$($(BIN)/python -c "from perf.bench.stack import LOWEST; print(*map('>='.join, LOWEST.items()))")
	$(BIN)/uv pip install --python $(OLDEST) hatchling hypothesis import-linter liger-kernel playwright pytest pytest-xdist trl
	OMP_NUM_THREADS=1 $(OLDEST)/bin/pytest --numprocesses 2 --dist loadfile

# The library's tests, in an environment that holds only the oldest training stack.
# Its Triton's interpreter fails on NumPy 2.4.
test-library: .venv/installed-dev
	$(BIN)/pip install uv
	$(BIN)/uv venv --clear --seed --python $(BIN)/python $(OLDEST)
	$(BIN)/uv pip install --python $(OLDEST) hatchling hypothesis pytest pytest-xdist \
		torch==2.8.0 transformers==4.56.2 peft==0.17.1 huggingface-hub==0.34.0 bitsandbytes==0.47.0 \
		trl==0.23.0 liger-kernel==0.6.2 psutil==5.9.5 filelock==3.13.1 "numpy<2.4"
	$(BIN)/uv pip install --python $(OLDEST) --no-deps .
	OMP_NUM_THREADS=1 $(OLDEST)/bin/pytest --numprocesses 2 --dist loadfile tests/dora

.venv/installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -r requirements.txt
	$(BIN)/pip install --no-deps -e .
	touch $@

.venv/installed-dev: .venv/installed requirements-dev.txt
	$(BIN)/pip install -r requirements-dev.txt
	touch $@
