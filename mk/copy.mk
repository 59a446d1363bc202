# Copies and casts: the benchmark, the exhaustive tests, and the NEON kernels under an emulator.

.PHONY: bench-copies test-casts test-neon

bench:: bench-copies

## bench-copies: copies and casts beside memcpy, or with BESIDE=COMMIT beside that build
bench-copies: env package $(call beside_build,dlferry)
	$(call benchmark,copies)

test-full:: test-casts

QUICK_RELEASE := CARGO_PROFILE_RELEASE_LTO=off CARGO_PROFILE_RELEASE_CODEGEN_UNITS=16

# Many more random layouts, the other kernels against ml_dtypes, and all 2^32 float32 values.
## test-casts: every float32 value, and every kind of kernel
test-casts: env package
	$(QUICK_RELEASE) PROPTEST_CASES=10000 \
		cargo test --release -p dlferry --features rayon --lib engine::
	for level in scalar portable; do \
		DLFERRY_SIMD=$$level $(PY) -m pytest -q tests/test_cast.py tests/test_copy.py || exit; done
	$(PY) -m pytest -q tests/full/test_cast_every_float32.py

# For x86-64 Linux with micromamba, which fetches about 3 GB of tools from conda-forge. On an Arm
# machine, `make test` already runs these kernels.
NEON := $(CURDIR)/.build/neon
NEON_TARGET := aarch64-unknown-linux-gnu
NEON_SYSROOT := $(NEON)/tools/aarch64-conda-linux-gnu/sysroot
NEON_LIBGCC = $$(echo $(NEON)/tools/lib/gcc/aarch64-conda-linux-gnu/*)

$(NEON)/tools:
	@command -v micromamba > /dev/null || { echo "test-neon needs micromamba"; exit 1; }
	micromamba create -q -y -p $@ -c conda-forge \
		rust=1.94 rust-std-$(NEON_TARGET)=1.94 gcc_impl_linux-aarch64 qemu-execve-aarch64

## test-neon: the NEON kernels under qemu
test-neon: | $(NEON)/tools
	export PATH="$(NEON)/tools/bin:$$PATH" CARGO_TARGET_DIR=$(NEON)/target \
		$(QUICK_RELEASE) \
		CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-conda-linux-gnu-gcc \
		CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUSTFLAGS="-C link-arg=-Wl,-rpath,$(NEON_LIBGCC)" \
		CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="qemu-execve-aarch64 -L $(NEON_SYSROOT)" && \
	cargo test --release --target $(NEON_TARGET) -p dlferry --lib --test cast --test copy --test float_mode
