# Every target sets up what it needs, given Rust and Python 3.11 or later.
# Each file in mk/ adds one area's targets, and hooks into the ones here with `::` rules.

PYTHON ?= python3
VENV ?= .venv
PY := $(abspath $(VENV))/bin/python
UV := $(abspath $(VENV))/bin/uv

# One build folder for the workspace and the extensions, so that they share dependencies.
export CARGO_TARGET_DIR ?= $(CURDIR)/target
export PYO3_PYTHON := $(PY)

# $(call install,FOLDER) builds the Python project in FOLDER and installs it.
install = PATH="$(abspath $(VENV))/bin:$$PATH" \
	$(UV) pip install -q --python $(PY) --no-build-isolation --no-deps --reinstall $(1)

.DEFAULT_GOAL := test
.NOTPARALLEL:
.PHONY: env package example demo test test-rust test-python test-full ci bench lint clean

env: $(VENV)/.dev

$(UV):
	$(PYTHON) -m venv $(VENV)
	$(PY) -m pip install -q uv

$(VENV)/.demo $(VENV)/.dev: $(VENV)/.%: pyproject.toml | $(UV)
	$(UV) pip install -q --python $(PY) --group $*
	touch $@

package: $(VENV)/.demo
	$(call install,.)

example: $(VENV)/.demo
	$(call install,./examples/extension)

demo: example
	$(PY) examples/demo.py

test:: test-rust test-python

# Each area adds its features, so that the crate is compiled once for them all.
TEST_FEATURES = half

test-rust:: env
	cargo test --workspace --exclude dlferry-py --features "$(addprefix dlferry/,$(TEST_FEATURES))"

test-python: env package example
	$(call install,./tests/extension)
	$(PY) -m pytest -q

test-full:: test

# What is too heavy for `make test`, but runs on every change.
ci:: env

bench:: env package example

lint:: env
	git ls-files -co --exclude-standard '*.rs' | xargs rustfmt --edition 2024 --check
	cargo clippy --workspace --all-targets -- -D warnings
	cargo clippy -p dlferry --all-targets -- -D warnings
	cargo clippy --manifest-path examples/extension/Cargo.toml -- -D warnings
	cargo clippy --manifest-path tests/extension/Cargo.toml -- -D warnings
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy

clean:
	rm -rf target .build $(VENV)

include $(wildcard mk/*.mk)
