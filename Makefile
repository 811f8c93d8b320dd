PYTHON ?= python3
TORCH ?= torch==2.13.0
# The oldest torch that pyproject.toml admits. Its wheel is a CUDA build.
OLDEST_TORCH ?= torch==2.11.0
VENV ?= .venv
OLDEST_VENV ?= .venv-oldest
VLLM ?= vllm==0.36.0
VLLM_VENV ?= .venv-vllm
# 7.5 is there to be left out, as from the list in NVIDIA's containers.
CUDA_ARCHS ?= 7.5 8.0 9.0
OLDEST_SAMPLE ?= test/operators/test_{matmul,compiled_products,indexer_edges,key_ranges}.py \
	test/nn/test_{collect_losses,sparse_layer_state}.py \
	test/hf/forward/test_training.py::test_a_compiled_model_is_one_graph \
	test/hf/forward/test_outputs.py::test_steps_over_a_static_cache_compile_once
CTEST_CMD ?= ctest --test-dir build/kernels --output-on-failure --parallel 4

# With the default shell, some versions of make look commands up in the PATH that they started with.
SHELL := bash
# gpu-check runs on the machine's own Python; everything else in $(VENV).
SYSTEM_PATH := $(PATH)
export PATH := $(abspath $(VENV))/bin:$(PATH)
CXX_FILES = $(shell find csrc torch_ext test -name '*.h' -o -name '*.cpp' -o -name '*.cu*')
CMAKE = cmake -S test -G Ninja --log-level=WARNING \
	-DTORCH_INCLUDE=$$(python -c 'import torch; print(torch.__path__[0])')/include

.PHONY: demo demo-convert docs test test-all test-big test-kernels test-aarch64 test-oldest test-vllm cuda-costs \
	gpu-check gpu-rehearsal gpu-wheels bench lint format build emulator clean

# The variable keeps the profiler, which measures the memory, quiet.
demo: build
	KINETO_LOG_LEVEL=6 python examples/train_indexer.py

demo-convert: build
	rm -rf out/demo && mkdir -p out && python examples/corpus.py > out/manual.txt
	fulmen convert HuggingFaceTB/SmolLM2-135M --data out/manual.txt --out out/demo --eval-sequences 1

# Spinning threads of one worker would starve the other. Reordering would leave the files with few,
# long tests to the end.
PYTEST = OMP_WAIT_POLICY=passive python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

test: build emulator
	$(PYTEST) --part quick

test-all: test
	$(PYTEST) --part rest

test-big: build
	python -m pytest -m big

test-kernels: $(VENV)/installed
	$(CMAKE) -B build/kernels -DKERNEL_TESTS=ON
	cmake --build build/kernels
	$(CTEST_CMD)

# The portable CPU path. Needs Debian's g++-aarch64-linux-gnu, qemu-user and googletest.
test-aarch64: $(VENV)/installed
	$(CMAKE) -B build/aarch64 -DKERNEL_TESTS=ON -DCMAKE_SYSTEM_NAME=Linux \
		-DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
		-DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc -DFETCHCONTENT_SOURCE_DIR_GOOGLETEST=/usr/src/googletest
	cmake --build build/aarch64 --target kernel_tests
	qemu-aarch64 -L /usr/aarch64-linux-gnu build/aarch64/kernel_tests --gtest_filter='*portable*' \
		--gtest_brief=1

# With nvcc this is also the real CUDA build, which needs no GPU.
test-oldest: $(OLDEST_VENV)/installed
	PATH="$(abspath $(OLDEST_VENV))/bin:$$PATH" FULMEN_WERROR=1 TORCH_CUDA_ARCH_LIST='$(CUDA_ARCHS)' \
		python setup.py --quiet build --build-lib build/oldest
	PYTHONPATH=build/oldest $(OLDEST_VENV)/bin/python -m pytest --backend cpu -m 'not big' \
		$(if $(shell command -v nvcc),test/cuda_build/check_build.py) $(OLDEST_SAMPLE)

test-vllm: $(VLLM_VENV)/installed build
	$(VLLM_VENV)/bin/python -m pytest --confcutdir test/serving test/serving/test_*.py

# Counts what the CUDA kernels ask of a GPU. Needs neither nvcc nor a GPU.
cuda-costs: export FULMEN_EMULATOR = costs
cuda-costs: build
	$(CMAKE) -B build/costs -DCOUNTING=ON
	cmake --build build/costs
	python -m pytest --quiet test/costs/check_counter.py
	PYTHONPATH=test python test/costs/cuda_costs.py $(CASES)

gpu-check:
	PATH='$(SYSTEM_PATH)' $(PYTHON) tools/gpu_check.py $(STEPS)

# The same script, with the emulator in the card's place.
gpu-rehearsal: build emulator
	python tools/gpu_check.py --rehearsal

# What gpu-check's steps import, for a machine with no network.
gpu-wheels: $(VENV)/installed
	python tools/gpu_wheels.py --python $(or $(GPU_PYTHON),3.12) --machine $(or $(GPU_MACHINE),x86_64)

bench: build
	python benchmarks/run.py $(ONLY)

docs: build
	mkdocs build

lint: $(VENV)/installed
	ruff check .
	ruff format --check .
	mypy
	lint-imports --no-cache
	@clang-format --dry-run --Werror $(CXX_FILES)

format: $(VENV)/installed
	ruff check --fix-only .
	ruff format .
	@clang-format -i $(CXX_FILES)

build: $(VENV)/installed
	python setup.py --quiet build_ext --inplace
	$(if $(filter 1,$(RUN_CTEST)),$(MAKE) test-kernels)

emulator: $(VENV)/installed
	$(CMAKE) -B build/emulator
	cmake --build build/emulator

# Megatron-Core asks for Python 3.12 and for GPU packages, and its tests here need neither.
$(VENV)/installed: pyproject.toml Makefile
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet '$(TORCH)' 'setuptools>=77' ninja
	$(VENV)/bin/python -m pip install --quiet --no-build-isolation --editable '.[convert,docs,test,lint]'
	$(VENV)/bin/python -m pip install --quiet --no-deps --ignore-requires-python \
		megatron-core==0.19.2 triton
	touch $@

$(OLDEST_VENV)/installed: Makefile
	test -d $(OLDEST_VENV) || $(PYTHON) -m venv $(OLDEST_VENV)
	$(OLDEST_VENV)/bin/python -m pip install --quiet '$(OLDEST_TORCH)' 'setuptools>=77' ninja \
		accelerate expecttest hypothesis numpy peft pytest 'transformers==5.27.*'
	$(OLDEST_VENV)/bin/python -m pip install --quiet --no-deps nvidia-cutlass==4.2.0.0
	touch $@

# vLLM's wheel is for CUDA. Without its GPU packages it runs on the platform in test/serving.
$(VLLM_VENV)/installed: pyproject.toml Makefile
	test -d $(VLLM_VENV) || $(PYTHON) -m venv $(VLLM_VENV)
	$(VLLM_VENV)/bin/python -m pip install --quiet '$(TORCH)' 'setuptools>=77' accelerate ninja peft pytest
	$(VLLM_VENV)/bin/python -m pip install --quiet --no-deps '$(VLLM)'
	$(VLLM_VENV)/bin/python test/serving/requirements.py > $(VLLM_VENV)/requirements.txt
	$(VLLM_VENV)/bin/python -m pip install --quiet --no-warn-conflicts -r $(VLLM_VENV)/requirements.txt
	$(VLLM_VENV)/bin/python -m pip install --quiet --no-deps --no-build-isolation \
		--editable . --editable test/serving/platform
	touch $@

clean:
	rm -rf build python/fulmen/_C*.so
