PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
TOOLS := $(abspath .tools)
export PATH := $(BIN):$(PATH):$(TOOLS)/bin
# Modules are compiled when first used: most never are, and pip would spend minutes on them.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint bench chaos simulate examples frameworks image-test tools

demo: $(VENV)/.demo
	python examples/workflow.py

test: $(VENV)/.dev tools
	pytest -n 3 --dist worksteal $(ARGS)

lint: $(VENV)/.dev
	ruff check .
	ruff format --check .
	mypy --num-workers 2
	lint-imports

bench: $(VENV)/.dev tools
	python -m benchmarks $(ARGS)

simulate: $(VENV)/.dev
	PYTHONPATH=tests/support python -m simulator $(or $(SEED),0 100000)

chaos: $(VENV)/.dev tools simulate
	CHAOS_FAULTS=125 pytest -s --timeout 7200 tests/engine/test_chaos.py $(ARGS)

examples: $(VENV)/.dev
	ALL_EXAMPLES=1 pytest tests/test_examples.py $(ARGS)

frameworks: $(VENV)/.dev
	ALL_FRAMEWORKS=1 pytest tests/frameworks $(ARGS)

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

# The import compiles the largest libraries once, so that no test or benchmark pays for it.
$(VENV)/.dev: setup.py requirements-dev.txt | $(BIN)/python
	$(BIN)/pip install -q --no-compile -r requirements-dev.txt -e .
	$(BIN)/python -c 'import flytekit, torch._dynamo'
	touch $@
