PYTHON ?= python3
BIN := .venv/bin
KIT := $(BIN)/kit

# Without cached bytecode, each of the tests' many interpreters takes twice as long to start.
unexport PYTHONDONTWRITEBYTECODE

# Builds a stack, and gives its interpreter.
stack_python = "$$($(KIT) build $(1))"

# What `make test-all` runs. tests/conftest.py reads this line, and sorts the tests by it.
PARTS := quick e2e xla-2.5 ray ranks gaudi offline nightly selftest scripts compile releases architectures bisect models weights score device rest
TIER := quick
WORKERS := 3
STOCK := stock
# The corpus's libraries. docs/score.md gives its figures for these versions.
SCORE_STACK := stock $(addprefix --with ,torch==2.11.0 torchvision==0.26.0 timm==1.0.32 trl==1.21.0 \
	bitsandbytes==0.51.0 torchao==0.18.0 schedulefree==1.4.1 sentence-transformers==6.3.0 \
	lightning==2.6.6 torch-geometric==2.8.1)
SCORE := --jobs 2
TABLE_CASES := $(addsuffix /cpu,bert resnet llama sd2 t5 whisper bert-trainer llama-trainer \
	bert-ray resnet-ray llama-ray llama-ddp llama-fsdp2 qwen2-deepspeed) \
	$(addsuffix /xla-cpu,bert bert-trainer bert-multi llama-fsdp sd2-spmd)
# A tier may have no test for one of the interpreters, which pytest reports with 5.
in_tier = --tier $(TIER) || [ $$? = 5 ]
# The stacks have no pytest-xdist, so they start first, and the host's workers fill what is left.
ON_TWO_CORES := --jobs=2 --keep-going --output-sync=target --no-print-directory
CODE := Makefile pyproject.toml README.md CHANGELOG.md benchmarks constraints docs examples kit notebooks tests watch
PASSED := outputs/passed/$(firstword $(shell \
	find $(CODE) -type f ! -name '*.pyc' -exec cksum {} + | sort | cksum))

.PHONY: run test test-cuda test-e2e test-all test-host test-stock test-device test-xla lint pairs bench score check-table

run: .venv/ready
	$(KIT) run

test: .venv/ready
	$(MAKE) $(ON_TWO_CORES) test-stock-1 test-stock-2 test-xla lint test-host

test-e2e: .venv/ready
	$(MAKE) $(ON_TWO_CORES) TIER=e2e test-stock test-xla test-host test-device

# On a machine with a GPU. It installs nothing: PYTHON needs torch, transformers and pytest.
test-cuda:
	$(PYTHON) -m pytest tests/cuda --device cuda -rsP --show-capture=stdout

test-all:
	$(MAKE) --keep-going $(addprefix $(PASSED)/,$(PARTS))

$(PASSED)/%:
	$(MAKE) part-$*
	mkdir -p $(@D) && touch $@

part-quick: test ;
part-e2e: test-e2e ;
part-xla-2.5: .venv/ready
	OMP_NUM_THREADS=1 $(call stack_python,xla-2.5) -m pytest tests/stack -m xla --tier quick,e2e
part-ranks: .venv/ready
	$(MAKE) --keep-going TIER=ranks WORKERS=0 STOCK="stock --with deepspeed" test-host test-stock
part-device: .venv/ready
	$(MAKE) TIER=device test-device
part-score: .venv/ready
	HF_HUB_OFFLINE=1 $(MAKE) TIER=score STOCK="$(SCORE_STACK)" test-stock

# One test at a time: a suite takes every core by itself, and real weights most of the memory.
part-%:
	$(MAKE) --keep-going TIER=$* WORKERS=0 test-host test-stock test-xla

# An idle thread of torch would otherwise spin on the core that another test needs.
test-host: .venv/ready
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest tests/host -n $(WORKERS) --dist loadfile $(in_tier)

test-stock: .venv/ready
	OMP_NUM_THREADS=1 $(call stack_python,$(STOCK)) -m pytest tests/stack -m "not xla" $(HALF) $(in_tier)

# The quick tests in `stock` are over half of all the work, so each core takes every other file.
test-stock-%:
	$(MAKE) HALF="--half $*" test-stock

test-device: .venv/ready
	$(call stack_python,$(STOCK)) -m pytest tests/cuda --device cpu $(in_tier)

test-xla: .venv/ready
	OMP_NUM_THREADS=1 $(call stack_python,xla) -m pytest tests/stack -m xla $(in_tier)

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

score: .venv/ready
	$(call stack_python,$(SCORE_STACK)) -m benchmarks.score --download $(SCORE)

# Every workload that trains, and a script alone and on ranks. A failed case still has its row.
check-table: .venv/ready
	rm -rf outputs/check-table
	-$(KIT) run $(TABLE_CASES) --out outputs/check-table/workloads
	-$(KIT) run examples/tutorial/train.py --stack stock --out outputs/check-table/script
	-$(KIT) run tests/scripts/sharded_loop.py --stack stock --ranks 2 --out outputs/check-table/ranks -- ddp
	$(BIN)/python benchmarks/check_table.py outputs/check-table/* > docs/grids/checks.md

pairs: .venv/ready
	$(BIN)/python -m kit.host.execution.pairs

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@
