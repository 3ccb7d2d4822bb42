# A tag drafts a release of the command, the C library and the wheel. A run by hand only builds them.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  build:
    strategy:
      matrix:
        # What is built on Linux needs the runner's glibc or a later one, so the oldest runner is used.
        include:
          - { runner: ubuntu-22.04, platform: linux-x86_64 }
          - { runner: ubuntu-22.04-arm, platform: linux-aarch64 }
          - { runner: windows-2025, platform: windows-x86_64 }
          - { runner: macos-15, platform: macos-aarch64 }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 120
    env:
      NAME: tachylite-${{ matrix.platform }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: rustup toolchain install
      - name: Build the command
        run: |
          cargo install --locked --no-track --path crates/tachylite-cli --root "$NAME"
          "$NAME/bin/tachylite" test --target cpu tests/cases/dynamic_batch_and_sequence_self_attention
      - name: Build the C library
        run: cargo xtask c-library --prefix "$NAME"
      - name: Build the wheel
        run: |
          python -m pip install "maturin>=1.16,<2"
          maturin build --release --locked --manifest-path crates/tachylite-python/Cargo.toml --out dist
          python -m pip install dist/*.whl
          python -c "import tachylite"
      - name: Pack the command and the library
        run: |
          cp README.md LICENSE-APACHE LICENSE-MIT "$NAME"
          if [ "$RUNNER_OS" = Windows ]; then
            7z a "dist/$NAME.zip" "$NAME"
          else
            tar -czf "dist/$NAME.tar.gz" "$NAME"
          fi
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.platform }}
          path: dist
          if-no-files-found: error

  draft:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes -- *
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
