PYTHON ?= python3
BIN := .venv/bin

.PHONY: quickstart test lint install programs wheels

quickstart: install
	$(BIN)/realsys train examples/sums.yaml $(ARGS)

test: install programs
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: .venv/installed

.venv/installed: setup.py constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "realsys needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt -e '.[dev]'
	touch $@

programs:
	@sh tests/install-programs.sh

wheels: install
	$(BIN)/python benchmarks/gather_wheels.py $(ARGS)
