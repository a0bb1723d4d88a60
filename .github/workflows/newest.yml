# mlxbridge relies on some of MLX's private behaviour. This shows a change before users meet it.
name: Newest MLX and mlx-lm

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: make .venv/.installed-dev
      # Past the upper bounds in pyproject.toml.
      - run: .venv/bin/pip install --upgrade "mlx${{ runner.os == 'Linux' && '[cpu]' || '' }}" mlx-lm
      - run: make test
