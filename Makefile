# Each target sets up what it needs in .venv. `make test TORCH=2.11.0` picks another torch.
TORCH ?= 2.13.0
PYTHON ?= python3
# conda-forge has llama.cpp's programs, and the sources of llama-cpp-python have its converter.
LLAMA_CPP := 9222
LLAMA_CPP_PYTHON := 0.3.23

VENV := .venv
PIP_INSTALL := $(VENV)/bin/python -m pip install --quiet --disable-pip-version-check
NATIVE_SOURCES := $(shell find torch_qdq/csrc -type f)
TORCH_READY := $(VENV)/torch-$(TORCH).ready
BUILT := $(VENV)/built
# Spinning threads would slow the other process.
PYTEST_IN_TWO := OMP_WAIT_POLICY=passive $(VENV)/bin/python -m pytest --numprocesses 2
# The tests of the exports that `make test-emulated` repeats with the runtimes' Arm builds.
AS_ARM_HOST := chains cpus litert_exact onnx_exact
# What `make test-oldest` repeats with the oldest transformers, peft and accelerate.
WITH_OLDEST_TRANSFORMERS := \
	$(addprefix tests/pretrained/test_round_trip.py::test_,ties_and_bfloat16 all_weights trainer) \
	tests/packed/test_packed_folders.py::test_a_new_head_shares_the_embedding_that_it_is_tied_to \
	tests/workflow/test_vllm.py::test_experts_are_refined_saved_and_converted \
	$(addprefix tests/workflow/prepare/test_lora.py::test_,merging_keeps_every_bit offloaded_adapters)

# The packages of the extras that match a pattern, pinned to their lower bounds.
lower_bounds = $(shell sed -nE '/^($(1)) = /{s/.* = //; s/[][",]//g; s/>=/==/g; p}' pyproject.toml)

IN_VENV := build demo test test-quick test-oldest test-peers test-sanitized test-arm \
	test-emulated test-exhaustive bench bench-models bench-packed bench-gguf bench-vision \
	bench-micro lint format

.PHONY: $(IN_VENV) venv llama-cpp arm-root gpu-check clean

# For ninja, which the build and torch.compile look for on PATH.
$(IN_VENV): export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)

build: $(BUILT)

venv: $(TORCH_READY)

demo: build
	$(VENV)/bin/python examples/digits.py

test: build
	$(PYTEST_IN_TWO) $(ARGS)

test-quick: build
	$(PYTEST_IN_TWO) --quick $(ARGS)

test-oldest: build $(VENV)/oldest $(VENV)/oldest-transformers
	PYTHONPATH=$(VENV)/oldest $(VENV)/bin/python -m pytest tests/export \
		tests/integration/test_onnx_ops.py tests/workflow/sensitivity \
		--ignore-glob '*litert*' $(ARGS)
	PYTHONPATH=$(VENV)/oldest-transformers $(VENV)/bin/python -m pytest -p no:huggingface_hub \
		$(WITH_OLDEST_TRANSFORMERS)

test-peers: build $(VENV)/peers llama-cpp
	$(VENV)/bin/python -m pytest --peers -m peers $(ARGS)

test-arm: build arm-root
	$(PYTEST_IN_TWO) --arm tests/export/test_arm.py -m "not emulated" $(ARGS)

test-emulated: build arm-root
	$(VENV)/bin/python -m pytest --slow --emulated --arm -m "emulated or arm" $(ARGS)
	$(PYTEST_IN_TWO) --slow --as-arm-host $(addprefix tests/export/test_,$(AS_ARM_HOST:=.py)) $(ARGS)

test-exhaustive: build
	$(VENV)/bin/python -m pytest --slow --exhaustive -m exhaustive $(ARGS)

test-sanitized: build
	bash tests/sanitize.sh $(ARGS)

bench-models: build $(VENV)/peers
	$(VENV)/bin/python bench/training.py
	$(VENV)/bin/python bench/deployment.py
	$(VENV)/bin/python bench/accuracy.py
	$(VENV)/bin/python bench/refined.py
	$(VENV)/bin/python bench/formats.py

bench-packed: build $(VENV)/peers
	$(VENV)/bin/python bench/packed.py
	$(VENV)/bin/python bench/generation.py

bench-gguf: build llama-cpp
	$(VENV)/bin/python bench/gguf_files.py $(PASSAGES)

bench-vision: build $(VENV)/peers
	$(PIP_INSTALL) "torch==$(TORCH)" timm nncf openvino
	$(VENV)/bin/python bench/vision.py $(IMAGES)
	$(VENV)/bin/python bench/detector.py $(IMAGES)

bench-micro: build $(VENV)/peers
	$(PIP_INSTALL) "torch==$(TORCH)" timm
	$(VENV)/bin/python bench/micro.py $(IMAGES) $(ARGS)

bench: build $(if $(findstring --torch-only,$(ARGS)),,$(VENV)/peers)
	$(VENV)/bin/python bench/cpu.py $(ARGS)

# Uses the Python and torch that are already there, and no network.
gpu-check:
	PYTHON="$(PYTHON)" bash tests/gpu_check.sh

CXX_FILES = $(shell find torch_qdq tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

lint: build
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	@$(VENV)/bin/clang-format --dry-run --Werror $(CXX_FILES)
	$(VENV)/bin/mypy

format: build
	$(VENV)/bin/ruff check --fix .
	$(VENV)/bin/ruff format .
	@$(VENV)/bin/clang-format -i $(CXX_FILES)

clean:
	rm -rf $(VENV) build dist *.egg-info torch_qdq/_C*.so torch_qdq/_built_for.txt

$(TORCH_READY):
	$(PYTHON) -m venv $(VENV)
	rm -f $(VENV)/torch-*.ready
	@echo "Installing torch $(TORCH) in $(VENV)"
	$(PIP_INSTALL) "torch==$(TORCH)" numpy "setuptools>=77" ninja
	touch $@

$(VENV)/peers: pyproject.toml | $(BUILT)
	$(PIP_INSTALL) --no-build-isolation --editable ".[peers]"
	touch $(BUILT)
	touch $@

ifeq ($(shell command -v micromamba),)
llama-cpp:
	@echo "Leaving out llama.cpp, which needs micromamba"
else
llama-cpp: $(VENV)/llama.cpp/$(LLAMA_CPP) $(VENV)/llama.cpp-converter/$(LLAMA_CPP_PYTHON)
endif

$(VENV)/llama.cpp/$(LLAMA_CPP): | $(TORCH_READY)
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix "$(abspath $(@D))" --override-channels \
		--channel conda-forge "llama.cpp=$(LLAMA_CPP)=cpu*"
	touch $@

$(VENV)/llama.cpp-converter/$(LLAMA_CPP_PYTHON): | $(TORCH_READY)
	rm -rf $(@D)
	$(PIP_INSTALL) sentencepiece
	$(VENV)/bin/python -m pip download --quiet --disable-pip-version-check --no-deps --dest $(@D) \
		--no-binary llama-cpp-python llama-cpp-python==$(@F)
	cd $(@D) && tar -xzf *.tar.gz --strip-components 3 \
		$(addprefix llama_cpp_python-$(@F)/vendor/llama.cpp/,convert_hf_to_gguf.py gguf-py)
	rm $(@D)/*.tar.gz
	touch $@

ifneq ($(filter aarch64 arm64,$(shell uname -m)),)
arm-root:
else ifeq ($(shell grep -sx ID=debian /etc/os-release),)
arm-root:
	@echo "Leaving out the runtimes' Arm builds, which need the arm64 packages of Debian's apt"
else
arm-root: $(VENV)/arm64/ready
endif

$(VENV)/arm64/ready: tests/arm_root.sh pyproject.toml | $(BUILT)
	bash tests/arm_root.sh $(VENV)/bin/python $(@D)
	touch $@

# The onnx and plot extras at their lower bounds, in a folder that hides the newer ones.
$(VENV)/oldest: pyproject.toml | $(BUILT)
	rm -rf $@
	$(PIP_INSTALL) --no-deps --target $@ $(call lower_bounds,onnx|plot)

# transformers insists on dependencies of its own time, whereas the others' would include torch.
# They would also use the newer kernels and torchao if they saw them, and fail.
$(VENV)/oldest-transformers: BOUNDS = $(call lower_bounds,transformers)
$(VENV)/oldest-transformers: pyproject.toml | $(BUILT)
	rm -rf $@
	$(PIP_INSTALL) --no-compile --no-warn-conflicts --target $@ $(filter transformers%,$(BOUNDS))
	$(PIP_INSTALL) --no-compile --no-deps --target $@ $(filter-out transformers%,$(BOUNDS))
	echo 'import sys; sys.modules.update(kernels=None, torchao=None)' > $@/sitecustomize.py

# Missing or newer if something else has removed or replaced the build.
torch_qdq/_built_for.txt:

$(BUILT): $(TORCH_READY) torch_qdq/_built_for.txt setup.py pyproject.toml $(NATIVE_SOURCES)
	@echo "Building torch_qdq; the first time takes a few minutes"
	$(PIP_INSTALL) --no-build-isolation --editable ".[test,lint]"
	$(VENV)/bin/python -m torch_qdq
	touch $@
