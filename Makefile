PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: install demo lint test test-all gpu-check

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -e ".[dev]"
	touch $@

demo: install
	$(BIN)/bus-seg demo

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest -n 2 --dist loadgroup -m "not large"

test-all: lint
	$(BIN)/pytest -n 2 --dist loadgroup

# It installs nothing, so that it checks the environment in which you train.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m experiments.gpu.check
