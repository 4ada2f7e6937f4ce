name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # CPU builds of torch, which are a fraction of the size.
      - run: .ci/run
        env:
          PYTHON: python
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
