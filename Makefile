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
	$(PYTHON) -m benchmarks.gpu --device $(DEVICE) --out $(OUT) $(ARGS)

.venv/has-%: pyproject.toml .venv/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

# An environment is made again if its Python is too old, or is gone.
USABLE := -c 'import sys; sys.exit(0 if sys.version_info >= (3, 12) else "Set PYTHON to Python 3.12 or later")'
.venv/pyvenv.cfg: FORCE
	@{ $(BIN)/python $(USABLE) && $(BIN)/python -c 'import pip'; } 2>/dev/null \
		|| { $(PYTHON) $(USABLE) && $(PYTHON) -m venv --clear .venv; }

FORCE:
