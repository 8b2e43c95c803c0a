PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test quick lint install

# Its state stays in .demo; remove that folder to tune from nothing again.
demo: export FARM_HOME := $(CURDIR)/.demo
demo: install
	$(BIN)/farm tune jobs/quickstart.yaml
	$(BIN)/farm pull-database --out .demo/winners
	$(BIN)/farm verify .demo/winners --campaign jobs/quickstart.yaml
	@echo "To browse these results: FARM_HOME=.demo $(BIN)/farm ui"

test: install
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(PYTEST_ARGS)

quick: install
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m 'not slow and not gpu' $(PYTEST_ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
