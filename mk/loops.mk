# The loop engine: its benchmark, and many more random cases.

.PHONY: bench-loops kernels test-loops

TEST_FEATURES += rayon

bench:: bench-loops

## bench-loops: loops beside NumPy, PyTorch and ndarray; it takes BESIDE too
bench-loops: env example \
		$(or $(call beside_build,dlferry_example),kernels $(PEERS)/peer_rust_numpy_dlpark.so)
	$(call benchmark,loops)

kernels: env
	$(call install,bench/kernels)

test-full:: test-loops

# Optimised, since an optimiser could move arithmetic across a change of floating-point mode.
## test-loops: loops over many more random layouts, with every kind of kernel
test-loops:
	for level in scalar portable ""; do \
		DLFERRY_SIMD=$$level $(QUICK_RELEASE) PROPTEST_CASES=5000 \
			cargo test --release -p dlferry --features half,rayon --lib zip:: || exit; done
	$(QUICK_RELEASE) cargo test --release -p dlferry --features half,rayon --test float_mode --test loops

lint:: env
	cargo clippy --locked --manifest-path bench/kernels/Cargo.toml -- -D warnings
