# Everything is installed inside the checkout: Python's packages in .venv, programs in .tools.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
export PULUMI_SKIP_UPDATE_CHECK := true

INSTALL := "$(BIN)/uv" pip install --quiet --python "$(BIN)/python" --compile-bytecode
COMPILE := "$(BIN)/uv" pip compile pyproject.toml --quiet --universal --python-version 3.11 \
	--no-annotate --custom-compile-command "make pins"
PYTEST := "$(BIN)/pytest" --numprocesses 2 --dist worksteal

.PHONY: help install pulumi demo lint test test-slow pins

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 12

install: .venv/installed pulumi ## Install meshpod and Pulumi

demo: install ## Rehearse a two-host stack on real text
	"$(BIN)/python" -m infra.rehearsal.demo

lint: .venv/installed-dev ## Run ruff and mypy
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"

test: .venv/installed-dev pulumi ## Run the tests that need no containers or TPU compiler
	$(PYTEST) -m "not slow" $(PYTEST_FLAGS)

test-slow: .venv/installed-dev pulumi ## Run the rest; .ci/run installs the tools that they need
	$(PYTEST) -m slow $(PYTEST_FLAGS)

pins: .venv/bin/uv ## Pin the requirements again; PIN_FLAGS=--upgrade moves them forward
	$(COMPILE) $(PIN_FLAGS) --extra infra --extra datasets --group demo --group dev -o requirements/dev.txt
	$(COMPILE) -c requirements/dev.txt --extra infra --group demo -o requirements/base.txt
	$(COMPILE) -c requirements/dev.txt --extra controller -o images/requirements-cpu.txt
	$(COMPILE) -c requirements/dev.txt --extra controller --extra tpu -o images/requirements-tpu.txt
	$(COMPILE) -c requirements/dev.txt --extra controller --extra cuda -o images/requirements-cuda.txt

.venv/bin/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Run make with PYTHON= a Python of 3.11 or later.")'
	$(PYTHON) -m venv .venv
	"$(BIN)/python" -m pip install --quiet uv

.venv/installed: requirements/base.txt pyproject.toml | .venv/bin/uv
	$(INSTALL) -r requirements/base.txt
	$(INSTALL) --no-deps --editable .
	touch $@

# PyTorch goes through pip, whose configuration may offer a build without CUDA's gigabytes.
# Of megatron-core, the tests load one file.
.venv/installed-dev: requirements/dev.txt .venv/installed
	$(INSTALL) -r requirements/dev.txt
	"$(BIN)/python" -m pip install --quiet -c requirements/dev.txt torch==2.13.0
	$(INSTALL) --no-deps megatron-core==0.16.1
	touch $@

# A Pulumi that is installed here is linked into .venv, so that activating that brings it too.
pulumi: | .venv/bin/uv
	@command -v pulumi >/dev/null || { \
		if command -v micromamba >/dev/null; then \
			micromamba create --yes --quiet --prefix "$(CURDIR)/.tools/pulumi" --override-channels \
				--channel conda-forge --no-deps pulumi-core pulumi-sdk-python; \
		else \
			mkdir -p .tools && curl -fsSL -o .tools/install-pulumi.sh https://get.pulumi.com && \
			sh .tools/install-pulumi.sh --install-root "$(CURDIR)/.tools/pulumi" --no-edit-path; \
		fi && ln -sf ../../.tools/pulumi/bin/pulumi .venv/bin/; }
