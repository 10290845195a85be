PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: train test quick suites accelerator lint

train: $(VENV)/.installed
	$(BIN)/python -m experiments.quickstart

test: $(VENV)/.installed-test
	$(BIN)/python -m pytest -n 2 --dist loadfile

quick: $(VENV)/.installed-test
	$(BIN)/python -m pytest -n 2 --dist loadfile -m "not slow"

# In an environment of their own, as JaxMARL needs an older gymnax than the other tests do.
suites:
	$(MAKE) VENV=$(VENV)-suites $(VENV)-suites/.installed-suites
	$(VENV)-suites/bin/python -m pytest -n 2 --dist loadfile tests/suites/test_*.py

# Where jaxgae's dependencies are installed already, this installs nothing and needs no network.
accelerator:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m experiments.benchmarks.accelerator $(OPTIONS)

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "jaxgae needs Python 3.11 or newer: try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
