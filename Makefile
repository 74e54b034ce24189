PYTHON ?= python3
BIN := .venv/bin
ARGS ?= +exp=foo
# On two cores a third worker runs while the others wait for a disk, a signal or a clock.
WORKERS ?= $(if $(filter 1 2,$(shell getconf _NPROCESSORS_ONLN)),3,4)
PYTEST := -m pytest -q -n $(WORKERS) --dist worksteal
CORE := compiled run nesting passes tracking automatic object_graphs witness resume releases verify stand_ins rank_devices
OLDEST_TORCH := 2.10
# Large parts of libraries that nothing here imports.
UNUSED := /tests/|/databricks/|/plotly/graph_objs/.+/|/transformers/models/(?!auto|gpt2|bert/|llama/)\w+/(?!__init__|configuration)
WEED := .seaweedfs/bin/weed

.PHONY: run test test-all test-python313 test-gpu test-slurm test-s3 lint bench bench-s3

run: .venv/installed-run
	$(BIN)/python -m runner $(ARGS)

test: .venv/installed-test
	$(BIN)/python $(PYTEST) -m 'not slow and not slurm and not s3'

# The slow suites too. With ONLY=slow, those alone.
test-all: .venv/installed-test .venv/hydras-sweeper
	$(BIN)/python $(PYTEST) -m '$(if $(ONLY),$(ONLY) and )not slurm and not s3'

# The core tests on Python 3.13, whose frames and bytecode differ, with the oldest torch that pyproject.toml allows.
# It needs micromamba, for conda-forge's CPU build.
test-python313: .venv313/installed
	.venv313/bin/python $(PYTEST) $(wildcard $(CORE:%=tests/*/test_%.py)) -m 'not slow and not slurm and not s3'

test-gpu: .venv/installed-gpu
	$(BIN)/python -m benchmarks.gpu $(GPU_ARGS)

# Needs root on Debian or Ubuntu: it installs Slurm, and starts and stops a private one-node cluster.
test-slurm: .venv/installed-test
	bash tests/slurm.sh $(BIN)/python -m pytest -q -m slurm

# Needs micromamba, for conda-forge's SeaweedFS, and Linux, for a network namespace.
test-s3: .venv/installed-test $(WEED)
	bash tests/s3.sh $(WEED) $(BIN)/python -m pytest -q -m s3 tests/mirror

lint: .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/installed-bench
	$(BIN)/python -m benchmarks $(ONLY)

bench-s3: .venv/installed-bench $(WEED)
	bash tests/s3.sh $(WEED) $(BIN)/python -m benchmarks.mirror

$(BIN)/python:
	$(PYTHON) -m venv .venv

# The tests' many processes write no bytecode, and pip would compile it on one core. Some libraries ship files that do not compile.
.venv/installed-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q --no-compile -c constraints.txt -e '.$(if $(filter run,$*),,[$*])'
	$(if $(filter lint,$*),,$(BIN)/python -m compileall -qq -j0 -x '$(UNUSED)' runner .venv/lib || true)
	touch $@

# Hydra's own sweeper pins an Optuna that `search` cannot use, so its test has both in a folder of their own.
.venv/hydras-sweeper: | .venv/installed-test
	$(BIN)/python -m pip install -q --no-deps --target $@ 'hydra-optuna-sweeper<1.4' 'optuna<3' 'sqlalchemy<2' 'alembic<1.14' cmaes

$(WEED):
	micromamba create -q -y -p $(CURDIR)/.seaweedfs -c conda-forge seaweedfs

.venv313/bin/python:
	micromamba create -q -y -p $(CURDIR)/.venv313 -c conda-forge python=3.13 'pytorch=$(OLDEST_TORCH).*=cpu*' pip

.venv313/installed: pyproject.toml | .venv313/bin/python
	.venv313/bin/python -m pip install -q -e '.[dqn]' hypothesis pandas pytest pytest-timeout pytest-xdist torchmetrics
	.venv313/bin/python -m compileall -q runner
	touch $@
