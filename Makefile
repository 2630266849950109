PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# What `make bench` passes to `python -m benchmarks`, as in: make bench BENCH="startup resnet50"
BENCH ?= speed

PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal --durations 10

# The runtime with its cache, artifacts, threads and kernels.
PORTABLE_TESTS := $(addprefix tests/,api artifacts c_library cli emit host kernel library runtime schedule targets)
SHORT_WINE_TESTS := $(addprefix tests/,api/test_starting.py artifacts/test_windows.py host/test_threads.py \
	kernel/test_stack_probes.py library/cpu/test_attention.py runtime targets)

DEVICE_TESTS := $(addprefix tests/,api frontends/onnx host library/gpu ops runtime/opencl schedule stress/test_many_graphs.py)
ON_THE_DEVICE := (opencl or gpu) and not (oclgrind or lane_layout or tensor_cores or ocloc or makers_compilers)
INTEL_OPENCL ?= $(abspath $(VENV))/intel-opencl

TORCH_VERSION ?= 2.13.0
TORCH_INDEX ?= https://download.pytorch.org/whl/cpu
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: help demo test test-all test-large stress test-install test-floors test-torch-releases test-wine test-intel-opencl lint format bench clean

help:
	@echo "make demo        a semantic search with MiniLM (downloads 90 MB once)"
	@echo "make test        the quick tests"
	@echo "make test-all    those, and other targets, emulators, Wine, Ray and the browser (see .ci/run)"
	@echo "make test-large  the tests on real models, downloaded or exported on first use"
	@echo "make stress      random graphs, damaged files, many threads, calls and models"
	@echo "make test-install  install a wheel and the repository into clean environments, with each extra, and use them"
	@echo "make test-floors   use the oldest dependencies that pyproject.toml allows"
	@echo "make test-torch-releases  use the oldest and the newest PyTorch, which micromamba fetches"
	@echo "make test-wine   tests and real models on Windows Python, under Wine (see tools/wine-python)"
	@echo "make test-intel-opencl  the device tests on Intel's OpenCL runtime for CPUs, which micromamba fetches"
	@echo "make lint        ruff, mypy, the import layers and cycles"
	@echo "make format      apply ruff's fixes and formatting"
	@echo "make bench       time Tensorkiln beside ONNX Runtime and OpenVINO"
	@echo "make clean       remove the environment and the tools' caches"

demo: $(VENV)/.installed-demo
	$(BIN)/python examples/semantic_search.py

test: $(VENV)/.installed-dev
	$(PYTEST)

test-all: test .wine/.installed
	$(PYTEST) -m "extended and not large and not stress"
	tools/wine-python -m pytest -n 2 $(SHORT_WINE_TESTS)

test-large: $(VENV)/.installed-large
	$(BIN)/python -m pytest -m large

stress: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -m stress tests/stress

test-install: $(VENV)/.installed-large
	$(BIN)/python -m pytest -m large tests/packaging/test_installing.py tests/packaging/test_extras.py

test-floors: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -m large tests/packaging/test_floors.py

test-torch-releases: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -m large tests/packaging/test_torch_releases.py

test-wine: $(VENV)/.installed-large .wine/.installed
	tools/wine-python -m pytest -n 2 -m "not large and not stress" $(PORTABLE_TESTS)
	$(BIN)/python -m pytest -m large tests/large/test_windows.py

# The runtime needs conda-forge's C++ library, and Python would have loaded the system's by then.
test-intel-opencl: $(VENV)/.installed-dev $(INTEL_OPENCL)
	OCL_ICD_VENDORS=$(INTEL_OPENCL)/etc/OpenCL/vendors LD_PRELOAD=$(INTEL_OPENCL)/lib/libstdc++.so.6 HIDE_POCL=1 \
		$(PYTEST) -m "not large" -k "$(ON_THE_DEVICE)" $(DEVICE_TESTS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m tools.check_imports

format: $(VENV)/.installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench: $(VENV)/.installed-bench
	$(BIN)/python -m benchmarks $(BENCH)

clean:
	rm -rf $(VENV) .wine build dist src/*.egg-info .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "Python 3.11 or later is needed: set PYTHON.")'
	$(PYTHON) -m venv $(VENV)

.wine/.installed: tools/wine-python $(VENV)/.installed-dev
	PATH="$(abspath $(BIN)):$$PATH" tools/wine-python --install
	@touch $@

$(INTEL_OPENCL): | $(BIN)/python
	micromamba create --yes --quiet --prefix $@ --channel conda-forge intel-opencl-rt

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
