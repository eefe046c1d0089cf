PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
GPU_PYTHON ?= 3.12
BIN := $(CURDIR)/.venv/bin
CXX_SOURCES := $(shell find cmake csrc benchmarks tests -name '*.cpp' -o -name '*.h')
INSTALL := $(BIN)/pip install --quiet
# Serving needs one instruction set. The tests need them all, and once they are built they stay.
SERVED_KERNELS := $(if $(wildcard .venv/kernels-all),all,$(or $(HEADRACE_ISA),native))
export PATH := $(BIN):$(PATH)

.PHONY: serve test lint format test-full test-lowest gpu-wheels test-gpu soak wheel

# On a machine with a GPU, these would otherwise run on it.
test test-full test-lowest soak: export CUDA_VISIBLE_DEVICES :=

serve: .venv/kernels-$(SERVED_KERNELS)
	$(BIN)/headrace serve $(MODEL) $(ARGS)

# Several files at once. PyTorch's threads would spin against those of the other files.
test: .venv/test-tools
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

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

test-full: test wheel
	$(BIN)/pytest -m full
	tools/test_kernels.sh address
	tools/test_kernels.sh thread
	tools/test_kernels.sh wide
	tools/test_kernels.sh clang
	tools/test_kernels.sh neon

test-lowest: .venv/test-tools
	$(BIN)/python -m tests.lowest $(ARGS)

soak: .venv/test-tools
	$(BIN)/python -m tests.soak $(ARGS)

# For this Python, and this machine's glibc or a newer one. cibuildwheel makes those for other machines.
wheel: .venv/wheel-tools
	rm -rf build/wheel
	$(BIN)/pip wheel --quiet --no-build-isolation --no-deps --wheel-dir build/wheel/plain .
	$(BIN)/auditwheel repair --wheel-dir build/wheel/repaired build/wheel/plain/*.whl
	$(BIN)/python -m venv build/wheel/venv
	build/wheel/venv/bin/pip install --quiet build/wheel/repaired/*.whl
	build/wheel/venv/bin/python tools/check_installation.py
	mkdir -p dist
	cp build/wheel/repaired/*.whl dist

# Fetches what a GPU machine with no network lacks. Bring the checkout there, with wheels/.
gpu-wheels:
	$(PYTHON) -m benchmarks.gpu.wheels $(GPU_PYTHON)

# Offline, with the Python at hand, which must have PyTorch.
test-gpu:
	$(PYTHON) -m benchmarks.gpu.pytest_offline $(ARGS)

# PYTHON counts only here: to change it, remove .venv.
.venv/build-tools:
	@$(PYTHON) tools/check_toolchain.py
	$(PYTHON) -m venv .venv
	$(INSTALL) --upgrade pip scikit-build-core nanobind cmake ninja
	touch $@

# The stamp names the kernels that are installed. Without isolation the build folder stays valid, so only what has
# changed, or was not built before, is compiled.
.venv/kernels-%: .venv/build-tools pyproject.toml CMakeLists.txt $(filter cmake/% csrc/%,$(CXX_SOURCES))
	@$(BIN)/python tools/check_toolchain.py
	@echo "Compiling the kernels ($*) and installing headrace into .venv; the first time takes a minute or more."
	@rm -f .venv/kernels-*
	$(INSTALL) --no-build-isolation --editable . --config-settings cmake.define.HEADRACE_KERNELS=$*
	touch $@

.venv/wheel-tools: .venv/build-tools
	$(INSTALL) auditwheel patchelf
	touch $@

.venv/test-tools: pyproject.toml | .venv/kernels-all
	$(INSTALL) --no-build-isolation --editable '.[test,lint]'
	touch $@
