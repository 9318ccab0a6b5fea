PYTHON ?= python$(shell cat .python-version)
BIN = .venv/bin
ALL_EXTRAS = --editable '.[dev,peers,wandb,xla,s3]'

# pip would do this on one core. Without it, every start is seconds slower wherever Python may not write bytecode.
BYTECODE = $(BIN)/python -W ignore -m compileall -qq -j 0 -x '/tests?/' .venv/lib src || true

.PHONY: demo setup test pytest test-slow lint docs gpu-check

demo: .venv/.base
	$(BIN)/python examples/demo.py

setup: .venv/.all
	$(BYTECODE)

# Only the modules that the tests import are compiled to bytecode, on first use.
test: export PYTHONDONTWRITEBYTECODE =
test: .venv/.all
	$(MAKE) --no-print-directory --jobs 2 --keep-going lint pytest

# One worker more than CI has cores, because many tests wait for a timeout or a download.
pytest: .venv/.all
	CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder --require-dependencies

test-slow: .venv/.all
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest -m slow

lint: .venv/.all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: .venv/.base
	$(BIN)/python -m fivefold.config.reference > docs/run-file.md

# Uses the Python at hand, since a GPU host has its own build of torch. The tests run during the benchmark's warm-up.
gpu-check: export PYTHONPATH := $(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu-check:
	OMP_NUM_THREADS=1 timeout 330 python3 -m pytest -m cuda -n 8 $$(grep -rl --include='test_*.py' mark.cuda tests) & tests=$$!; \
	python3 benchmarks/gpu.py --deadline 525 --after $$tests; status=$$?; \
	wait $$tests && exit $$status

.venv/pyvenv.cfg: .python-version
	$(PYTHON) -m venv --clear .venv

.venv/.base: .venv/pyvenv.cfg pyproject.toml
	$(BIN)/pip install --quiet --no-compile --editable .
	$(BYTECODE)
	touch $@

# uv unpacks wheels in parallel. It does not read pip's configuration, so pip remains for a host with a private index.
.venv/.all: export DS_ACCELERATOR = cpu
.venv/.all: .venv/pyvenv.cfg pyproject.toml
	$(BIN)/pip install --quiet --no-compile uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python $(ALL_EXTRAS) || $(BIN)/pip install --quiet --no-compile $(ALL_EXTRAS)
	touch $@ .venv/.base
