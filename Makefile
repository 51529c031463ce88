PYTHON ?= python3
# The version that development is pinned to. The package itself takes 2.11 and up.
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo test lint bench gpu

demo: .venv/installed
	$(BIN)/python examples/demo.py

test: .venv/installed
	$(BIN)/python -m pytest -q --numprocesses 2 --dist loadfile

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed
	$(BIN)/pip install --quiet --requirement benchmarks/requirements.txt
	$(BIN)/python benchmarks/report.py

# In the current environment, since a GPU node has its own torch and may have no network.
gpu:
	$(PYTHON) benchmarks/gpu.py $(OPTIONS)

.venv/installed: pyproject.toml tests/frameworks.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[dev]"
	$(BIN)/pip install --quiet --no-deps --requirement tests/frameworks.txt
	touch $@
