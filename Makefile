# Every target does the set-up that it needs. JOBS=N overrides the number of parallel jobs.

ifndef JOBS
JOBS := $(shell scripts/jobs.sh)
endif
export JOBS

# Paths relative to the checkout let all checkouts share one compiler cache.
export CCACHE_BASEDIR := $(CURDIR)
export CCACHE_NOHASHDIR := 1

VENV := .venv/bin
CXX_FILES = $(shell find api benchmarks examples frontend ir passes python runtime solver support tests tools \
                         -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')

.PHONY: build setup configure demo test lint format sanitize fuzz bench
.NOTPARALLEL:

build: configure
	cmake --build build -j $(JOBS)

setup:
	@scripts/install-packages.sh
	@scripts/install-python.sh requirements.txt

configure: setup
	cmake -S . -B build -G Ninja --log-level=WARNING $(CMAKE_FLAGS)

demo: configure
	cmake --build build -j $(JOBS) --target mem-opt
	build/bin/mem-opt demo

test: build
	ctest --test-dir build -j $(JOBS) --output-on-failure --no-tests=error
	$(VENV)/pytest -n $(JOBS) --maxprocesses 8

lint: configure
	@clang-format --dry-run --Werror $(CXX_FILES)
	$(VENV)/ruff check
	$(VENV)/ruff format --check
	$(VENV)/mypy
	$(VENV)/python scripts/tidy.py build --jobs $(JOBS)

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
	cmake --build build -j $(JOBS) --target fuzz_tests
	MEMOPT_FUZZ_ROUNDS=$(ROUNDS) MEMOPT_FUZZ_SEED=$(SEED) build/bin/fuzz_tests

# Needs an 80 GB GPU. TARGETS="xl-8 3b-16" picks targets; BENCH_FLAGS go to compare.py.
bench: configure
	cmake --build build -j $(JOBS) --target mem-opt
	@scripts/install-python.sh benchmarks/suite/requirements.txt
	$(VENV)/python benchmarks/suite/compare.py build/bin/mem-opt $(TARGETS) $(BENCH_FLAGS)
