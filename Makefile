PYTHON ?= python3
DEVICE ?= cuda
OUT ?= build/gpu
BIN := .venv/bin

.PHONY: check test lint bench gpu

check: .venv/has-check
	$(BIN)/shampoo-ref check --backend numpy --backend torch --backend jax

# Two files at a time, so each gets one BLAS thread.
test: .venv/has-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# These two variables hold OpenBLAS to old kernels.
bench: .venv/has-dev
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks.speed $(ARGS)

# It uses the packages that $(PYTHON) has, and installs nothing.
gpu:
	$(PYTHON) -m benchmarks.gpu --device $(DEVICE) --out $(OUT)

.venv/has-%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
