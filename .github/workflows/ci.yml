name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  linux:
    name: Linux, everything
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          # The tests run the snippets of the last release's manual.
          fetch-depth: 0
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # It fetches the Windows Python that runs under Wine.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: .ci/run

  platforms:
    name: ${{ matrix.os }}, Python ${{ matrix.python }}
    strategy:
      fail-fast: false
      matrix:
        # macos-15 is Apple Silicon. llvmlite has no wheel for Intel Macs.
        os: [windows-2025, macos-15, ubuntu-24.04-arm]
        python: ["3.11", "3.13"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install ".[test]"
      - run: kiln doctor
      - run: python examples/semantic_search.py
      - run: >-
          python -m pytest -n auto -m "not large and not stress"
          tests/api tests/artifacts tests/c_library tests/cli tests/emit tests/host tests/kernel tests/library
          tests/runtime tests/schedule tests/targets
