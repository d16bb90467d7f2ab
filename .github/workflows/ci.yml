name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    env:
      CCACHE_MAXSIZE: 2G
      # Each run installs the compiler afresh, so its file's time says nothing.
      CCACHE_COMPILERCHECK: content
      # On a hosted runner, `pip install torch==2.13.0` brings the CUDA wheel and NVIDIA's
      # libraries, several GB. Without pip's cache, the disk holds them only once.
      PIP_NO_CACHE_DIR: "1"
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      # A saved cache never changes, so each commit saves its own and starts from the latest.
      - uses: actions/cache@v5
        with:
          path: ~/.cache/ccache
          key: ccache-ubuntu-24.04-${{ github.sha }}
          restore-keys: ccache-ubuntu-24.04-

      # It installs the system packages and torch that it needs.
      - name: Lint and test
        run: CCACHE_DIR="$HOME/.cache/ccache" .ci/run
