PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-gpu lint bench package

demo: .venv/.ready
	$(BIN)/ftd demo

test: .venv/.ready
	scripts/install-seaweedfs
	-scripts/install-promtool
	$(BIN)/pytest

test-gpu: .venv/.ready
	$(BIN)/pytest -m gpu
	$(BIN)/python benchmarks/checkpoints.py --device cuda

lint: .venv/.ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.ready
	scripts/install-seaweedfs
	$(BIN)/python benchmarks/checkpoints.py; first=$$?; \
	$(BIN)/python benchmarks/recovery.py && exit $$first

package:
	PYTHON=$(PYTHON) packaging/build

.venv/.ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
