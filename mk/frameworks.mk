# The frameworks and the NumPy releases that `make test` leaves out, each in an environment of
# its own. The newest NumPy needs Python 3.12.

NUMPY_VERSIONS := 1.26 2.4
NUMPY_TESTS := $(patsubst %,tests/test_%.py,borrows convert convert_pairs example routes tensor)

.PHONY: test-more-frameworks test-numpy-versions

test-full:: test-more-frameworks test-numpy-versions

# $(call side_env,NAME,REQUIREMENTS) makes .build/NAME, with the package and both extensions.
define side_env
$(UV) venv -q --allow-existing --python $(PY) .build/$(1)
$(UV) pip install -q --python .build/$(1) --group dev $(2)
$(UV) pip install -q --python .build/$(1) --no-deps --reinstall $(TEST_WHEELS)/*.whl
endef

TEST_WHEELS := .build/test-wheels

.PHONY: test-wheels
test-wheels: env
	rm -rf $(TEST_WHEELS)
	for project in . examples/extension tests/extension; do \
		PATH="$(abspath $(VENV))/bin:$$PATH" $(UV) build -q --wheel --python $(PY) \
			--no-build-isolation --out-dir $(TEST_WHEELS) $$project || exit; \
	done

test-more-frameworks: test-wheels
	$(call side_env,more,tensorflow-cpu 'mlx[cpu]' onnxruntime)
	.build/more/bin/python -m pytest -q tests/full/test_more_frameworks.py \
		tests/full/test_check_more_frameworks.py

test-numpy-versions: $(addprefix test-numpy-,$(NUMPY_VERSIONS))

# The newest PyArrow refuses NumPy 1, so this also covers one that cannot import DLPack.
test-numpy-%: test-wheels
	$(call side_env,numpy-$*,'numpy==$*.*' $(if $(filter 1.%,$*),'pyarrow<22'))
	.build/numpy-$*/bin/python -m pytest -q $(NUMPY_TESTS) \
		$(if $(filter 1.%,$*),tests/full/test_check_numpy_1.py)
