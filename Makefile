PYTHON ?= python3
VENV ?= .venv
# The release that the tests are known to pass on.
TORCH ?= torch==2.13.0
TORCH_PEERS := accelerate torchdata pytorch-metric-learning "torchjd[quadprog-projector]"
# tensorflow-addons, the reference for kerasx.addons, needs an environment of its own.
ADDONS_BASE_PYTHON ?= python3.11

# The oldest Keras that is supported, and the newest that keras-hub 0.32 can be imported on.
KERAS_FLOOR ?= 3.10.0
KERAS_FOR_HUB ?= 3.15.1

NEWEST_PYTHON ?= 3.14
GPU_BACKENDS ?= tensorflow jax torch

SITE ?= site

# Compiling all that is installed takes minutes, so Python is left to cache what it imports.
unexport PYTHONDONTWRITEBYTECODE

BIN := $(VENV)/bin
ADDONS := $(VENV)/addons
# The tests of object stores start this server. Without it, `make test` skips them.
MINIO ?= $(or $(shell command -v minio),$(abspath $(VENV))/minio/bin/minio)
RELEASES := $(abspath $(VENV))/keras
PYTEST := $(BIN)/python -m pytest -q --numprocesses=2 --dist=worksteal

# Tests Keras $(1) on each backend, and hands runs over to Keras $(2) and back.
test_release = for backend in tensorflow jax torch; do \
	KERAS_BACKEND=$$backend PYTHONPATH=$(RELEASES)/$(1) OTHER_KERAS=$(RELEASES)/$(2) \
	$(PYTEST) tests/test_keras.py tests/versions/test_releases.py || exit; done
INSTALL_ALONE := $(BIN)/python -m pip install --quiet --no-compile --no-deps --target

.PHONY: demo test test-ci test-all test-floor test-versions newest-keras
.PHONY: test-newest-python test-oldest test-gpu test-slurm
.PHONY: lint docs addons-fixture tf2-fixture benchmarks pictures

demo: $(VENV)/.examples
	$(BIN)/python examples/demo.py

export MINIO

test: $(VENV)/.dev
	KERAS_BACKEND=tensorflow $(PYTEST) -m "not slow" -rsfE

test-ci test-all benchmarks: export ADDONS_PYTHON = $(abspath $(ADDONS))/bin/python
test-ci: CHOSEN = not lengthy
test-ci: MARKED = not exhaustive and not lengthy
test-all: CHOSEN = lengthy or not lengthy
test-all: MARKED = $(CHOSEN)
test-all: test-versions
test-ci test-all: $(MINIO) test-floor $(VENV)/.backends $(ADDONS)/.installed
	KERAS_BACKEND=tensorflow $(PYTEST) -m "$(MARKED) or not slow"
	KERAS_BACKEND=jax $(PYTEST) -m "$(MARKED)"
	KERAS_BACKEND=torch $(PYTEST) -m "$(CHOSEN)" --numprocesses=3  # Many wait for a server or a timer.

test-floor: $(VENV)/.backends $(RELEASES)/$(KERAS_FLOOR)/keras newest-keras
	$(call test_release,$(KERAS_FLOOR),newest)

test-versions: test-floor $(RELEASES)/$(KERAS_FOR_HUB)/keras $(RELEASES)/hub/keras_hub
	$(call test_release,$(KERAS_FOR_HUB),$(KERAS_FLOOR))
	$(call test_release,newest,$(KERAS_FOR_HUB))
	KERAS_BACKEND=jax WITH_KERAS_HUB=1 PYTHONPATH=$(RELEASES)/$(KERAS_FOR_HUB):$(RELEASES)/hub \
	$(PYTEST) tests/resume/test_unedited.py -k afresh

# This runs the README's commands on the newest Python that the backends support.
test-newest-python:
	micromamba create --yes --quiet --prefix $(VENV)/python --channel conda-forge python=$(NEWEST_PYTHON)
	KERAS_BACKEND=tensorflow $(MAKE) PYTHON=$(VENV)/python/bin/python VENV=$(VENV)/python/venv demo

# This installs the floor of each dependency. conda-forge has small builds of old PyTorch releases.
# JAX's floor can deadlock on two logical devices of a small CPU, so those tests are left out.
test-oldest: FLOORS = $(shell grep -oE '"[a-z0-9-]+>=[0-9.]+"' pyproject.toml | tr '>' = | grep -v hatchling)
test-oldest: OLDEST = $(VENV)/oldest
test-oldest: $(MINIO)
	micromamba create --yes --quiet --prefix $(OLDEST) --channel conda-forge python=3.11 pip \
		$(subst torch==,pytorch-cpu=,$(filter "torch==%,$(FLOORS)))
	$(OLDEST)/bin/python -m pip install --quiet --no-compile --editable . $(FLOORS) pytest-xdist
	for backend in tensorflow jax torch; do KERAS_BACKEND=$$backend \
		$(OLDEST)/bin/python -m pytest -q --numprocesses=2 tests/test_keras.py tests/versions/test_releases.py \
		tests/checkpoints/test_devices.py || exit; done
	KERAS_BACKEND=jax $(OLDEST)/bin/python -m pytest -q --numprocesses=2 tests/trackers tests/cli \
		tests/cloud/test_runs.py tests/distribute -k "not two_"

# This needs a GPU, and the backends' builds for it in $(VENV).
test-gpu:
	for backend in $(GPU_BACKENDS); do export KERAS_BACKEND=$$backend WITH_GPU=1; \
		$(BIN)/python -m pytest -q tests/gpu && $(BIN)/python benchmarks/gpu.py || exit; done

# This needs `slurmctld` and `slurmd`, and takes some minutes, as SLURM counts time in those.
test-slurm: $(VENV)/.backends
	KERAS_BACKEND=torch WITH_SLURM=1 $(BIN)/python -m pytest -q tests/distribute/test_launchers.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict --site-dir $(SITE)

addons-fixture: $(ADDONS)/.installed
	$(ADDONS)/bin/python tests/addons/reference.py tests/fixtures/addons 0

tf2-fixture: $(ADDONS)/.installed
	$(ADDONS)/bin/python tests/checkpoints/tf2_models.py tests/fixtures/tf2
	for n in 1 2; do $(ADDONS)/bin/python tests/models/tf2_steps.py tensorflow-2 $$n float32 mixed_float16 \
		> tests/fixtures/tf2_steps/$$n.json || exit; done

benchmarks: export OMP_WAIT_POLICY = PASSIVE
benchmarks: $(MINIO) $(VENV)/.backends $(ADDONS)/.installed
	$(BIN)/python benchmarks/triplets.py
	$(BIN)/python benchmarks/retrieval.py
	$(BIN)/python benchmarks/addons.py
	$(BIN)/python benchmarks/images.py
	KERAS_BACKEND=torch $(BIN)/python benchmarks/aggregation.py
	KERAS_BACKEND=torch $(BIN)/python benchmarks/tuning.py
	KERAS_BACKEND=torch $(BIN)/python benchmarks/limits.py
	KERAS_BACKEND=torch $(BIN)/python benchmarks/command.py
	KERAS_BACKEND=torch $(BIN)/python benchmarks/workers.py
	KERAS_BACKEND=tensorflow $(BIN)/python benchmarks/trackers.py
	KERAS_BACKEND=jax $(BIN)/python benchmarks/balancing.py
	KERAS_BACKEND=jax $(BIN)/python benchmarks/divergence.py
	for backend in tensorflow jax torch; do for script in checkpoint scripts starts positions steps recovery cycles summaries searches; do \
		KERAS_BACKEND=$$backend $(BIN)/python benchmarks/$$script.py || exit; done; done

pictures: $(VENV)/.backends
	KERAS_BACKEND=torch $(BIN)/python docs/images/draw.py
	KERAS_BACKEND=jax $(BIN)/python benchmarks/balancing.py docs/images/term-gradients.png

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.examples $(VENV)/.dev: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@

$(VENV)/.backends: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[dev,jax,torch]" "$(TORCH)" $(TORCH_PEERS)
	touch $@ $(VENV)/.dev

%/minio/bin/minio:
	micromamba create --yes --quiet --prefix $*/minio --channel conda-forge minio-server

$(RELEASES)/%/keras: | $(BIN)/python
	$(INSTALL_ALONE) $(RELEASES)/$* keras==$*

$(RELEASES)/hub/keras_hub: | $(BIN)/python
	$(INSTALL_ALONE) $(RELEASES)/hub keras-hub regex kagglehub kagglesdk tokenizers sentencepiece

newest-keras: | $(BIN)/python
	rm -rf $(RELEASES)/newest
	$(INSTALL_ALONE) $(RELEASES)/newest keras

$(ADDONS)/.installed: | $(BIN)/python
	$(ADDONS_BASE_PYTHON) -m venv $(ADDONS)
	$(ADDONS)/bin/python -m pip install --quiet --no-compile tensorflow==2.15.1 tensorflow-addons==0.23.0
	touch $@
