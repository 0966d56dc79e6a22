PYTHON ?= python3
BIN := .venv/bin
KIT := $(BIN)/kit

# Builds a stack, and gives its interpreter.
stack_python = "$$($(KIT) build $(1))"

.PHONY: run test test-all lint pairs bench

run: .venv/ready
	$(KIT) run

test: lint
	$(BIN)/pytest tests/host -m "not slow"
	$(call stack_python,stock) -m pytest tests/stack -m "not slow and not xla"
	$(call stack_python,xla) -m pytest tests/stack -m "not slow and xla"

test-all: test
	$(BIN)/pytest tests/host -m slow
	$(call stack_python,stock) -m pytest tests/stack -m "slow and not xla"
	$(call stack_python,xla) -m pytest tests/stack -m "slow and xla"
	$(call stack_python,xla-2.5) -m pytest tests/stack -m "not slow and xla"

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pairs: .venv/ready
	$(BIN)/python -m kit.runner.pairs

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@
