PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
TOOLS := $(abspath .tools)
export PATH := $(BIN):$(PATH):$(TOOLS)/bin
# Modules are compiled when first used: most never are, and pip would spend minutes on them.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test long lint bench chaos simulate examples frameworks versions flyte2 cluster-test gpu-test image-test tools

demo: $(VENV)/.demo
	python examples/workflow.py

test: $(VENV)/.dev $(VENV)/.oldest tools
	pytest -n 4 --dist worksteal -m 'not long' $(ARGS)

long: $(VENV)/.dev tools
	pytest -n 4 --dist worksteal -m long $(ARGS)

lint: $(VENV)/.dev
	ruff check .
	ruff format --check .
	mypy --num-workers 2
	lint-imports

bench: $(VENV)/.dev tools
	python -m benchmarks $(ARGS)

simulate: $(VENV)/.dev
	PYTHONPATH=tests/support python -m simulator $(or $(SEED),0 100000)
	PYTHONPATH=tests/support python -m retention_simulator $(or $(SEED),0 10000)

chaos: $(VENV)/.dev tools simulate
	CHAOS_FAULTS=125 pytest -s --timeout 7200 tests/engine/test_chaos.py $(ARGS)

examples: $(VENV)/.dev
	ALL_EXAMPLES=1 pytest tests/test_examples.py $(ARGS)

frameworks: $(VENV)/.dev $(VENV)/.oldest
	ALL_FRAMEWORKS=1 pytest -n auto tests/frameworks $(ARGS)

versions: $(VENV)/.dev
	ALL_VERSIONS=1 pytest tests/frameworks/test_versions.py $(ARGS)

flyte2: $(VENV)/.dev tools
	ALL_ON_FLYTE2=1 pytest -n 2 tests/engine/test_faults.py $(ARGS)

# It has no default cluster, so a KUBECONFIG from the environment does not count.
cluster-test: $(VENV)/.demo
	$(if $(and $(filter command line,$(origin KUBECONFIG)),$(FLYTE_CONFIG),$(IMAGE)),,\
		$(error Name the cluster: make cluster-test KUBECONFIG=FILE FLYTE_CONFIG=FILE IMAGE=NAME))
	python -m acceptance.cluster --kubeconfig "$$KUBECONFIG" --flyte-config "$$FLYTE_CONFIG" --image "$$IMAGE" $(ARGS)

gpu-test: $(VENV)/.gpu
	python -m acceptance.gpu $(ARGS)

image-test: $(VENV)/.dev
	tests/image/run

# etcd, MinIO and kube-apiserver. Tests that lack one skip, and say how to get it.
tools:
	@if [ ! -x $(TOOLS)/bin/kube-apiserver ] && command -v micromamba >/dev/null; then \
		micromamba create -y -q -p $(TOOLS) -c conda-forge etcd minio-server kubernetes-server kubernetes-client; \
	fi

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: setup.py | $(BIN)/python
	$(BIN)/pip install -q $$(grep '^torch==' requirements-dev.txt) -e '.[examples]'
	touch $@

$(VENV)/.gpu: setup.py | $(BIN)/python
	$(BIN)/pip install -q $$(grep '^torch==' requirements-dev.txt) transformers accelerate lightning -e .
	touch $@

$(VENV)/.oldest: tests/frameworks/versions.py $(VENV)/.dev
	python tests/frameworks/versions.py
	touch $@

# The import compiles the largest libraries once, so that no test or benchmark pays for it.
$(VENV)/.dev: setup.py requirements-dev.txt | $(BIN)/python
	$(BIN)/pip install -q --no-compile -r requirements-dev.txt -e .
	$(BIN)/python -c 'import torch._dynamo, flytekit, lightning, transformers.trainer'
	touch $@
