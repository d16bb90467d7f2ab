# Every target sets up whatever it needs: system packages, .venv/ with torch, and the build.

PYTHON ?= python3
TORCH ?= 2.13.0
VENV ?= .venv
BUILD ?= build
# For matrix: pairs of a Python and a torch.
MATRIX ?= 3.11-2.13 3.12-2.11 3.13-2.15 3.14-2.16
PREFIX ?= $(abspath $(BUILD))/install
JOBS ?= $(shell nproc)
# Passed on to the program that a target runs, as in: make bench ARGS="ppo --modes eager,stoker"
ARGS ?=
# For gpu-check: the GPU machine's Python and torch, and where to keep an environment and a build
# for them. Folders that already hold those are used as they are.
GPU_PYTHON ?= python3.12
GPU_TORCH ?= 2.11.0
GPU_VENV ?= build/gpu/venv
GPU_BUILD ?= build/gpu/build
GPU_BUNDLE ?= build/gpu-check.tar.gz

BIN := $(abspath $(VENV))/bin
ENVIRONMENT := $(VENV)/torch-$(TORCH).stamp
TOOLS := $(VENV)/tools.stamp
CLANG = $(shell cmake -P cmake/Clang.cmake)
CPP_FILES = $(shell find benchmarks cmake examples include src tests -name '*.cpp' -o -name '*.h')
# Without these, ccache declines every file that uses a precompiled header.
export CCACHE_SLOPPINESS := pch_defines,time_macros,include_file_mtime,include_file_ctime
# For tests that run side by side, whose idle OpenMP threads would otherwise spin on the cores.
SHARING_CORES := OMP_WAIT_POLICY=passive
PYTEST = $(SHARING_CORES) $(BIN)/python -m pytest -q -n $(JOBS) --maxprocesses 4

# The check on function types reads the bytes before a function, which generated code has none of.
SANITIZERS := -fsanitize=address,undefined -fno-sanitize=function -fno-sanitize-recover=all -gline-tables-only
# LLVM's inline allocators poison memory that its library, which is not instrumented, then reuses.
ASAN_OPTIONS := allow_user_poisoning=0

.PHONY: help demo build configure test matrix test-arm device-test gpu-check sanitize lint format bench bench-cpp programs overhead peak conformance install example wheel clean

help:
	@sed -n 's/^\([a-z-]*\):.*## /make \1\t/p' Makefile | expand -t 20

demo: build ## Train on handwritten digits, eagerly and compiled
	$(BIN)/python examples/digits.py

build: configure ## Build whatever has changed, for .venv/
	cmake --build $(BUILD) --parallel $(JOBS) --target _C
	@ln -sfr $(BUILD)/_C.*.so python/stoker/

test: $(TOOLS) build ## Run the C++ and Python tests
	cmake --build $(BUILD) --parallel $(JOBS)
	$(SHARING_CORES) ctest --test-dir $(BUILD) --parallel $(JOBS) --output-on-failure
	$(PYTEST) --dist loadfile $(ARGS)
	@# A device stays registered, so its tests get a process of their own. 5 means that ARGS chose none.
	$(PYTEST) tests/device $(ARGS) || [ $$? = 5 ]
	$(PYTEST) tests/device --device emulated $(ARGS) || [ $$? = 5 ]

matrix: ## Build and test with each supported pair of Python and torch
	@MAKE="$(MAKE)" scripts/matrix $(BUILD)/matrix $(MATRIX)

test-arm: ## Build for 64-bit ARM, and run the C++ tests and the layer tester under qemu-user
	@scripts/test-arm $(PYTHON) $(JOBS) $(ARGS)

device-test: $(TOOLS) build ## Test devices with no GPU: the simulated accelerator, and CUDA's kernels
	cmake --build $(BUILD) --parallel $(JOBS) --target cuda_on_accelerator cuda_test
	$(BUILD)/tests/cpp/cuda_test --gtest_brief
	$(PYTEST) -m '' tests/device $(ARGS)
	$(PYTEST) -m '' tests/device --device emulated -k 'not test_workloads' $(ARGS)
	$(PYTEST) -m '' tests/emulator -rP --show-capture=stdout $(ARGS)

gpu-check: $(GPU_BUILD)/CMakeCache.txt ## Pack a bundle that tests and times stoker on a GPU machine
	cmake --build $(GPU_BUILD) --parallel $(JOBS) --target _C
	$(GPU_VENV)/bin/python scripts/gpu_bundle.py $(GPU_BUILD) $(GPU_BUNDLE)

sanitize: $(ENVIRONMENT) ## Run the C++ tests under ASan and UBSan
	cmake -S . -B $(BUILD)/sanitize -G Ninja --log-level=WARNING -DSTOKER_BUILD_PYTHON=OFF \
	  -DPython_EXECUTABLE=$(BIN)/python -DSTOKER_PRECOMPILE=ON -DSTOKER_BUILD_TESTS=ON \
	  -DSTOKER_SHARED_LLVM=ON -DCMAKE_CXX_FLAGS="$(SANITIZERS)"
	cmake --build $(BUILD)/sanitize --parallel $(JOBS)
	ASAN_OPTIONS=$(ASAN_OPTIONS) ctest --test-dir $(BUILD)/sanitize --parallel $(JOBS) --output-on-failure

lint: $(TOOLS) configure ## Check formatting and layers, run clang-tidy and ruff, and check types
	@echo clang-format && $(BIN)/clang-format --dry-run --Werror $(CPP_FILES)
	$(BIN)/python scripts/layers.py
	$(BIN)/ruff format --check --exclude '*.md'
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/python scripts/tidy.py --build $(BUILD) --jobs $(JOBS) $(ARGS)

format: $(TOOLS) ## Format all code
	@$(BIN)/clang-format -i $(CPP_FILES)
	$(BIN)/ruff format --exclude '*.md'

bench: $(TOOLS) build ## Time whole training steps against every PyTorch mode
	$(BIN)/pip install --quiet --group bench
	$(BIN)/python benchmarks/run.py $(ARGS)

bench-cpp: install ## Time five libtorch training steps, plain and compiled
	cmake -S benchmarks/libtorch -B $(BUILD)/bench-cpp -G Ninja -DCMAKE_BUILD_TYPE=Release \
	  -DCMAKE_CXX_COMPILER=$(CLANG) -DCMAKE_PREFIX_PATH="$(PREFIX)"
	cmake --build $(BUILD)/bench-cpp
	$(BUILD)/bench-cpp/bench $(ARGS)

programs: build ## Time whole training runs on other libraries, eagerly and with stoker
	$(BIN)/pip install --quiet --group programs
	$(BIN)/python benchmarks/programs.py $(ARGS)

overhead: $(TOOLS) build ## Time a call on one tiny tensor, from Python and from C++
	cmake --build $(BUILD) --target call_overhead
	$(BIN)/python benchmarks/run.py --suite overhead
	$(BUILD)/call_overhead

peak: configure ## Measure the processor's float32 peak
	cmake --build $(BUILD) --target peak
	$(BUILD)/peak

conformance: $(TOOLS) build ## Run PyTorch's own op, module and optimizer samples, the fuzzers and the slow tests
	$(BIN)/pip install --quiet --group examples
	$(BIN)/python -m tests.conformance $(ARGS)
	$(BIN)/python -m tests.conformance.host --count 20000
	$(BIN)/python -m tests.conformance.host --count 5000 --way descent
	$(BIN)/python -m tests.conformance.host --count 5000 --way enable
	cmake --build $(BUILD) --parallel $(JOBS) --target fuzz_test
	seq 0 2500 19999 | xargs -P $(JOBS) -I {} \
	  env STOKER_FUZZ_FIRST={} STOKER_FUZZ_COUNT=2500 $(BUILD)/tests/cpp/fuzz_test --gtest_brief
	$(BIN)/python -m pytest -q -m slow

install: build ## Install the C++ library and its CMake package into PREFIX
	cmake --install $(BUILD) --component cpp --strip --prefix "$(PREFIX)"

example: install ## Build the libtorch example against that package, and run it
	cmake -S examples/libtorch -B $(BUILD)/example -G Ninja -DCMAKE_BUILD_TYPE=Release \
	  -DCMAKE_CXX_COMPILER=$(CLANG) -DCMAKE_PREFIX_PATH="$(PREFIX)"
	cmake --build $(BUILD)/example
	$(BUILD)/example/train

wheel: $(ENVIRONMENT) ## Build a manylinux wheel into dist/
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) scripts/wheel $(BIN)/python

clean: ## Remove the build, but not .venv/
	rm -rf $(BUILD) dist python/stoker/_C.*.so

configure: $(BUILD)/CMakeCache.txt
	@cmake --build $(BUILD) --target build.ninja >/dev/null

$(BUILD)/CMakeCache.txt: $(ENVIRONMENT)
	cmake -S . -B $(BUILD) -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
	  -DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DPython_EXECUTABLE=$(BIN)/python \
	  -DSTOKER_PRECOMPILE=ON -DSTOKER_BUILD_TESTS=ON || { rm -f $@; exit 1; }
	@touch $@

$(GPU_BUILD)/CMakeCache.txt:
	@scripts/system-packages $(GPU_PYTHON)
	@echo "Installing torch $(GPU_TORCH) into $(GPU_VENV)/"
	test -x $(GPU_VENV)/bin/pip || $(GPU_PYTHON) -m venv $(GPU_VENV)
	$(GPU_VENV)/bin/pip install --quiet torch==$(GPU_TORCH) expecttest numpy pytest pytest-xdist transformers
	cmake -S . -B $(GPU_BUILD) -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
	  -DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DPython_EXECUTABLE=$(abspath $(GPU_VENV))/bin/python \
	  -DSTOKER_PRECOMPILE=ON || { rm -f $@; exit 1; }

$(TOOLS): $(ENVIRONMENT)
	@echo "Installing the tools for tests and lint into $(VENV)/"
	$(BIN)/pip install --quiet --group dev
	@touch $@

$(ENVIRONMENT): pyproject.toml scripts/system-packages
	@scripts/system-packages $(PYTHON)
	@echo "Installing torch $(TORCH) into $(VENV)/"
	@rm -f $(VENV)/*.stamp
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "pip>=25.1"
	$(BIN)/pip install --quiet torch==$(TORCH) --group demo
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable . \
	  -C wheel.cmake=false -C editable.mode=inplace
	@touch $@
