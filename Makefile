# Each target works alone on a fresh clone: it needs only Python 3.11 to 3.13 and make.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist worksteal

.PHONY: install demo check test test-all lint reference

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/python train.py --config demo --out runs/demo
	$(BIN)/python eval.py runs/demo

check: lint
	$(PYTEST) -m 'not slow'

test: install
	$(PYTEST) -m 'not exhaustive'

test-all: install
	$(PYTEST)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: install
	$(BIN)/python docs/make_reference.py
