PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test test-more test-all lint format smoke

install: $(INSTALLED)

$(INSTALLED): pyproject.toml examples/pyproject.toml constraints.txt
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Covey needs Python 3.11 or later: set PYTHON")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]' --editable examples
	touch $@

demo: install
	$(BIN)/covey demo

test: install
	$(BIN)/pytest -m 'not real_data and not full_size'

test-more: install
	$(BIN)/pip install --quiet --constraint constraints.txt 'flwr[simulation]'
	HF_HUB_DISABLE_TELEMETRY=1 HF_HUB_DISABLE_UPDATE_CHECK=1 $(BIN)/hf download timm/resnet18.a1_in1k model.safetensors
	$(BIN)/pytest -m 'real_data or full_size'

test-all: test test-more

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

smoke: install
	.ci/smoke
