PYTHON ?= python3
TORCH := torch==2.13.0

MAIN := .venvs/main
MXNET := .venvs/mxnet
MINDSPORE := .venvs/mindspore
DEMO := .venvs/demo
SMDEBUG := .venvs/smdebug
WANDB := .venvs/wandb
BUILDER := .venvs/builder
# Without micromamba, the tests' S3 server is moto's.
MINIO := $(if $(shell command -v micromamba),.venvs/minio/bin/minio)
CORE_SOURCES := setup.py $(wildcard tevent/*/*.pyx tevent/*/*/*.pyx tevent/_core/*.pxd tevent/_core/c*/*)
SANITIZED := build/sanitized
HAS_MXNET := $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m))
KERNEL_SOURCES := $(addprefix tevent/_core/c/,view.c widen.c summary.c parallel.c kernel.c kernel_baseline.c)
NEON_CC ?= aarch64-linux-gnu-gcc
NEON_RUN ?= qemu-aarch64
CONDA := micromamba create -q -y --override-channels -c conda-forge
PYTHONS := $(shell sed -n 's/.*"Programming Language :: Python :: \(3\.[0-9]*\)".*/\1/p' pyproject.toml)
FLOORS := $(sort $(shell grep -oE '"[A-Za-z0-9_-]+>=[0-9a-z.]+' pyproject.toml | sed 's/"//; s/>=/==/'))
EXTRAS := cuda,huggingface,ignite,lightning,report,s3,sns,spark,tensorboard,torch
RESULTS := build/gpu.txt
GLIBC := 2.17
MACHINE := $(shell uname -m)

# Only the modules that are used get compiled, and only once.
INSTALL := install -q --no-compile
unexport PYTHONDONTWRITEBYTECODE
OTHER_TARGETS := --ignore tests/mxnet --ignore tests/mindspore --ignore tests/test_packaging.py
# Two processes with two threads each would spend their time waiting for each other.
PYTEST := OMP_WAIT_POLICY=passive $(MAIN)/bin/pytest -q -n 2 --dist loadfile $(OTHER_TARGETS)
# These hold no quick test, and merely importing them takes seconds.
NOT_QUICK = $(addprefix tests/,gpu huggingface ignite importing jax lightning s3 spark sql tensorboard_export torture trainers) \
  $(shell grep -rlE --include 'test_*.py' '^(pytestmark = |    )pytest.mark.slow,?$$' tests)
NOT_BY_VERSION := $(addprefix tests/,gpu huggingface ignite jax lightning report/test_browser.py s3 spark trainers)

.PHONY: demo bench test quick lint test-main test-mxnet test-mindspore test-sanitized
.PHONY: test-packaging check-gpu test-neon test-versions test-oldest test-newest torture wheels programs clean

demo: $(DEMO)/.ready
	$(DEMO)/bin/python examples/digits_cnn.py

test:
	$(MAKE) -j2 $(MAIN)/.ready $(MINIO) programs
	$(MAKE) -j2 --output-sync test-packaging test-sanitized lint test-mxnet test-mindspore
	$(MAKE) test-main

quick: $(MAIN)/.ready build/.core
	$(MAIN)/bin/ruff check .
	$(PYTEST) -x -m "not slow" $(addprefix --ignore ,$(NOT_QUICK))

# make bench ARGS="saving --out s3://bucket/prefix"
bench: $(MAIN)/.ready build/.core $(MINIO) $(WANDB)/.ready $(if $(HAS_MXNET),$(MXNET)/.ready $(SMDEBUG)/.ready)
	$(MAIN)/bin/python -m benchmarks $(ARGS)

lint: $(MAIN)/.ready
	$(MAIN)/bin/ruff check .
	$(MAIN)/bin/ruff format --check .
	$(MAIN)/bin/lint-imports --no-cache
	$(MAIN)/bin/mypy

test-main: $(MAIN)/.ready build/.core $(MINIO) programs
	$(PYTEST)

test-packaging: $(MAIN)/.ready
	$(MAIN)/bin/pytest -q tests/test_packaging.py

test-versions: test-oldest test-newest

# make test-oldest ARGS="--last-failed"
test-oldest test-newest: test-%: .venvs/%/.ready $(MINIO)
	.venvs/$*/bin/python setup.py -q build_ext --inplace -j2
	CONDA_PREFIX=$(CURDIR)/.venvs/$* OMP_WAIT_POLICY=passive \
	.venvs/$*/bin/pytest -q -o cache_dir=.pytest_cache/$* \
	  $(OTHER_TARGETS) $(addprefix --ignore ,$(NOT_BY_VERSION)) -k "not jax" $(ARGS)

wheels: $(BUILDER)/.ready
	rm -rf dist
	$(BUILDER)/bin/python -m build -q --sdist
	$(MAKE) $(addprefix wheel-,$(PYTHONS))

# LDSHARED keeps conda's folders out of the binaries. The wheel is tried with nothing on PATH.
wheel-%:
	rm -rf build/$@
	$(CONDA) -p $(CURDIR)/build/$@ python=$* pip
	PATH="$(CURDIR)/$(BUILDER)/bin:$$PATH" CC=gcc LDSHARED="gcc -shared -specs=$(CURDIR)/$(BUILDER)/specs" \
	build/$@/bin/pip wheel -q --no-cache-dir --no-deps -w build/$@/built dist/*.tar.gz
	PATH="$(CURDIR)/$(BUILDER)/bin" auditwheel repair --only-plat \
	  --plat manylinux_$(subst .,_,$(GLIBC))_$(MACHINE) -w build/$@/tagged build/$@/built/*.whl
	PATH= build/$@/bin/pip $(INSTALL) --only-binary :all: build/$@/tagged/*.whl
	PATH= build/$@/bin/python -I examples/numpy_regression.py build/$@/run
	mv build/$@/tagged/*.whl dist
	rm -rf build/$@

# make torture ARGS="--kills 1000 --store disk --seed 7 --faults power_cut"
torture: $(MAIN)/.ready build/.core $(MINIO)
	$(MAIN)/bin/python -m tests.torture --kills 200 $(ARGS)

# The same binary again, under the oldest NumPy.
ifdef HAS_MXNET
test-mxnet: $(MXNET)/.ready build/.core
	$(MXNET)/bin/pytest -q tests/mxnet tests/core tests/hook tests/trials tests/analysis --ignore-glob '*_pytorch.py'
else
test-mxnet:
	@echo "skipped: MXNet 1.9.1 has no working build for $(shell uname -sm)"
endif

test-mindspore: $(MINDSPORE)/.ready build/.core
	$(MINDSPORE)/bin/pytest -q tests/mindspore

# It uses your own environment, with its CUDA build of PyTorch, and needs no network.
# make check-gpu RESULTS=h100.txt ARGS="-n 8"
check-gpu: SHELL := bash
check-gpu:
	mkdir -p $(dir $(RESULTS))
	set -o pipefail; export TEVENT_TEST_NEEDS_GPU=1 PYTHONUNBUFFERED=1; { \
	  step() { echo "== $$*"; $(PYTHON) "$$@" || failed="$$failed, $$*"; echo "== $$SECONDS s"; }; \
	  step setup.py -q egg_info build_ext --inplace -j8; \
	  step -m tevent doctor; \
	  step -m pytest -q -ra tests/gpu $(ARGS); \
	  step -m benchmarks.gpu; \
	  [ -z "$$failed" ] || { echo "== failed: $${failed:2}"; false; }; } 2>&1 | tee $(RESULTS)

# Python frees little at exit, so the tests count references in place of the leak checker.
test-sanitized: $(MAIN)/.ready
	TEVENT_SANITIZE=1 $(MAIN)/bin/python setup.py -q build -j2 --build-base $(SANITIZED) --build-lib $(SANITIZED)/lib
	LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc TEVENT_SANITIZE=1 \
	$(MAIN)/bin/pytest -q --capture=sys -o pythonpath="$(SANITIZED)/lib ." tests/core

# The kernels' property tests, against the AArch64 kernels under emulation.
test-neon: $(MAIN)/.ready build/.core
	@command -v $(NEON_CC) >/dev/null && command -v $(NEON_RUN) >/dev/null || { \
	  echo "test-neon needs $(NEON_CC) and $(NEON_RUN). On Debian:"; \
	  echo "  apt-get install gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user"; exit 1; }
	$(NEON_CC) -O3 -fno-math-errno -Wall -Wextra -Werror -static -Itevent/_core/c \
	  tests/core/kernel_driver.c $(KERNEL_SOURCES) -lm -o build/neon_driver
	TEVENT_TEST_DRIVER="$(NEON_RUN) build/neon_driver" TEVENT_TEST_DRIVER_ISA=neon \
	$(MAIN)/bin/pytest -q tests/core/test_kernels.py

build/.core: $(CORE_SOURCES) | $(MAIN)/.ready
	$(MAIN)/bin/python setup.py -q build_ext --inplace -j2
	touch $@

# torch goes in first and by its pin: as another package's dependency, pip takes a far larger build.
$(MAIN)/.ready: pyproject.toml tests/requirements.txt
	$(PYTHON) -m venv $(MAIN)
	$(MAIN)/bin/pip $(INSTALL) $(TORCH)
	$(MAIN)/bin/pip $(INSTALL) -r tests/requirements.txt
	$(MAIN)/bin/pip $(INSTALL) -e ".[$(EXTRAS)]"
	mkdir -p build && touch build/.core $@

# For the tests of the report and of Spark.
programs:
	@missing="$$(command -v chromedriver >/dev/null || echo chromium chromium-driver; \
	  command -v java >/dev/null || echo default-jre-headless)"; \
	if [ -z "$$missing" ]; then :; \
	elif [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null; then \
	  apt-get update -qq && DEBIAN_FRONTEND=noninteractive \
	  apt-get install -y -qq --no-install-recommends $$missing >/dev/null; \
	else echo "The tests need these programs, as Debian names them:" $$missing; exit 1; fi

.venvs/minio/bin/minio:
	$(CONDA) -p $(CURDIR)/.venvs/minio minio-server

# A compiler that links against an old C library, whatever the system's is.
$(BUILDER)/.ready:
	$(CONDA) -p $(CURDIR)/$(@D) python pip gcc=14 sysroot_linux-$(MACHINE:x86_%=%)=$(GLIBC)
	$(@D)/bin/pip $(INSTALL) auditwheel build patchelf
	$(@D)/bin/gcc -dumpspecs > $(@D)/specs
	touch $@

# conda-forge's PyTorch is far smaller than PyPI's, but lags behind, so only the oldest is from there.
# Its optional optree needs a newer C++ library than the system's, which pyarrow loads first.
.venvs/oldest/.ready: pyproject.toml tests/requirements.txt
	rm -rf $(@D)
	$(CONDA) -p $(CURDIR)/$(@D) python=$(firstword $(PYTHONS)) pip \
	  $(patsubst torch%,pytorch-cpu%,$(filter torch==% numpy==%,$(FLOORS)))
	$(@D)/bin/pip uninstall -q -y optree
	printf '%s\n' $(FLOORS) > $(@D)/floors.txt
	$(@D)/bin/pip $(INSTALL) -c $(@D)/floors.txt -r tests/requirements.txt -e ".[$(EXTRAS)]"
	touch $@

.venvs/newest/.ready: pyproject.toml tests/requirements.txt
	rm -rf $(@D)
	$(CONDA) -p $(CURDIR)/$(@D) python=$(lastword $(PYTHONS)) pip
	$(@D)/bin/pip $(INSTALL) -r tests/requirements.txt -e ".[$(EXTRAS)]"
	touch $@

# Each is named after its extra, and runs the checkout as the main environment built it.
$(MXNET)/.ready $(MINDSPORE)/.ready: $(MAIN)/.ready
	$(PYTHON) -m venv $(@D)
	$(MAIN)/bin/python -I tests/dependencies.py $(notdir $(@D)) > $(@D)/requirements.txt
	$(@D)/bin/pip $(INSTALL) pytest -r $(@D)/requirements.txt
	echo "$(CURDIR)" > "$$($(@D)/bin/python -c 'import site; print(site.getsitepackages()[0])')/tevent.pth"
	touch $@

# The benchmarks' peers.
$(SMDEBUG)/.ready $(WANDB)/.ready: .venvs/%/.ready: benchmarks/requirements-%.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q $(TORCH)
	$(@D)/bin/pip install -q -r $<
	touch $@

$(DEMO)/.ready: pyproject.toml $(CORE_SOURCES)
	$(PYTHON) -m venv $(DEMO)
	$(DEMO)/bin/pip install -q $(TORCH)
	$(DEMO)/bin/pip install -q scikit-learn -e ".[torch,report]"
	touch $@

clean:
	rm -rf .venvs build dist *.egg-info tevent/*/*.so tevent/*/*/*.so
