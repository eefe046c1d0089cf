PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
GPU_PYTHON ?= 3.12
BIN := $(CURDIR)/.venv/bin
CXX_SOURCES := $(shell find csrc benchmarks tests -name '*.cpp' -o -name '*.h')
INSTALL := $(BIN)/pip install --quiet
export PATH := $(BIN):$(PATH)

.PHONY: serve test lint format test-full gpu-wheels test-gpu soak

# On a machine with a GPU, these would otherwise run on it.
test test-full soak: export CUDA_VISIBLE_DEVICES :=

serve: .venv/built
	$(BIN)/headrace serve $(MODEL) $(ARGS)

test: .venv/test-tools
	$(BIN)/pytest $(ARGS)

lint: .venv/test-tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

format: .venv/test-tools
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CXX_SOURCES)

test-full: test
	$(BIN)/pytest -m full -rs
	tools/test_kernels.sh address
	tools/test_kernels.sh thread
	tools/test_kernels.sh wide
	tools/test_kernels.sh neon

soak: .venv/test-tools
	$(BIN)/python -m tests.soak $(ARGS)

# Fetches what a GPU machine with no network lacks. Bring the checkout there, with wheels/.
gpu-wheels:
	$(PYTHON) -m benchmarks.gpu.wheels $(GPU_PYTHON)

# Offline, with the Python at hand, which must have PyTorch.
test-gpu:
	$(PYTHON) -m benchmarks.gpu.pytest_offline $(ARGS)

.venv/build-tools:
	$(PYTHON) -m venv .venv
	$(INSTALL) --upgrade pip scikit-build-core nanobind cmake ninja
	touch $@

# Without isolation, the build folder stays valid and only what changed is compiled again.
.venv/built: .venv/build-tools pyproject.toml CMakeLists.txt $(filter csrc/%,$(CXX_SOURCES))
	@echo "Compiling the kernels and installing headrace into .venv; the first time takes a few minutes."
	$(INSTALL) --no-build-isolation --editable .
	touch $@

.venv/test-tools: pyproject.toml | .venv/built
	$(INSTALL) --no-build-isolation --editable '.[test,lint]'
	touch $@
