PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder --durations 15
SERVICES := .services/.installed
# The tests start a thousand processes, and each would compile Covey again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-more test-all lint format proto docs browser smoke

install: $(INSTALLED)

$(INSTALLED): pyproject.toml examples/pyproject.toml constraints.txt
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Covey needs Python 3.11 or later: set PYTHON")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]' --editable examples
	touch $@

demo: install
	$(BIN)/covey demo

test: install
	$(PYTEST) -m 'not real_data and not full_size and not services and not browser'

$(SERVICES):
	@command -v micromamba >/dev/null || { echo "Install micromamba: these tests take PostgreSQL, SeaweedFS and libfaketime from conda-forge"; exit 1; }
	micromamba create --quiet --yes --prefix $(CURDIR)/.services --override-channels --channel conda-forge postgresql seaweedfs libfaketime
	touch $@

browser: install
	@command -v chromium >/dev/null || command -v chromium-browser >/dev/null \
	  || { [ "$$(id -u)" = 0 ] && apt-get update -qq && apt-get install -y -qq --no-install-recommends chromium fonts-dejavu-core >/dev/null; } \
	  || $(BIN)/playwright install chromium

test-more: install browser $(SERVICES)
	$(BIN)/pip install --quiet --constraint constraints.txt 'flwr[simulation]' imageio imageio-ffmpeg scikit-image
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps deface rapidocr  # or a second OpenCV comes too
	$(BIN)/covey models fetch
	HF_HUB_DISABLE_TELEMETRY=1 HF_HUB_DISABLE_UPDATE_CHECK=1 $(BIN)/hf download timm/resnet18.a1_in1k model.safetensors
	$(PYTEST) -m 'real_data or full_size or services or browser'

test-all: test test-more

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

proto: install
	$(BIN)/python -m grpc_tools.protoc -I.typing --python_out=.typing --pyi_out=.typing covey/core/protocol/rpc/gateway.proto
	$(BIN)/ruff check --quiet --fix core/protocol/rpc
	$(BIN)/ruff format --quiet core/protocol/rpc

docs: install
	$(BIN)/python docs/generate.py

smoke: install
	.ci/smoke
