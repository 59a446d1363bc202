# The same tests on other releases: of the frameworks, Python, PyO3, ndarray, and dlferry itself.

NUMPY_VERSIONS := test-numpy-1-26 test-numpy-2-4

.PHONY: test-versions test-oldest test-torch-2-11 $(NUMPY_VERSIONS) test-operators-oldest \
	test-operators-newest test-abi3t free-env free-python test-free-threaded oldest-pyo3-modules \
	test-pyo3-oldest test-pyo3-between test-old-ndarray test-released test-released-manual

## test-versions: the tests on older and newer frameworks, Pythons, PyO3 and Rust
test-versions: test-oldest test-torch-2-11 $(NUMPY_VERSIONS) test-operators-oldest \
	test-operators-newest test-abi3t test-free-threaded test-pyo3-oldest test-pyo3-between test-msrv

# What PyTorch 2.6, JAX 0.4.38 and PyArrow 17 lack: DLPack's newer dtypes, PyTorch's exchange table
# and read-only tensors, and `__dlpack__` on a `pyarrow.Tensor`.
NEEDS_NEWER := float8 fp4 float4 complex32 saturate read_only_wrapper torch_table tuned_routes \
	allocates_nothing unfamiliar_torch pyarrow_buffer every_real_dtype under_a_byte

test-oldest: LEFT_OUT := $(NEEDS_NEWER)
test-oldest: MORE_TESTS := tests/wire/test_checkpoints.py \
	$(patsubst %,tests/convert/test_%.py,array_sources batches standard_pairs)
test-torch-2-11: LEFT_OUT := read_only_wrapper
test-torch-2-11: MORE_TESTS := tests/convert/test_convert_pairs.py

# PyTorch 2.6 and NumPy 1.26 have no wheels for Python 3.13 and later.
test-oldest test-torch-2-11: test-%: .build/%/.locked env
	$(call install,$(EXCHANGE_PROJECTS),--python $(<D),$(UNOPTIMISED))
	$(<D)/bin/python -m pytest -q $(BOUNDARY_TESTS) $(MORE_TESTS) $(call without,$(LEFT_OUT)) $(ARGS)

test-numpy-1-26: MORE_TESTS := tests/checker/test_check_numpy_1.py

$(NUMPY_VERSIONS): test-%: .build/%/.locked env
	$(call install,$(EXCHANGE_PROJECTS),--python $(<D))
	$(<D)/bin/python -m pytest -q $(patsubst %,tests/exchange/test_%.py,borrows example routes tensor) \
		$(patsubst %,tests/convert/test_%.py,convert convert_pairs) $(MORE_TESTS)

# PyO3 is compiled for one interpreter and one ABI, so each has a build folder of its own.
test-operators-oldest test-operators-newest: override export CARGO_TARGET_DIR := $(CARGO_TARGET_DIR)/recent
test-abi3t: override export CARGO_TARGET_DIR := $(CARGO_TARGET_DIR)/abi3t
FREE_TARGET := $(CARGO_TARGET_DIR)/free
test-free-threaded bench-threads: override export CARGO_TARGET_DIR := $(FREE_TARGET)

test-operators-oldest: .build/recent-torch-2-11/.ready
test-operators-newest: .build/recent-peers/.ready

# The training demo is left to `test-compiled`, since it takes minutes on unoptimised operators.
test-operators-oldest test-operators-newest:
	$(call install,. $(OPERATOR_PROJECTS) examples/extension,--python $(<D),$(UNOPTIMISED),$(<D))
	$(<D)/bin/python -m pytest -q $(IN_PARALLEL) $(OPERATOR_TESTS) $(call without,the_training_demo) \
		$(patsubst %,tests/operators/test_%.py,operators_compiled derivatives_jax) $(ARGS)

FETCHED_NEWEST_PYTHON := $(CURDIR)/.build/python3.15/bin/python3.15
NEWEST_PYTHON ?= $(or $(shell command -v python3.15),$(FETCHED_NEWEST_PYTHON))
ABI3T := .build/abi3t

$(FETCHED_NEWEST_PYTHON):
	$(call from_conda,python3.15,python=3.15,NEWEST_PYTHON=<CPython 3.15>)

$(ABI3T)/.ready: pyproject.toml uv.lock | $(UV) $(filter $(FETCHED_NEWEST_PYTHON),$(NEWEST_PYTHON))
	$(call sync,$(@D),abi3t,$(NEWEST_PYTHON))
	touch $@

test-abi3t: $(ABI3T)/.ready
	$(call install,$(EXCHANGE_PROJECTS),--python $(ABI3T),$(UNOPTIMISED) --features pyo3/abi3t-py315,$(ABI3T))
	$(ABI3T)/bin/python -m pytest -q $(BOUNDARY_TESTS) tests/exchange/test_newest.py \
		$(call without,rlmesh demo) $(ARGS)

FETCHED_PYTHON := $(CURDIR)/.build/python3.14t/bin/python3.14t
FREE_PYTHON ?= $(or $(shell command -v python3.14t),$(FETCHED_PYTHON))
FREE_VENV := $(CURDIR)/.build/free
FREE_PY := $(FREE_VENV)/bin/python

$(FETCHED_PYTHON):
	$(call from_conda,python3.14t,python-freethreading=3.14,FREE_PYTHON=<a free-threaded Python>)

$(FREE_PY): | $(UV) $(filter $(FETCHED_PYTHON),$(FREE_PYTHON))
	@$(FREE_PYTHON) -c 'import sys; sys.exit("t" not in sys.abiflags)' \
		|| { echo "FREE_PYTHON=$(FREE_PYTHON) is not a free-threaded Python"; exit 1; }
	$(UV) venv -q --clear --python $(FREE_PYTHON) $(FREE_VENV)

free-python: | $(FREE_PY)

# rlmesh and Polars have no free-threaded wheel.
$(FREE_VENV)/.ready: pyproject.toml uv.lock | $(FREE_PY)
	$(call sync,$(FREE_VENV),dev,$(FREE_PY)) $(addprefix --no-install-package=,rlmesh polars polars-runtime-32)
	touch $@

free-env: $(FREE_VENV)/.ready

# Some frameworks would turn the GIL back on, and hide the races.
test-free-threaded: free-env
	$(call install,$(ALL_PROJECTS),--python $(FREE_PY),$(UNOPTIMISED),$(FREE_VENV))
	PYTHON_GIL=0 $(FREE_PY) -m pytest -q --ignore tests/wire/test_rlmesh.py -k 'not rlmesh' \
		--ignore tests/convert/test_array_sources.py $(ARGS)

OLDEST_PYO3 := 0.27.0
BETWEEN_PYO3 := 0.28 0.29
PYO3_COPY := .build/pyo3-copy
PYO3_VENV := .build/dev

# $(call copy_with_pyo3,REQUIREMENT) copies the sources, and gives every manifest that requirement.
define copy_with_pyo3
rm -rf $(PYO3_COPY) && mkdir -p $(PYO3_COPY) && \
git ls-files -co --exclude-standard | tar -cT - | tar -xmC $(PYO3_COPY) && \
find $(PYO3_COPY) -name Cargo.toml | xargs sed -i.old -E \
	"s/^(pyo3 = (\{ version = )?)\"[^\"]*\"/\1\"$(1)\"/"
endef

# Cargo would take the copy's crates for the checkout's if they shared a build folder.
PYO3_TARGET := $(CARGO_TARGET_DIR)/pyo3
test-pyo3-between oldest-pyo3-modules: override export CARGO_TARGET_DIR := $(PYO3_TARGET)

oldest-pyo3-modules: $(PYO3_VENV)/.locked
	$(call copy_with_pyo3,=$(OLDEST_PYO3))
	$(call install,$(ALL_PROJECTS:%=$(PYO3_COPY)/%),--python $(PYO3_VENV),$(UNOPTIMISED),$(PYO3_VENV))

# Left out for faults of that PyO3: it drops the notes of an argument's `TypeError`, and aborts if a
# daemon thread leaves `Python::detach` during exit.
NEEDS_NEWER_PYO3 := 'convert/test_batches.py::test_a_mapping_that_is_unclear_is_refused[rules1' \
	'docs/test_docs.py::test_page[extension.md]' \
	'exchange/test_stress.py::test_exit_with_busy_daemon_threads[detached]' \
	'exchange/test_stress.py::test_exit_with_busy_daemon_threads[foreign'

# In the second part, the build on the oldest PyO3 stands where `test-released` has the release.
test-pyo3-oldest: oldest-pyo3-modules env package probe
	$(PYO3_VENV)/bin/python -m pytest -q $(NEEDS_NEWER_PYO3:%=--deselect=tests/%) $(ARGS)
	for first in released current; do \
		RELEASED_BUILD=$$(echo $(abspath $(PYO3_VENV))/lib/*/site-packages) FIRST_LOADED=$$first \
			$(PY) -m pytest -q tests/exchange/test_released.py || exit; \
	done

test-pyo3-between: env
	for release in $(BETWEEN_PYO3); do \
		$(call copy_with_pyo3,$$release) && \
		cargo check -q --manifest-path $(PYO3_COPY)/Cargo.toml -p dlferry-py -p dlferry \
			--features dlferry/experimental-inspect,dlferry/op || exit; \
	done

# The same tests from a user's crate, which is free to hold ndarray back.
OLD_NDARRAY := .build/old-ndarray

define OLD_NDARRAY_MANIFEST
package = { name = "old-ndarray", edition = "2024" }
features = { default = ["ndarray"], ndarray = ["dep:ndarray"] }
test = [{ name = "ndarray", path = "../../crates/dlferry/tests/adapter_ndarray.rs" }]
workspace = {}

[dependencies]
dlferry = { path = "../../crates/dlferry", features = ["ndarray"] }
ndarray = { version = ">=0.15", optional = true }
proptest = { version = "1", default-features = false, features = ["std"] }
endef

test-old-ndarray: export MANIFEST := $(OLD_NDARRAY_MANIFEST)
test-old-ndarray:
	mkdir -p $(OLD_NDARRAY)
	cd $(OLD_NDARRAY) && echo "$$MANIFEST" > Cargo.toml && cp ../../Cargo.lock . && \
	cargo fetch -q && for version in 0.15.6 0.16.1; do \
		cargo update ndarray --precise $$version && cargo test || exit; \
	done

# The commit of the last release.
RELEASED := aaf5a78

test-released-manual: .build/commits/$(RELEASED)/Cargo.toml env package example operators
	MANUAL=$(abspath $(<D)) $(PY) -m pytest -q tests/docs/test_docs.py::test_page \
		tests/docs/test_manual_rust.py -k 'not test_the_language' $(ARGS)

test-released: $(COMMITS)/$(RELEASED)/dlferry_probe package probe
	for first in released current; do \
		RELEASED_BUILD=$(abspath $(<D)) FIRST_LOADED=$$first \
			$(PY) -m pytest -q tests/exchange/test_released.py $(ARGS) || exit; \
	done
