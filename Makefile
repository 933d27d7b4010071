PYTHON ?= python3
JOBS ?= $(shell nproc)
FUZZ_CXX ?= $(lastword clang++ $(sort $(notdir $(wildcard /usr/bin/clang++-??))))
FUZZ_SECONDS ?= 60
VENV := $(CURDIR)/.venv
BIN := $(VENV)/bin
BUILD := build/dev
DIST := dist
WHEEL_ENV = $(CURDIR)/build/wheel/$(shell $(PYTHON) -c 'import sys; print(sys.implementation.cache_tag)')
WHEEL_BUILD = $(WHEEL_ENV)/cmake
export PATH := $(BIN):$(PATH)

CPP := $(shell find benchmarks cpp tests/cpp examples -name '*.cpp' -o -name '*.h' -o -name '*.cu')
BUILD_INPUTS := $(filter cpp/%,$(CPP)) pyproject.toml CMakeLists.txt \
	$(shell find cpp cmake -name CMakeLists.txt -o -name '*.cmake')
NVCC := $(shell command -v nvcc)
TIDY_STAMPS := $(patsubst %,build/tidy/%.ok,$(filter-out $(if $(NVCC),,cpp/cuda/%),$(filter %.cpp,$(CPP))))
ON_GPU := PYTHONPATH=$(CURDIR)/build/gpu/site
# PyTorch's idle threads would otherwise spin on the other test's core.
SIDE_BY_SIDE := OMP_WAIT_POLICY=passive
PYTEST := $(SIDE_BY_SIDE) pytest --numprocesses 2 --dist worksteal
CHANGED = $(shell git diff --name-only --merge-base main; git ls-files --others --exclude-standard)
PIP_INSTALL := $(BIN)/pip install --quiet --no-compile

.PHONY: setup demo check test style lint tidy docs cpp-tests test-cpp test-python test-cuda test-races \
	wheel test-wheel gpu test-gpu bench-gpu sanitize fuzz format clean

setup: $(BUILD)/installed $(VENV)/bytecode

demo: setup
	$(BIN)/headrace demo

# clang-tidy reads only the sources that differ from main, and the slow tests are left out.
check: style test-cpp
	$(MAKE) --no-print-directory --jobs=$(JOBS) tidy TIDY_STAMPS='$(filter $(CHANGED:%=build/tidy/%.ok),$(TIDY_STAMPS))'
	$(PYTEST) -m 'not slow'

test: lint docs test-cpp test-python $(if $(NVCC),test-cuda test-races) test-wheel

$(VENV)/ready: requirements-dev.txt requirements-wheel.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(PIP_INSTALL) -r requirements-dev.txt
	touch $@

# The type checker reads the two generated files from the source tree.
$(BUILD)/installed: $(VENV)/ready $(BUILD_INPUTS)
	@echo "Building Headrace. The first time, this also downloads PyTorch and takes some minutes."
	$(PIP_INSTALL) --no-build-isolation --editable '.[export,serve,ray,iceberg,prepare,search]' \
		--config-settings=build-dir=$(BUILD)
	cp $(BUILD)/cpp/bindings/_core.pyi $(BUILD)/cpp/bindings/_built_with.py python/headrace/
	touch $@

# pip would compile on one core, and the packages' own tests too. Like pip, this passes over files
# that are written for another Python.
$(VENV)/bytecode: $(VENV)/ready pyproject.toml | $(BUILD)/installed
	$(BIN)/python -W ignore -m compileall -qq -j $(JOBS) -x '/site-packages/.*/tests/' $(VENV)/lib || true
	touch $@

cpp-tests: setup
	cmake -S . -B $(BUILD) -DHEADRACE_BUILD_TESTS=ON --log-level=WARNING
	cmake --build $(BUILD) --parallel $(JOBS) --target headrace_tests

lint: style cpp-tests
	$(MAKE) --no-print-directory --jobs=$(JOBS) tidy

style: setup
	clang-format --dry-run --Werror $(CPP)
	ruff format --check .
	ruff check .
	mypy
	lint-imports --no-cache
	$(BIN)/python tools/check_type_names.py $(filter cpp/% tests/%,$(CPP))

tidy: $(TIDY_STAMPS)

# With -Werror, Clang would fail on warnings inside the standard library.
build/tidy/%.ok: % .clang-tidy $(filter %.h,$(CPP))
	@echo clang-tidy $<
	@clang-tidy --quiet --extra-arg=-Wno-error -p $(BUILD) $<
	@mkdir -p $(@D) && touch $@

docs: setup
	NO_MKDOCS_2_WARNING=1 mkdocs build --strict

# Once on the best instruction set, and once on the portable one.
test-cpp: cpp-tests
	ctest --test-dir $(BUILD) --output-on-failure --no-tests=error --label-exclude 'emulated|races|gpu'

# The build has compiled the kernels for the GPU. This runs them under Thrust's host back end.
test-cuda: cpp-tests
	$(SIDE_BY_SIDE) ctest --test-dir $(BUILD) --output-on-failure --no-tests=error --label-regex emulated --parallel $(JOBS)

# Older ThreadSanitizers cannot start under the address randomization of newer kernels.
test-races: cpp-tests
	cmake --build $(BUILD) --parallel $(JOBS) --target headrace_races
	$$(setarch -R true 2>/dev/null && echo setarch -R) \
		ctest --test-dir $(BUILD) --output-on-failure --no-tests=error --label-regex races

# These three download nothing: they use the packages that $(PYTHON) has. With --verbose, the
# tests say what they skip.
gpu:
	@test -n "$(NVCC)" || { echo "This needs nvcc on the PATH."; exit 1; }
	cmake -S . -B build/gpu -DSKBUILD=ON -DPython_EXECUTABLE="$$(command -v $(PYTHON))" --log-level=WARNING
	cmake --build build/gpu --parallel $(JOBS) --target _core core_stub
	rm -rf build/gpu/site && mkdir build/gpu/site && cp -r python/headrace build/gpu/site
	cmake --install build/gpu --component python --prefix build/gpu/site

test-gpu: gpu
	$(ON_GPU) ctest --test-dir build/gpu --verbose --no-tests=error --label-regex gpu --parallel 4
	$(ON_GPU) HEADRACE_TEST_GPU=1 PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 \
		$(PYTHON) -m pytest -q tests/python/test_gpu.py -k equal_the_cpus
	$(ON_GPU) $(PYTHON) examples/gpu_tables.py

bench-gpu: gpu
	$(ON_GPU) $(PYTHON) benchmarks/gpu.py

test-python: setup
	$(PYTEST)

# Arrow's libraries stay out of the wheel: it uses those of pyarrow, whose version it pins.
wheel:
	test -x $(WHEEL_ENV)/bin/pip || $(PYTHON) -m venv $(WHEEL_ENV)
	$(WHEEL_ENV)/bin/pip install --quiet -r requirements-wheel.txt $(PYARROW:%='pyarrow==%.*')
	rm -rf build/wheel/unchecked
	@echo "Building the wheel. The first time, this takes some minutes."
	PATH="$(WHEEL_ENV)/bin:$$PATH" pip wheel --quiet --no-build-isolation --no-deps . \
		--config-settings=build-dir=$(WHEEL_BUILD) --wheel-dir build/wheel/unchecked
	PATH="$(WHEEL_ENV)/bin:$$PATH" auditwheel repair --exclude 'libarrow.so.*' --exclude 'libparquet.so.*' \
		--wheel-dir $(DIST) build/wheel/unchecked/*.whl

# This wheel comes from the development build, which saves compiling everything again.
test-wheel: setup
	rm -rf build/wheel/tested
	$(MAKE) --no-print-directory wheel WHEEL_ENV=$(VENV) WHEEL_BUILD=$(BUILD) DIST=build/wheel/tested
	HEADRACE_WHEEL=$$(realpath build/wheel/tested/*.whl) pytest tests/wheel

sanitize: $(VENV)/ready
	set -e; for kind in address,undefined thread; do \
		folder=build/$${kind%,*}; \
		cmake -S . -B $$folder -G Ninja -DHEADRACE_SANITIZE=$$kind -DHEADRACE_BUILD_TESTS=ON \
			-DHEADRACE_PYARROW_PYTHON=$(BIN)/python -DCMAKE_CXX_FLAGS_RELEASE=-O1; \
		cmake --build $$folder --parallel $(JOBS) --target headrace_tests; \
		ctest --test-dir $$folder --output-on-failure --no-tests=error; \
	done

# Needs Clang 16 or later, and its runtime libraries.
fuzz: $(VENV)/ready
	cmake -S . -B build/fuzz -G Ninja -DCMAKE_CXX_COMPILER=$(FUZZ_CXX) -DHEADRACE_CUDA=OFF \
		-DHEADRACE_SANITIZE=fuzzer-no-link,address,undefined -DHEADRACE_BUILD_TESTS=ON \
		-DHEADRACE_PYARROW_PYTHON=$(BIN)/python -DCMAKE_CXX_FLAGS_RELEASE='-O1 -D_GLIBCXX_ASSERTIONS'
	cmake --build build/fuzz --parallel $(JOBS) --target headrace_fuzz
	tests/cpp/fuzz/run.sh build/fuzz $(FUZZ_SECONDS)

format: $(VENV)/ready
	clang-format -i $(CPP)
	ruff check --quiet --fix --exit-zero .
	ruff format --quiet .

clean:
	rm -rf build

include benchmarks/targets.mk
