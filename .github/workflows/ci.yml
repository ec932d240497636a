name: CI

on:
  push:
    branches: [main]
  pull_request:

jobs:
  test:
    runs-on: ubuntu-22.04  # Later images forbid the user namespace that the cluster tests run in.
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        part: [newest, oldest, backends]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run ${{ matrix.part }}
