PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
HERMETIC := $(BIN)/python tools/hermetic.py
CORE_TESTS := tests/wire tests/proxy tests/batch tests/faults

.PHONY: demo test test-core lint soak stress bench bench-ray

demo: $(VENV)/.demo
	$(BIN)/python examples/train_text_agent.py $(GAMES)

test: $(VENV)/.test
	$(BIN)/pytest -q
	$(HERMETIC) $(BIN)/pytest -q --ray

# For other Pythons: make test-core PYTHON=python3.13 VENV=.venv-3.13
test-core: $(VENV)/.test-core
	$(BIN)/pytest -q $(CORE_TESTS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: $(VENV)/.test-core
	$(BIN)/python -m tests.soak

stress: $(VENV)/.test-core
	$(BIN)/python tools/stress.py $(ARGS)

bench: $(VENV)/.bench $(VENV)/.pufferlib
	$(BIN)/python -m benchmarks $(ARGS)

bench-ray: $(VENV)/.bench
	$(HERMETIC) $(BIN)/python -m benchmarks.on_ray $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo $(VENV)/.test-core $(VENV)/.test $(VENV)/.bench: $(VENV)/.%: setup.cfg | $(BIN)/python
	$(PIP) --editable '.[$*]'
	touch $@

# First and pinned, so that a CPU build is used where pip is set up to find one.
$(VENV)/.test $(VENV)/.bench: | $(VENV)/.torch
$(VENV)/.torch: | $(BIN)/python
	$(PIP) torch==2.13.0
	touch $@

# Its own requirements pin a CUDA build of torch.
$(VENV)/.pufferlib: | $(BIN)/python
	$(PIP) --no-deps pufferlib-core
	touch $@
