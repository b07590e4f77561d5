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
    timeout-minutes: 30
    env:
      # PyPI's torch brings several GB of CUDA libraries, which a runner cannot use.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - run: make test
      - name: Run a demo from the wheel, outside the checkout
        run: |
          .venv/bin/pip wheel --no-deps --wheel-dir dist .
          python -m venv "$RUNNER_TEMP/env"
          "$RUNNER_TEMP/env/bin/pip" install --constraint constraints.txt dist/*.whl
          cd "$RUNNER_TEMP" && env/bin/monai-ext demo --max-epochs 1
