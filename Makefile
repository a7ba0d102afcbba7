PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test

# make run HOST=0.0.0.0 serves colleagues too, read-only.
HOST = 127.0.0.1
PORT = 8501

run: .venv/installed
	$(BIN)/python -m perf serve --host $(HOST) --port $(PORT)

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	command -v chromium || command -v chromium-browser || command -v google-chrome || $(BIN)/playwright install chromium
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

.venv/installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -r requirements.txt
	$(BIN)/pip install --no-deps -e .
	touch $@

.venv/installed-dev: .venv/installed requirements-dev.txt
	$(BIN)/pip install -r requirements-dev.txt
	touch $@
