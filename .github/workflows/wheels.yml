name: Wheels

on:
  push:
    branches: [main]
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-15-intel, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      - run: uvx cibuildwheel --output-dir dist
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.os }}
          path: dist/*.whl
      # Torch has no build for an Intel Mac but conda-forge's.
      - if: matrix.os == 'macos-15-intel'
        uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: quick
          create-args: python=3.12 pip pytorch>=2.11
          condarc: "channels: [conda-forge]"
      - name: Install the wheel
        shell: bash -el {0}
        run: |
          if [ -z "$CONDA_PREFIX" ]; then
            uv venv --python 3.12 "$RUNNER_TEMP/quick" && . "$RUNNER_TEMP/quick/bin/activate"
          fi
          uv pip install --torch-backend cpu dist/*.whl
          dirname "$(command -v actorlearner)" >> "$GITHUB_PATH"
      - name: Run the quick start, in the kernels
        working-directory: ${{ runner.temp }}
        shell: bash
        env:
          CC: no-compiler
        run: |
          actorlearner train cartpole 2>&1 | tee log
          grep "updates run in the native kernels" log
          grep -E "mean return (4[89]|500)" log

  windows:
    runs-on: windows-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install .
      - name: Run the quick start
        working-directory: ${{ runner.temp }}
        shell: bash
        run: |
          actorlearner train cartpole 2>&1 | tee log
          grep -E "mean return (4[89]|500)" log
