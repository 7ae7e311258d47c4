PYTHON ?= python3
VENV ?= .venv
SHARED ?= ../shared
export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: setup demo test test-slurm lint docs bench gpu-check
setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# make demo DATA=<class folders> runs the same stages on your own images.
demo: setup
ifdef DATA
	$(VENV)/bin/swinvit run demo "images=$$DATA" "out=runs/demo-$$(basename "$$DATA")" settings=data.image_size=32 \
		settings=train.batch_size=32 settings=train.steps=900
else
	$(VENV)/bin/python launch/demo_images.py runs/demo/mnist
	$(VENV)/bin/swinvit run demo images=runs/demo/mnist
endif

test: setup
	$(VENV)/bin/pytest -q -n 2 --dist loadgroup

# Needs root and Debian's slurmctld, slurmd, slurm-client, munge and iproute2.
test-slurm: setup
	$(VENV)/bin/pytest -q -m slurm -n 2 --dist loadfile

lint: setup
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache

docs: setup
	$(VENV)/bin/python docs/recipe_keys.py > docs/recipe-keys.md

bench: setup
	$(VENV)/bin/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	bash $(SHARED)/data/unpack build/data photos
	$(VENV)/bin/python benchmarks/loader.py build/data/photos
	$(VENV)/bin/python benchmarks/step.py

# Installs nothing where swinvit's dependencies are there already, so it works with no network. PARTS picks some.
gpu-check:
	@$(PYTHON) -c 'import torch, deepspeed' 2> /dev/null || $(MAKE) setup
	PYTHONPATH=.$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) benchmarks/gpu_check.py $(PARTS)
