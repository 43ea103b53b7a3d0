name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.13"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # TensorFlow 2.15, the reference, needs 3.11. The last one listed is `python3`.
          python-version: |
            3.11
            ${{ matrix.python }}
      # The tests of object stores get MinIO through it.
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run test-all
