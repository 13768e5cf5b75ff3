# Every target sets up what it needs, in a virtual environment inside the checkout.
PYTHON ?= python3
PACKAGE := $(sort $(shell find formats planner executor tools -name '*.py'))
PEERS := $(wildcard tests/peers/requirements*.txt)
KERNEL_TESTS := tests/promises/test_properties.py tests/promises/test_golden.py tests/executor/test_meshes.py \
	tests/planner/steps/test_packing.py tests/planner/steps/test_mixing.py
TRAINER_TESTS := $(patsubst %,tests/peers/test_trainer_%.py,transformers trl isolation columns)
# These tests import torch, Dask or botocore.
NEED_EXTRAS := tests/pytorch tests/s3 tests/promises/test_docs.py tests/promises/test_public.py \
	tests/planner/ingest/test_cluster.py
QUICK := -m "not slow" $(addprefix --ignore=,$(NEED_EXTRAS))
EDITABLE := --quiet --config-settings editable_mode=strict -e

export AWS_EC2_METADATA_DISABLED := true
# Tests start hundreds of processes, and without bytecode each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test-quick test test-lowest test-peers test-transformers test-installed lint format bench clean

demo: .venv/base
	.venv/bin/python examples/demo.py

test-quick: .venv/quick
	.venv/bin/pytest -n auto --quiet $(QUICK)

test: .venv/dev
	NUMBA_BOUNDSCHECK=1 .venv/bin/pytest -n auto --quiet $(KERNEL_TESTS)
	.venv/bin/pytest -n auto

# The quick tests, which include the golden plans, on the lowest versions that pyproject.toml allows.
test-lowest: .venv-lowest/ready
	.venv-lowest/bin/pytest -n auto --quiet $(QUICK)

# The same product against other people's libraries, and under tokenizers 0.x, which they require.
# Then the S3 tests once more, on a real server.
test-peers: .venv-peers/ready .venv/dev .venv-s3/bin/weed test-transformers
	.venv-peers/bin/pytest -n auto tests/peers tests/planner/ingest/test_tokenizers.py \
		tests/planner/ingest/test_fast.py tests/promises/test_real_data.py
	PATH="$(CURDIR)/.venv-s3/bin:$$PATH" PLANFEED_TEST_S3=seaweedfs .venv/bin/pytest -n auto tests/s3/test_s3_*.py

# The Trainer's tests on older releases of transformers, but for those that start processes.
# The plugin is that of the newer huggingface_hub, which these releases hide.
test-transformers: $(addprefix .venv-peers/transformers-,4.57/ready 5.6/ready)
	for release in $(^D); do \
		PYTHONPATH=$(CURDIR)/$$release .venv-peers/bin/pytest -n auto --quiet -p no:huggingface_hub \
			-k "not example and not two_ranks" $(TRAINER_TESTS) || exit; \
	done

# What is committed, from a wheel and from a git URL, on two Pythons, and resolved beside training stacks.
test-installed: .venv/dev .venv-3.13/bin/python
	.venv/bin/pytest -n auto tests/installed

lint: .venv/dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-cache

format: .venv/dev
	.venv/bin/ruff check --fix-only .
	.venv/bin/ruff format .

bench: .venv/base .venv-peers/bench .venv-s3/bin/weed
	PATH="$(CURDIR)/.venv-s3/bin:$$PATH" .venv-peers/bin/python benchmarks/run.py $(ONLY)

clean:
	rm -rf .venv .venv-lowest .venv-peers .venv-s3 .venv-3.13 build *.egg-info

# A strict editable install links each file, so it is repeated when the list of files changes.
FILES := build/files-$(firstword $(shell echo $(PACKAGE) | cksum))

$(FILES):
	mkdir -p build && rm -f build/files-* && touch $@

.venv/base: pyproject.toml $(FILES)
	test -d .venv || $(PYTHON) -m venv --upgrade-deps .venv
	.venv/bin/pip install $(EDITABLE) .
	touch $@

.venv/quick: .venv/base
	.venv/bin/pip install $(EDITABLE) '.[test]'
	touch $@

.venv/dev: .venv/base
	.venv/bin/pip install $(EDITABLE) '.[dev]'
	touch $@

.venv-lowest/ready: pyproject.toml $(FILES)
	test -d .venv-lowest || $(PYTHON) -m venv --upgrade-deps .venv-lowest
	sed -nE '/^dependencies = /,/^]/s/^ *"(.+)>=(.+)",.*/\1==\2/p' pyproject.toml > .venv-lowest/pins.txt
	.venv-lowest/bin/pip install $(EDITABLE) '.[test]' -r .venv-lowest/pins.txt
	touch $@

# The pip that comes with Python 3.11 takes over twice as long to sift the releases of this many packages.
.venv-peers/ready: pyproject.toml $(FILES) $(PEERS)
	test -d .venv-peers || $(PYTHON) -m venv --upgrade-deps .venv-peers
	.venv-peers/bin/pip install $(EDITABLE) . $(addprefix -r ,$(filter-out %-no-deps.txt,$(PEERS)))
	.venv-peers/bin/pip install --quiet --no-deps -r tests/peers/requirements-no-deps.txt
	touch $@

.venv-peers/bench: .venv-peers/ready $(wildcard benchmarks/requirements*.txt)
	.venv-peers/bin/pip install --quiet -r benchmarks/requirements.txt
	.venv-peers/bin/pip install --quiet --no-deps -r benchmarks/requirements-no-deps.txt
	touch $@

# Only what differs from the peers' environment, so that torch is installed once.
.venv-peers/transformers-%/ready: tests/peers/transformers-%.txt | .venv-peers/ready
	rm -rf $(@D)
	.venv-peers/bin/pip install --quiet --no-deps --no-compile --target $(@D) -r $<
	touch $@

# SeaweedFS: the one on the PATH, or else conda-forge's.
CONDA := $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))

.venv-s3/bin/weed:
	@if command -v weed >/dev/null; then mkdir -p $(@D) && ln -sf "$$(command -v weed)" $@; \
	elif [ -n "$(CONDA)" ]; then $(CONDA) create -q -y -p $(CURDIR)/.venv-s3 --override-channels -c conda-forge seaweedfs; \
	else echo "The S3 tests need SeaweedFS. Put its weed program on the PATH, or install micromamba." >&2; exit 1; fi

# Likewise. The variable is for pyenv, whose python3.13 runs only when it is chosen.
.venv-3.13/bin/python:
	@if PYENV_VERSION=3.13 python3.13 -m venv --without-pip .venv-3.13 2>/dev/null; then true; \
	elif [ -n "$(CONDA)" ]; then $(CONDA) create -q -y -p $(CURDIR)/.venv-3.13 --override-channels -c conda-forge python=3.13; \
	else echo "These tests need Python 3.13. Put python3.13 on the PATH, or install micromamba." >&2; exit 1; fi
