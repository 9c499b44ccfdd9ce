# Every target does the set-up that it needs. JOBS=N overrides the number of parallel jobs.
# TORCH=2.16.0 uses that release of torch, with an environment and a build folder of its own.

ifndef JOBS
JOBS := $(shell scripts/jobs.sh)
endif
export JOBS

# Paths relative to the checkout let all checkouts share one compiler cache.
export CCACHE_BASEDIR := $(CURDIR)
export CCACHE_NOHASHDIR := 1

# Without its bytecode, each process that imports torch spends seconds compiling it.
unexport PYTHONDONTWRITEBYTECODE

export TORCH
export MEMOPT_VENV ?= $(CURDIR)/.venv$(if $(TORCH),-$(TORCH))
BUILD ?= build$(if $(TORCH),-torch-$(TORCH))
VENV := $(MEMOPT_VENV)/bin
PYTEST := MEM_OPT=$${MEM_OPT:-$(abspath $(BUILD))/bin/mem-opt} $(VENV)/pytest
CXX_FILES = $(shell find api benchmarks compiler engine examples frontend ir passes profiling python report \
                         runtime solver support tests tools -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')

.PHONY: build setup configure demo test wheel check-install lint format sanitize fuzz bench
.NOTPARALLEL:

build: configure
	cmake --build $(BUILD) -j $(JOBS)

setup:
	@scripts/install-packages.sh
	@scripts/install-python.sh requirements.txt

configure: setup
	cmake -S . -B $(BUILD) -G Ninja --log-level=WARNING -DMEMOPT_VENV=$(MEMOPT_VENV) $(CMAKE_FLAGS)

demo: configure
	cmake --build $(BUILD) -j $(JOBS) --target mem-opt
	$(BUILD)/bin/mem-opt demo

# Tests run side by side, so OpenMP's idle threads must sleep instead of spinning.
test: build
	OMP_WAIT_POLICY=PASSIVE ctest --test-dir $(BUILD) -j $(JOBS) --output-on-failure --no-tests=error
	$(PYTEST) -n $(JOBS) --maxprocesses 8

wheel: setup
	@scripts/install-python.sh scripts/wheel-requirements.txt
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) scripts/build-wheel.sh $(MEMOPT_VENV)

# Compiles everything again, for a wheel, so it is not part of CI. It installs the last commit.
check-install: build
	MEMOPT_SLOW=1 $(PYTEST) tests/install

lint: configure
	@clang-format --dry-run --Werror $(CXX_FILES)
	$(VENV)/ruff check
	$(VENV)/ruff format --check
	$(VENV)/mypy
	$(VENV)/python scripts/tidy.py $(BUILD) --jobs $(JOBS)

format: setup
	@clang-format -i $(CXX_FILES)
	$(VENV)/ruff check --fix-only
	$(VENV)/ruff format

# Two more builds, so not part of CI.
sanitize: setup
	scripts/sanitize.sh address build-address $(CMAKE_FLAGS)
	scripts/sanitize.sh thread build-thread $(CMAKE_FLAGS)

# ROUNDS times the trials that `make test` runs, from the seed SEED on.
ROUNDS ?= 100
SEED ?= 0
fuzz: configure
	cmake --build $(BUILD) -j $(JOBS) --target fuzz_tests
	MEMOPT_FUZZ_ROUNDS=$(ROUNDS) MEMOPT_FUZZ_SEED=$(SEED) $(BUILD)/bin/fuzz_tests

# Needs an 80 GB GPU. TARGETS="xl-8 lora-8" picks targets or groups; BENCH_FLAGS go to bench.py.
bench: configure
	cmake --build $(BUILD) -j $(JOBS) --target mem-opt memopt_python
	@scripts/install-python.sh benchmarks/suite/requirements.txt
	@$(VENV)/uv pip install --quiet --python $(VENV)/python --no-deps --target $(BUILD)/unsloth \
		--requirements benchmarks/suite/unsloth-requirements.txt
	PYTHONPATH=$(BUILD)/python:$$PYTHONPATH $(VENV)/python benchmarks/suite/bench.py $(TARGETS) \
		--mem-opt $(BUILD)/bin/mem-opt --unsloth-dir $(BUILD)/unsloth --results $(BUILD)/results.jsonl $(BENCH_FLAGS)
