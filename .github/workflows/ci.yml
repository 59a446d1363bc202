name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  linux:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", command: .ci/run }
          - { python: "3.12", command: make test test-stress test-released }
          - { python: "3.12", command: make test-install test-msrv test-cross test-workflow }
          - { python: "3.14t", command: make test-free-threaded }
    name: ${{ matrix.command }} (${{ matrix.python }})
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # test-released builds an earlier commit
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      # A new Rust brings new lints.
      - uses: dtolnay/rust-toolchain@1.95.0
        with:
          components: clippy, rustfmt
      - uses: taiki-e/install-action@valgrind
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Make room for PyTorch and the builds
        uses: jlumbroso/free-disk-space@v1.3.1
        with:
          large-packages: false
          swap-storage: false
      - run: ${{ matrix.command }}

  # The makefiles and some tests assume Linux, so these run the portable part directly.
  other-systems:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: dtolnay/rust-toolchain@stable
      - run: cargo test -p dlferry --features half,rayon,rlmesh,safetensors,shared-memory
      - run: pip install . ./examples/extension ./tests/extensions/probe
      - run: pipx run uv export -q --frozen --only-group dev --no-hashes -o constraints.txt
      - run: >-
          pip install -c constraints.txt
          hypothesis jax ml_dtypes numpy pillow pyarrow pytest torch
      - run: >-
          pytest -q tests/exchange/test_borrows.py tests/convert/test_cast.py tests/convert/test_convert_pairs.py
          tests/convert/test_copy.py tests/exchange/test_lifetimes.py tests/exchange/test_stress.py tests/exchange/test_torch.py

  miri:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: dtolnay/rust-toolchain@nightly
        with:
          components: miri
      - run: cargo miri test -p dlferry --test core
        env:
          MIRIFLAGS: -Zmiri-disable-isolation
          PROPTEST_CASES: "8"
