PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet $(PIP_OPTIONS)

.PHONY: demo test lint

demo: .venv/demo-ready
	$(BIN)/python -m benchmarks.demo

test: .venv/test-ready
	OMP_NUM_THREADS=1 TORCHINDUCTOR_COMPILE_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist loadfile

lint: .venv/test-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/demo-ready: requirements/demo.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALL) -r requirements/demo.txt -e .
	touch $@

.venv/test-ready: .venv/demo-ready requirements/test.txt requirements/peers.txt
	$(INSTALL) -r requirements/test.txt
	$(INSTALL) --no-deps -r requirements/peers.txt
	touch $@
