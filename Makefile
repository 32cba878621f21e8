PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
FOLDERS := cli trainer models data presets
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test lint oracle gpu-compiler install clean

demo: install
	$(BIN)/llmtrain train

test: $(VENV)/.dev
	$(BIN)/pytest --numprocesses 2

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy $(addprefix --package llmtrain.,$(FOLDERS))
	$(BIN)/lint-imports

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("llmtrain needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(PIP) --editable .
	touch $@

# mypy and editors cannot follow the editable install, so they get a folder of links that looks like the package.
$(VENV)/.dev: $(VENV)/.installed
	$(PIP) --editable '.[dev]'
	mkdir -p $(VENV)/typing/llmtrain
	for folder in $(FOLDERS); do ln -sfn ../../../$$folder $(VENV)/typing/llmtrain/$$folder; done
	touch $@

# The tests that compare with transformers run once this exists. It needs an older tokenizers, so it lives apart.
oracle: $(VENV)/oracle/.installed

$(VENV)/oracle/.installed: Makefile
	$(PYTHON) -m venv $(VENV)/oracle
	$(VENV)/oracle/bin/python -m pip install --quiet torch==2.13.0 transformers==5.27.1
	touch $@

# XLA's GPU compiler needs no GPU. It lives apart, so that only the tests that ask for it find it.
gpu-compiler: $(VENV)/gpu-compiler/.installed

$(VENV)/gpu-compiler/.installed: $(VENV)/.installed
	$(PIP) --upgrade --target $(VENV)/gpu-compiler nvidia-cuda-nvcc nvidia-nvvm \
		jax-cuda13-plugin==$$($(BIN)/python -c 'import jaxlib; print(jaxlib.__version__)')
	touch $@

clean:
	rm -rf $(VENV) build dist *.egg-info
