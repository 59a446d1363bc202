# Builds of earlier commits, from the repository's history, to test and time beside today's.

# They are kept in the environment, since some of them suit only one Python.
COMMITS := $(VENV)/commits

.PRECIOUS: .build/commits/%/Cargo.toml
.build/commits/%/Cargo.toml:
	@git cat-file -e $* || { echo "this clone lacks the commit $*; run git fetch --unshallow"; exit 1; }
	mkdir -p $(@D)
	git archive $* | tar -xm -C $(@D)

# Cargo would take a commit's crates for today's if they shared a build folder.
$(COMMITS)/%: override export CARGO_TARGET_DIR = $(abspath $(<D))/target

$(COMMITS)/%/dlferry: .build/commits/%/Cargo.toml | env
	$(call install,$(<D),--upgrade --target $(@D),--profile release)

$(COMMITS)/%/dlferry_example: .build/commits/%/Cargo.toml | env
	$(call install,$(<D)/examples/extension,--upgrade --target $(@D),--profile release)

$(COMMITS)/%/dlferry_operators: .build/commits/%/Cargo.toml | env
	$(call install,$(<D)/examples/operators,--upgrade --target $(@D),--profile release)

$(COMMITS)/%/dlferry_probe: .build/commits/%/Cargo.toml | env
	$(call install,$$(dirname $$(grep -rlx 'name = "dlferry-probe"' --include Cargo.toml $(<D)/tests)),--upgrade --target $(@D),$(UNOPTIMISED))

ifdef BESIDE
# By its hash, since a branch can move.
BESIDE_COMMIT := $(or $(shell git rev-parse -q --verify --short=7 '$(BESIDE)^{commit}'), \
	$(error BESIDE=$(BESIDE) is no commit in this clone))
endif

# $(call beside_build,MODULE) is what a benchmark needs first, if BESIDE names a commit.
beside_build = $(if $(BESIDE),$(COMMITS)/$(BESIDE_COMMIT)/$(1))

# $(call benchmark,NAME) runs bench/NAME.py, or times its rows beside that commit.
benchmark = $(PY) $(if $(BESIDE),bench/beside.py $(1) $(COMMITS)/$(BESIDE_COMMIT),bench/$(1).py) $(ARGS)
