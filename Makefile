PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# uv installs in seconds. It does not read pip's settings: for those, use make PIP=.venv/bin/pip.
PIP ?= VIRTUAL_ENV=$(VENV) $(BIN)/uv pip
# Without stored bytecode, every process would compile JAX's source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: train test quick suites accelerator lint

train: $(VENV)/.installed
	$(BIN)/python -m experiments.quickstart

test: $(VENV)/.installed-test
	$(BIN)/python -m pytest -n 2

quick: $(VENV)/.installed-test
	$(BIN)/python -m pytest -n 2 -m "not slow"

# In an environment of their own, as JaxMARL needs an older gymnax than the other tests do.
suites:
	$(MAKE) VENV=$(VENV)-suites $(VENV)-suites/.installed-suites
	$(VENV)-suites/bin/python -m pytest -n 2 tests/suites/test_*.py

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

$(BIN)/uv: | $(BIN)/python
	$(BIN)/python -m pip install --quiet uv

$(VENV)/.installed: pyproject.toml | $(BIN)/uv
	$(PIP) install --quiet --editable .
	touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/uv
	$(PIP) install --quiet --editable '.[$*]'
	touch $@
