# Each target does its own set-up, in .venv. On Linux, BACKEND=cuda12 or cuda13 uses an NVIDIA GPU.
# PYTHON=/path/to/python chooses the interpreter; by default a supported one is looked for.
FIND_PYTHON := PYTHON='$(PYTHON)' sh scripts/find_python.sh
BACKEND ?= cpu
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --dist worksteal

.PHONY: demo test test-slow test-all lint check-install check-macos bench FORCE

demo: .venv/.installed-lm
	$(BIN)/python scripts/benchmarks/bench_kernels.py --quick
	$(BIN)/mlxbridge convert $(MODEL) --context 128 -o smol.mlpackage
	$(BIN)/mlxbridge verify smol.mlpackage $(MODEL) --tokens 80
	$(BIN)/mlxbridge generate smol.mlpackage "What is the capital of France?"

test: .venv/.installed-dev
	$(PYTEST) -m "not slow" $(PYTEST_ARGS)

test-slow: .venv/.installed-dev .venv/.installed-foreign
	$(PYTEST) -m slow $(PYTEST_ARGS)

test-all: test test-slow

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# In an environment of its own. INSTALL_ARGS takes --git and --quick.
check-install:
	python=$$($(FIND_PYTHON)) && "$$python" scripts/check_install.py $(INSTALL_ARGS)

check-macos: .venv/.installed-dev
	$(BIN)/pip install --quiet ziglang==0.17.1
	$(BIN)/python scripts/check_macos_build.py

bench: .venv/.installed-bench
	for script in scripts/benchmarks/bench_*.py; do $(BIN)/python $$script || exit; done

# Made anew if it is unfinished, was moved, or has a Python that is gone or unsupported.
.venv/pyvenv.cfg: FORCE
	@{ PYTHON=$(BIN)/python sh scripts/find_python.sh && $(BIN)/pip --version; } >/dev/null 2>&1 || \
	  { python=$$($(FIND_PYTHON)) && echo "Making .venv with $$python" && "$$python" -m venv --clear .venv; }

.venv/.installed-foreign: .ci/without-dependencies.txt .venv/pyvenv.cfg
	$(BIN)/pip install --quiet --no-deps --requirement $<
	touch $@

.venv/.installed-%: pyproject.toml .venv/pyvenv.cfg
	$(BIN)/pip install --quiet --editable '.[$(BACKEND),$*]'
	touch $@
