PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OTHERS := .venv-others
LOOP := remoteobj/_step/loop_c.c
PIP := $(BIN)/python -m pip install --quiet
HERMETIC := $(BIN)/python tools/hermetic.py
# With FULL=1, a test target leaves out no case. tests/conftest.py says what is left out otherwise.
PYTEST_OPTIONS := -q $(if $(FULL),--full)
# More jobs than cores, because most tests wait for a process or a time limit.
PYTEST := $(BIN)/pytest $(PYTEST_OPTIONS) -n 4 --dist worksteal
INCLUDE = $(shell $(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')
COMPILE = $(CC) -shared -fPIC -I$(INCLUDE)
# All that need no library but Gymnasium.
CORE_TESTS := $(addprefix tests/,backends batch copying envs host inherit logs pool proxy step \
		wire workers) \
	$(addprefix --ignore=tests/,batch/test_branches.py proxy/test_lxml.py \
		envs/test_gymnasium.py envs/test_pettingzoo.py envs/test_textworld.py)
# What runs again on the Python twin of the compiled loop.
ifdef FULL
TWIN_TESTS := $(addprefix tests/,batch envs step workers/test_interrupts.py \
	workers/test_restarts.py compat/test_gymnasium.py)
else
TWIN_TESTS := tests/step tests/batch/test_layouts_agree.py
endif

.PHONY: demo docs reference test test-all test-rest test-ray test-core test-newest test-bounds \
	test-free-threaded test-windows test-sanitized release-check other-pythons lint soak stress \
	bench bench-ray

demo: $(VENV)/.demo
	$(BIN)/python examples/train_text_agent.py $(GAMES)

reference: $(VENV)/.docs
	$(BIN)/python tools/reference.py

docs: reference
	$(BIN)/mkdocs build

test: $(VENV)/.test $(OTHERS)/numpy1/.made
	$(BIN)/python -c 'from examples.games import make_games; make_games()'
	$(BIN)/python -m compileall -q remoteobj tests # Or each new worker may compile them again.
	$(PYTEST)

test-all: test test-rest test-ray test-sanitized test-newest test-windows

# It goes on after a failure, so that one long run reports them all. The targets that CI does not
# run come first, because they are the likeliest to fail.
release-check:
	$(MAKE) --keep-going FULL=1 test-free-threaded test-bounds test lint test-ray test-windows \
		test-rest test-sanitized

test-rest: $(VENV)/.test-all $(OTHERS)/old-gym/.made $(OTHERS)/newest/.made
	REMOTEOBJ_PURE_PYTHON=1 $(PYTEST) $(TWIN_TESTS)
	$(PYTEST) --extended

# It has no network, so every environment that its tests use must be made first.
test-ray: $(VENV)/.test-all $(addprefix $(OTHERS)/,numpy1/.made old-gym/.made newest/.made)
	$(HERMETIC) $(BIN)/pytest $(PYTEST_OPTIONS) --ray

# Environments for `ProcessBackend(python=...)`. All but the first need micromamba.
CONDA_CREATE = rm -rf $(@D) && micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) \
	--override-channels --channel conda-forge pip
INSTALL_THERE = $(@D)/bin/python -m pip install --quiet
$(OTHERS)/numpy1/.made:
	$(PYTHON) -m venv --clear $(@D)
	$(INSTALL_THERE) 'numpy==1.26.*; python_version < "3.13"' gymnasium==0.29.1
	touch $@

$(OTHERS)/old-gym/.made:
	$(CONDA_CREATE) python=3.9
	$(INSTALL_THERE) gym==0.23.1 numpy==1.22.4 pygame
	touch $@

$(OTHERS)/newest/.made:
	$(CONDA_CREATE) python=3.14
	$(INSTALL_THERE) numpy
	touch $@

# The compiled loop under AddressSanitizer, in a copy of the package.
SANITIZED := build/sanitized
test-sanitized: $(VENV)/.test
	rm -rf $(SANITIZED) && mkdir -p $(SANITIZED) && cp -r remoteobj tests pyproject.toml $(SANITIZED)
	rm -f $(SANITIZED)/remoteobj/_step/*.so
	$(COMPILE) -g -fsanitize=address,undefined -fno-sanitize-recover=all $(LOOP) \
		-o $(SANITIZED)/$(LOOP:.c=.so)
	cd $(SANITIZED) && LD_PRELOAD=$$($(CC) -print-file-name=libasan.so) PYTHONMALLOC=malloc \
		ASAN_OPTIONS=detect_leaks=0 $(abspath $(BIN))/python -m pytest -q --full tests/step/test_loop.py

# Windows CPython under Wine. Needs wine and micromamba.
WINDOWS := .venv-windows
WINDOWS_TESTS := $(filter-out $(addprefix tests/,backends copying inherit logs wire),$(CORE_TESTS)) \
	$(addprefix tests/,backends/windows backends/test_start.py wire/test_errors.py \
		compat/test_gymnasium.py) --ignore=tests/batch/test_snapshots.py
test-windows: $(WINDOWS)/.installed
	$(HERMETIC) tools/wine.sh $(WINDOWS) -m pytest $(PYTEST_OPTIONS) -n 3 --dist worksteal \
		--timeout 400 -p no:cacheprovider $(WINDOWS_TESTS)

$(WINDOWS)/.installed: setup.cfg | $(BIN)/python
	rm -rf $(WINDOWS)
	micromamba create --quiet --yes --prefix $(CURDIR)/$(WINDOWS)/python --platform win-64 \
		--override-channels --channel conda-forge python=3.11
	$(PIP) --target $(WINDOWS)/python/Lib/site-packages --platform win_amd64 --python-version 3.11 \
		--only-binary :all: anyio cloudpickle colorama gymnasium hypothesis minigrid numpy psutil \
		pytest pytest-timeout pytest-xdist tqdm
	touch $@

# For other Pythons: make test-core PYTHON=python3.13 VENV=.venv-3.13
test-core: $(VENV)/.test-core
	$(PYTEST) $(CORE_TESTS)

# The caller on the newest Python, with and without the GIL. Both need micromamba.
NEWEST := .venv-3.14
NEWEST_TESTS := tests/pool tests/proxy tests/step tests/backends/test_systems.py \
	tests/workers/test_interrupts.py::TestOtherThreadsGoOn --ignore=tests/proxy/test_lxml.py
test-newest: $(NEWEST)/.made
	$(MAKE) test-core VENV=$(NEWEST) CORE_TESTS='$(NEWEST_TESTS)'

$(NEWEST)/.made:
	$(CONDA_CREATE) python=3.14 python-gil
	touch $@

# Without the tests of the compiled loop, because importing it would turn the GIL back on.
FREE_THREADED := .venv-3.14t
test-free-threaded: $(FREE_THREADED)/.made
	$(MAKE) test-core VENV=$(FREE_THREADED) CORE_TESTS='$(CORE_TESTS) --ignore=tests/step/test_loop.py'

$(FREE_THREADED)/.made:
	$(CONDA_CREATE) python=3.14 python-freethreading
	touch $@

# All that `make test-all` takes from conda-forge.
other-pythons: $(OTHERS)/old-gym/.made $(OTHERS)/newest/.made $(NEWEST)/.made $(WINDOWS)/.installed

# The core on the newest Python, and on the oldest of all that setup.cfg allows.
OLDEST_PYTHON ?= python3.11
test-bounds: $(NEWEST)/.made .venv-oldest/.pinned
	$(MAKE) test-core VENV=$(NEWEST)
	$(MAKE) test-core VENV=.venv-oldest CORE_TESTS='$(CORE_TESTS) tests/compat/test_gymnasium.py'

.venv-oldest/.pinned: setup.cfg
	$(MAKE) .venv-oldest/.test-core PYTHON=$(OLDEST_PYTHON) VENV=.venv-oldest
	.venv-oldest/bin/python -m pip install --quiet minigrid \
		$$(sed -En 's/^ +(cloudpickle|numpy|gymnasium)>=/\1==/p' setup.cfg)
	touch $@

lint: $(VENV)/.test-all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --follow-imports silent remoteobj/_backends/windows
	$(BIN)/lint-imports
	$(COMPILE) -Wall -Wextra -Werror -fsyntax-only $(LOOP) benchmarks/floor_loop.c

soak: $(VENV)/.test-all
	$(BIN)/python -m tests.soak
	REMOTEOBJ_SOAK=1 $(PYTEST) --full tests/test_soak.py tests/workers -k 'soak or test_replacing'
	REMOTEOBJ_SOAK=1 $(PYTEST) --full --extended -m soak

stress: $(VENV)/.test-core
	$(BIN)/python tools/stress.py --full $(ARGS)

bench: $(VENV)/.bench $(VENV)/.pufferlib
	$(COMPILE) -O2 benchmarks/floor_loop.c -o benchmarks/floor_loop.so
	$(BIN)/python -m compileall -q remoteobj # As an installed package is.
	$(BIN)/python -m benchmarks $(ARGS)

bench-ray: $(VENV)/.bench
	$(HERMETIC) $(BIN)/python -m benchmarks.on_ray $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

EXTRAS := demo docs test-core test test-all bench
$(EXTRAS:%=$(VENV)/.%): $(VENV)/.%: setup.cfg $(LOOP) | $(BIN)/python
	$(PIP) --editable '.[$*]'
	touch $@

# First and pinned, so that a CPU build is used where pip is set up to find one.
$(VENV)/.test-all $(VENV)/.bench: | $(VENV)/.torch
$(VENV)/.torch: | $(BIN)/python
	$(PIP) torch==2.13.0
	touch $@

# Its own requirements pin a CUDA build of torch.
$(VENV)/.pufferlib: | $(BIN)/python
	$(PIP) --no-deps pufferlib-core
	touch $@
