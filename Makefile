PYTHON ?= python3
BIN := .venv/bin

.PHONY: quickstart test lint install programs wheels

quickstart: .venv/core
	$(BIN)/realsys train examples/sums.yaml $(ARGS)

test: install programs
	$(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: .venv/installed

# The quickstart needs no extra. Python compiles the modules that are imported, which are a small part of all.
.venv/installed: EXTRAS := [dev]
.venv/core .venv/installed: setup.py constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "realsys needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile -c constraints.txt -e '.$(EXTRAS)'
	touch .venv/core $@

programs:
	@sh tests/install-programs.sh

wheels: install
	$(BIN)/python benchmarks/gather_wheels.py $(ARGS)
