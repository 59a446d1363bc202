# Tensors on the wire, in files and between processes.

WIRE_FEATURES := rlmesh safetensors shared-memory

.PHONY: bench-wire example-ray example-resnet resnet test-dask test-ray test-resnet wire-env

TEST_FEATURES += $(WIRE_FEATURES)

lint:: env
	for feature in $(WIRE_FEATURES); do \
		cargo clippy -p dlferry --all-targets --features $$feature -- -D warnings || exit; \
	done
	cargo clippy --manifest-path examples/resnet/Cargo.toml -- -D warnings

bench:: bench-wire

bench-wire: env package
	$(PY) bench/wire.py $(ARGS)

# Ray, Dask and timm pin versions of their own, so they stay out of the main environment.
WIRE_VENV := .build/wire
WIRE_PY := $(abspath $(WIRE_VENV))/bin/python

# $(call wire_install,FOLDER) is `install` for that environment.
wire_install = PATH="$(abspath $(WIRE_VENV))/bin:$$PATH" \
	$(UV) pip install -q --python $(WIRE_PY) --no-build-isolation --no-deps --reinstall $(1)

$(WIRE_VENV)/.ready: pyproject.toml mk/wire.mk | $(UV)
	$(UV) venv -q --clear --python $(PY) $(WIRE_VENV)
	$(UV) pip install -q --python $(WIRE_PY) --group demo 'dask[distributed]' psutil pytest ray timm
	touch $@

wire-env: $(WIRE_VENV)/.ready
	$(call wire_install,.)
	$(call wire_install,./examples/extension)

resnet: $(WIRE_VENV)/.ready
	$(call wire_install,./examples/resnet)

test-full:: test-dask test-ray test-resnet

test-resnet: resnet

test-dask test-ray test-resnet: test-%: wire-env
	$(WIRE_PY) -m pytest -q tests/full/test_$*.py

example-ray: wire-env
	$(WIRE_PY) examples/ray/preprocess.py

example-resnet: resnet
	$(WIRE_PY) examples/resnet/classify.py $(ARGS)
