PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# What `make bench` passes to `python -m benchmarks`, as in: make bench BENCH="startup resnet50"
BENCH ?= speed

TORCH_VERSION ?= 2.13.0
TORCH_INDEX ?= https://download.pytorch.org/whl/cpu
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: help demo test test-large stress test-install lint format bench clean

help:
	@echo "make demo        a semantic search with MiniLM (downloads 90 MB once)"
	@echo "make test        the tests"
	@echo "make test-large  the tests on real models, downloaded or exported on first use"
	@echo "make stress      random graphs, damaged files, many threads, calls and models"
	@echo "make test-install  install a wheel and the repository into clean environments, and use them"
	@echo "make lint        ruff, mypy and the import layers"
	@echo "make format      apply ruff's fixes and formatting"
	@echo "make bench       time Tensorkiln beside ONNX Runtime and OpenVINO"
	@echo "make clean       remove the environment and the tools' caches"

demo: $(VENV)/.installed-demo
	$(BIN)/python examples/semantic_search.py

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n 2

test-large: $(VENV)/.installed-large
	$(BIN)/python -m pytest -m large

stress: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -m stress tests/stress

test-install: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -m large tests/services/test_installing.py

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench: $(VENV)/.installed-bench
	$(BIN)/python -m benchmarks $(BENCH)

clean:
	rm -rf $(VENV) build dist src/*.egg-info .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "Python 3.11 or later is needed: set PYTHON.")'
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra of pyproject.toml. OpenVINO brings a telemetry package, and works without it.
$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable ".[$*]"
	$(if $(filter bench,$*),$(BIN)/python -m pip uninstall --quiet --yes openvino-telemetry)
	$(if $(filter large,$*),$(INSTALL) --no-deps --ignore-requires-python rapidocr-onnxruntime==1.4.4)
	@touch $@

$(VENV)/.installed-dev $(VENV)/.installed-bench $(VENV)/.installed-large: | $(VENV)/.torch

# On Linux, PyPI's PyTorch brings gigabytes of CUDA. Look for the CPU build where pip already looks, then at
# PyTorch's own index; if neither has it, the extra takes PyPI's.
$(VENV)/.torch: | $(BIN)/python
	-@$(BIN)/python -c 'import torch' 2>/dev/null \
		|| $(INSTALL) torch==$(TORCH_VERSION)+cpu 2>/dev/null \
		|| $(INSTALL) --index-url $(TORCH_INDEX) torch==$(TORCH_VERSION)
	@touch $@
