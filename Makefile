PYTHON ?= python3
BIN := .venv/bin
ARGS ?= +exp=foo

.PHONY: run test test-gpu test-slurm lint bench

run: .venv/installed-run
	$(BIN)/python -m runner $(ARGS)

test: .venv/installed-test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal

test-gpu: .venv/installed-run
	$(BIN)/python -m benchmarks.gpu $(GPU_ARGS)

# Needs root on Debian or Ubuntu: it installs Slurm, and starts and stops a private one-node cluster.
test-slurm: .venv/installed-test
	bash tests/slurm.sh $(BIN)/python -m pytest -q -m slurm

lint: .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/installed-bench
	$(BIN)/python -m benchmarks $(ONLY)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c constraints.txt -e '.$(if $(filter run,$*),,[$*])'
	touch $@
