# Each target does its own set-up, in .venv. On Linux, BACKEND=cuda12 or cuda13 uses an NVIDIA GPU.
PYTHON ?= python3
BACKEND ?= cpu
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin

.PHONY: demo test lint check-install bench

demo: .venv/.installed-lm
	$(BIN)/python scripts/benchmarks/bench_kernels.py --quick
	$(BIN)/mlxbridge convert $(MODEL) --seq-len 128 -o smol.mlpackage
	$(BIN)/mlxbridge verify smol.mlpackage $(MODEL)

test: .venv/.installed-dev
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --dist worksteal $(PYTEST_ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# In an environment of its own. INSTALL_ARGS takes --git and --quick.
check-install:
	$(PYTHON) scripts/check_install.py $(INSTALL_ARGS)

bench: .venv/.installed-bench
	for script in scripts/benchmarks/bench_*.py; do $(BIN)/python $$script || exit; done

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$(BACKEND),$*]'
	touch $@
