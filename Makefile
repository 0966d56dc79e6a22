PYTHON ?= python3
BIN := .venv/bin
KIT := $(BIN)/kit

# Builds a stack, and gives its interpreter.
stack_python = "$$($(KIT) build $(1))"

.PHONY: run test test-host test-stacks test-all lint pairs bench

run: .venv/ready
	$(KIT) run

# Two lanes, one for each core.
test: lint
	$(MAKE) --jobs=2 --keep-going test-host test-stacks

test-host: .venv/ready
	$(BIN)/pytest tests/host -m "not slow" > outputs/test-host.log; \
	status=$$?; cat outputs/test-host.log; exit $$status

test-stacks: export OMP_NUM_THREADS = 1
test-stacks: .venv/ready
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
	$(BIN)/mypy kit --exclude '^kit/(host/|__main__)' --cache-dir .mypy_cache/stack \
		--python-executable $(call stack_python,stock)
	$(BIN)/lint-imports

bench: .venv/ready
	$(BIN)/python benchmarks/speed.py
	$(call stack_python,stock) -m benchmarks.loader_restart

pairs: .venv/ready
	$(BIN)/python -m kit.host.execution.pairs

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@
