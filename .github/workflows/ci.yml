name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    # This image has rustup and conda, which is all that .ci/run needs.
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      # The test of Ray keeps its cluster in a network namespace, which this image denies to users.
      - run: sudo sysctl --write kernel.apparmor_restrict_unprivileged_userns=0
      - run: bash .ci/run

  # These runners have no GPU that Vulkan can be relied on to use, so the tests run on the CPU.
  quick:
    strategy:
      fail-fast: false
      matrix:
        runner: [windows-2025, macos-15]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    env:
      CARGO_INCREMENTAL: 0
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: rustup toolchain install
      - run: cargo xtask quick
      - name: Run a model from Python
        run: |
          MATURIN_PEP517_ARGS="--profile dev" python -m pip install ./crates/tachylite-python
          python - <<'END'
          import numpy, tachylite
          session = tachylite.InferenceSession("crates/tachylite/examples/dense.onnx")
          (y,) = session.run(None, {"x": numpy.float32([[5, 2]])})
          assert y.tolist() == [[3]], y
          END
