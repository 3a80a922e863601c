name: CI

on: [push, pull_request]

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      CCACHE_DIR: ${{ github.workspace }}/build-ccache
    steps:
      - uses: actions/checkout@v4
      # ./dev takes PyTorch from conda-forge, and MLIR too where apt lacks it.
      - uses: mamba-org/setup-micromamba@v2
      - uses: actions/cache@v4
        with:
          path: build-ccache
          key: ccache-${{ github.sha }}
          restore-keys: ccache-
      - run: .ci/run
