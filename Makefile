# Everything is installed inside the checkout: Python's packages in .venv, programs in .tools.
# On Python 3.11 the pins give the JAX of TPU v2 and v3, and on later ones the current JAX.
PYTHON ?= python3
VENV ?= .venv
BIN := $(CURDIR)/$(VENV)/bin
export PATH := $(BIN):$(PATH)
export PULUMI_SKIP_UPDATE_CHECK := true

INSTALL := "$(BIN)/uv" pip install --quiet --python "$(BIN)/python" --compile-bytecode
COMPILE := "$(BIN)/uv" pip compile --quiet --python-version 3.11 --no-annotate \
	--custom-compile-command "make pins"
UNIVERSAL := $(COMPILE) pyproject.toml --universal
IN_IMAGES := --extra controller --extra lm-eval --extra wandb
CONDA := micromamba create --yes --quiet --override-channels --channel conda-forge
PYTEST := "$(BIN)/pytest" --dist worksteal
# Slow tests often wait, for a rehearsal's clock or a download, so a third worker fills two cores.
WORKERS := --numprocesses 2
SLOW_WORKERS := --numprocesses 3
# The images' Python, and for each image an environment with exactly its packages.
IMAGE_PYTHON := .tools/python/bin/python
# WITHOUT_LIBTPU=1 is for a package index that forbids libtpu. The tests that need it then skip.
RUNTIMES := $(foreach pins,$(if $(WITHOUT_LIBTPU),,tpu-v3 tpu) cuda,.tools/runtimes/$(pins)/installed)
# Exports are also read with the last transformers 4, over .venv's other packages.
TRANSFORMERS_4 := transformers==4.57.6 tokenizers==0.22.2 huggingface-hub==0.36.2
TORCH_REFERENCES := accelerate==1.16.0 megatron-core==0.16.1 peft==0.22.0 trl==1.21.0
ON_CURRENT := VENV=.tools/current PYTHON=$(IMAGE_PYTHON) VENV_FLAGS=--system-site-packages

.PHONY: help install install-current pulumi demo lint test test-slow test-ci test-current test-all \
	runtimes pins

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 14

install: $(VENV)/installed pulumi ## Install meshpod and Pulumi

demo: install ## Rehearse a two-host stack on real text
	"$(BIN)/python" -m infra.cli.demo

lint: $(VENV)/installed-dev ## Run ruff, import-linter and mypy
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/lint-imports" --no-cache
	"$(BIN)/mypy"

test: $(VENV)/installed-dev pulumi ## Run the quick tests; LONG=1 adds the long ones
	$(PYTEST) $(WORKERS) -m "not slow and not exhaustive$(if $(LONG),, and not long)" $(PYTEST_FLAGS)

test-slow: $(VENV)/installed-dev pulumi runtimes ## Run the long and slow ones; .ci/run installs their tools
	$(PYTEST) $(SLOW_WORKERS) -m "(slow or long) and not exhaustive" $(PYTEST_FLAGS)

test-ci: $(VENV)/installed-dev pulumi runtimes ## Run both together, as .ci/run does
	$(PYTEST) $(SLOW_WORKERS) -m "not exhaustive" $(PYTEST_FLAGS)

install-current: $(IMAGE_PYTHON)
	$(MAKE) .tools/current/installed-dev $(ON_CURRENT)

test-current: $(IMAGE_PYTHON) ## Run `make test LONG=1` on current JAX, whichever Python .venv has
	$(MAKE) test LONG=1 $(ON_CURRENT)

# Current JAX makes no difference to infra, which never imports it.
test-all: $(VENV)/installed-dev pulumi runtimes ## Run everything, with whole matrices
	$(PYTEST) $(SLOW_WORKERS) $(PYTEST_FLAGS)
	PYTEST_ADDOPTS=--ignore=tests/infra $(MAKE) test-current

runtimes: $(RUNTIMES) .tools/transformers-4/installed ## Install each image's packages, and transformers 4

pins: $(VENV)/bin/uv ## Pin the requirements again; PIN_FLAGS=--upgrade moves them forward
	$(UNIVERSAL) $(PIN_FLAGS) -c requirements/runtimes.txt --extra infra --extra datasets \
		--extra lm-eval --extra wandb --group demo --group dev -o requirements/dev.txt
	$(UNIVERSAL) -c requirements/dev.txt --extra infra --extra lm-eval --extra wandb --group demo \
		-o requirements/base.txt
	$(UNIVERSAL) -c requirements/dev.txt $(IN_IMAGES) -o images/requirements-cpu.txt
	$(UNIVERSAL) -c requirements/dev.txt $(IN_IMAGES) --extra tpu -o images/requirements-tpu.txt
	$(UNIVERSAL) -c requirements/dev.txt $(IN_IMAGES) --extra cuda -o images/requirements-cuda.txt
	$(COMPILE) pyproject.toml --python-platform x86_64-manylinux_2_36 -c requirements/base.txt \
		$(IN_IMAGES) --extra tpu-v3 -o images/requirements-tpu-v3.txt
	$(COMPILE) --universal -c requirements/dev.txt --group controller -o images/requirements-controller.txt

$(VENV)/bin/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Run make with PYTHON= a Python of 3.11 or later.")'
	$(PYTHON) -m venv $(VENV_FLAGS) $(VENV)
	"$(BIN)/python" -m pip install --quiet uv

$(VENV)/installed: requirements/base.txt pyproject.toml | $(VENV)/bin/uv
	$(INSTALL) -r requirements/base.txt
	$(INSTALL) --no-deps --editable .
	touch $@

# PyTorch goes through pip, whose configuration may offer a build without CUDA's gigabytes.
# The references that need it come without their dependencies, or uv would fetch those gigabytes.
$(VENV)/installed-dev: requirements/dev.txt $(VENV)/installed
	$(if $(WITHOUT_LIBTPU),grep -v ^libtpu,cat) requirements/dev.txt | $(INSTALL) -r -
	"$(BIN)/python" -m pip install --quiet -c requirements/dev.txt torch==2.13.0
	$(INSTALL) --no-deps $(TORCH_REFERENCES)
	touch $@

$(IMAGE_PYTHON):
	$(CONDA) --prefix "$(CURDIR)/.tools/python" python=3.12 pytorch-cpu=2.13.0

.tools/runtimes/%/installed: images/requirements-%.txt | $(VENV)/bin/uv $(IMAGE_PYTHON)
	"$(BIN)/uv" venv --quiet --clear --python $(IMAGE_PYTHON) $(@D)
	"$(BIN)/uv" pip install --quiet --python $(@D)/bin/python --no-deps -r $<
	touch $@

.tools/transformers-4/installed: | $(VENV)/bin/uv
	$(INSTALL) --no-deps --target $(@D) $(TRANSFORMERS_4)
	touch $@

# A Pulumi that is installed here is linked into .venv, so that activating that brings it too.
pulumi: | $(VENV)/bin/uv
	@command -v pulumi >/dev/null || { $(MAKE) -s .tools/pulumi/bin/pulumi && \
		ln -sf "$(CURDIR)/.tools/pulumi/bin/pulumi" $(VENV)/bin/; }

# A deployment needs a current Pulumi, from its own installer. conda-forge's is old, but serves for
# tests and rehearsals: PULUMI_FROM=conda-forge asks for it, and it is the fallback.
.tools/pulumi/bin/pulumi:
	@mkdir -p .tools
	@{ [ "$(PULUMI_FROM)" != conda-forge ] && \
		curl -fsSL --connect-timeout 10 -o .tools/install-pulumi.sh https://get.pulumi.com && \
		sh .tools/install-pulumi.sh --install-root "$(CURDIR)/.tools/pulumi" --no-edit-path; } || { \
		echo "Taking conda-forge's Pulumi, which is too old to deploy with." && \
		$(CONDA) --prefix "$(CURDIR)/.tools/pulumi" --no-deps pulumi-core pulumi-sdk-python; }
