PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: run test test-delivery test-cluster bench lint install

# Options go in ARGS: make run ARGS="--data visdial --models a"
run: $(INSTALLED)
	$(BIN)/flipdial run $(ARGS)

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

# The package, the page and MLflow's server. It needs git, and Chromium on PATH or in CHROMIUM.
test-delivery: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist loadfile tests/delivery $(ARGS)

test-cluster: $(INSTALLED)
	$(BIN)/python infra/local_stack.py install
	$(BIN)/pytest tests/cluster $(ARGS)

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit("FlipDial needs Python 3.11 or newer: make PYTHON=python3.11" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@
