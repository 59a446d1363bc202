# Free-threaded CPython, and lifetimes under stress.

.PHONY: bench-threads free-env free-python test-free-threaded test-stress

test-full:: test-free-threaded test-stress

bench:: bench-threads

test-stress: env package example
	$(call install,./tests/extension)
	$(PY) -m pytest -q tests/full/test_long_stress.py $(ARGS)

FETCHED_PYTHON := $(CURDIR)/.build/python3.14t/bin/python3.14t
FREE_PYTHON ?= $(or $(shell command -v python3.14t),$(FETCHED_PYTHON))
FREE_VENV := $(CURDIR)/.build/free
FREE_PY := $(FREE_VENV)/bin/python

$(FETCHED_PYTHON):
	$(call from_conda,python3.14t,python-freethreading=3.14,FREE_PYTHON=<a free-threaded Python>)

# PyO3 is compiled for one interpreter, so this one has a build folder of its own.
FREE_BUILD = PATH="$(FREE_VENV)/bin:$$PATH" PYO3_PYTHON=$(FREE_PY) \
	CARGO_TARGET_DIR=$(CARGO_TARGET_DIR)/free

$(FREE_PY): | $(UV) $(filter $(FETCHED_PYTHON),$(FREE_PYTHON))
	@$(FREE_PYTHON) -c 'import sys; sys.exit("t" not in sys.abiflags)' \
		|| { echo "FREE_PYTHON=$(FREE_PYTHON) is not a free-threaded Python"; exit 1; }
	$(UV) venv -q --clear --python $(FREE_PYTHON) $(FREE_VENV)

free-python: | $(FREE_PY)

# rlmesh has no free-threaded wheel.
$(FREE_VENV)/.ready: pyproject.toml | $(FREE_PY)
	echo rlmesh > $(FREE_VENV)/excluded.txt
	$(UV) pip install -q --python $(FREE_PY) --group dev --excludes $(FREE_VENV)/excluded.txt
	touch $@

free-env: $(FREE_VENV)/.ready

# $(call free_install,FOLDER,PROFILE) is `install` for that environment.
free_install = $(FREE_BUILD) MATURIN_PEP517_ARGS="--profile $(2)" \
	$(UV) pip install -q --python $(FREE_PY) --no-build-isolation --no-deps --reinstall $(1)

# Some frameworks would turn the GIL back on, and hide the races.
test-free-threaded: free-env
	$(foreach project,. ./examples/extension ./examples/cuda ./tests/extension, \
		$(call free_install,$(project),dev) &&) true
	PYTHON_GIL=0 $(FREE_PY) -m pytest -q --ignore tests/test_rlmesh.py -k 'not rlmesh' $(ARGS)

bench-threads: free-env
	$(call free_install,./examples/extension,release)
	$(FREE_PY) bench/threads.py $(ARGS)
