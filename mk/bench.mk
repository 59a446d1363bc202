# The benchmarks that need no GPU.
# Options go in ARGS: make bench-calls ARGS="--rounds 1000 --json calls.json"

# The peers are built for one Python, so they live in its environment, beside a file naming it.
PEERS := $(VENV)/peers
RUST_PEERS := rust-numpy-dlpark pyo3-dlpack dlpk
PEER_CXX = $(CXX) -std=c++20 -O3 -DNDEBUG -shared -fPIC -fvisibility=hidden -fno-stack-protector

.PHONY: bench-calls bench-conversions bench-copies bench-loops bench-operators bench-views \
	bench-wire bench-batches bench-checkpoints bench-threads bench-adapters bench-build kernels peers \
	bench-language

## bench-calls: a call beside other bindings, or with BESIDE=COMMIT beside that build
bench-calls: env example $(or $(call beside_build,dlferry_example),peers)
	$(call benchmark,calls)

bench-conversions: env package $(call beside_build,dlferry)
	$(call benchmark,conversions)

## bench-copies: copies and casts beside memcpy; it takes BESIDE too
bench-copies: env package $(call beside_build,dlferry)
	$(call benchmark,copies)

## bench-loops: loops beside NumPy, PyTorch and ndarray; it takes BESIDE too
bench-loops: env example \
		$(or $(call beside_build,dlferry_example),kernels $(PEERS)/peer_rust_numpy_dlpark.so)
	$(call benchmark,loops)

kernels: env
	$(call install,bench/kernels)

## bench-operators: operators beside the frameworks' own kernels; it takes BESIDE too
ifdef BESIDE
bench-operators: env operators example $(foreach module,operators example,$(call beside_build,dlferry_$(module)))
	$(call benchmark,operators)
else
bench-operators: override export CARGO_TARGET_DIR := $(CARGO_TARGET_DIR)/recent
bench-operators: .build/recent-peers/.ready
	$(call install,examples/operators examples/extension,--python $(<D),,$(<D))
	$(PEER_CXX) bench/peers/tvm_ffi_axpy.cpp -o $(<D)/axpy.so \
		$$($(<D)/bin/python -m tvm_ffi.config --cxxflags --ldflags --libs)
	$(<D)/bin/python bench/operators.py --peer $(<D)/axpy.so $(ARGS)
endif

## bench-language: operators and their derived gradients beside PyTorch, JAX and Numba
bench-language: override export CARGO_TARGET_DIR := $(CARGO_TARGET_DIR)/recent
bench-language: .build/recent-peers/.ready
	$(call install,examples/operators bench/kernels,--python $(<D),,$(<D))
	TORCHINDUCTOR_CACHE_DIR=$(CURDIR)/.build/inductor $(<D)/bin/python bench/language.py $(ARGS)

bench-wire: env package
	$(PY) bench/wire.py $(ARGS)

bench-batches: env package
	$(PY) bench/batches.py $(ARGS)

bench-checkpoints: models-env
	$(MODELS_PY) bench/checkpoints.py $(ARGS)

bench-threads: free-env
	$(call install,examples/extension,--python $(FREE_PY),--profile release,$(FREE_VENV))
	$(FREE_PY) bench/threads.py $(ARGS)

bench-adapters:
	cargo run --release --locked -p bench-adapters

bench-build: env
	$(PY) bench/builds.py

bench-views:
	cargo bench -q -p dlferry --bench views

peers: $(patsubst %,$(PEERS)/peer_%.so,$(subst -,_,$(RUST_PEERS)) nanobind tvm_ffi)

$(PEERS): | env
	mkdir -p $@
	touch $@/$$($(PY) -c 'import sys; print(sys.implementation.cache_tag)')

# $(call rust_peer,FOLDER,MODULE)
define rust_peer
$(PEERS)/$(2).so: $(wildcard bench/peers/$(1)/Cargo.* bench/peers/$(1)/src/*.rs) | $(PEERS)
	PYO3_BUILD_EXTENSION_MODULE=1 cargo build --release --locked \
		--manifest-path bench/peers/$(1)/Cargo.toml --target-dir $(CARGO_TARGET_DIR)/peers
	install $(CARGO_TARGET_DIR)/peers/release/lib$(2).so $$@
endef
$(foreach peer,$(RUST_PEERS),$(eval $(call rust_peer,$(peer),peer_$(subst -,_,$(peer)))))

$(PEERS)/peer_nanobind.so: bench/peers/nanobind.cpp | $(PEERS)
	nanobind=$$($(PY) -c 'import nanobind; print(nanobind.__path__[0])') && \
	$(PEER_CXX) -fno-strict-aliasing -DNB_COMPACT_ASSERTIONS \
		-I$$($(PY) -c 'import sysconfig; print(sysconfig.get_path("include"))') \
		-I$$nanobind/include -I$$nanobind/ext/robin_map/include \
		$< $$nanobind/src/nb_combined.cpp -o $@

$(PEERS)/peer_tvm_ffi.so: bench/peers/tvm_ffi.cpp | $(PEERS)
	$(PEER_CXX) $< $$($(PY) -m tvm_ffi.config --cxxflags --ldflags --libs) -o $@
