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

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: astral-sh/setup-uv@v6
      # pip would take the CUDA build, of several GB. .ci/run keeps this one, whose version is the same.
      - name: Install the CPU build of torch
        run: |
          python3 -m venv .venv
          uv pip install --torch-backend cpu "$(grep -o 'torch==[0-9.]*' .ci/run)"
      - name: Install a virtual screen
        run: sudo apt-get update && sudo apt-get install --yes xvfb
      - run: .ci/run
