PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# What is slow to build and the same for every checkout. It is safe to delete.
CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/covey-development
SERVICE_PACKAGES := postgresql seaweedfs libfaketime
# lerobot needs Python 3.12 and an older torch, whose CPU build comes from conda-forge.
LEROBOT_CONDA := python=3.12 pip pytorch=2.10.0=cpu* torchvision=0.25.0=cpu* numpy=2.2 pillow=12 setuptools=81
# Its extras `dataset` and `training`, less torchcodec and wandb, and what an export to ONNX needs.
LEROBOT_PIP := lerobot[av-dep,accelerate-dep]==0.6.1 datasets~=4.8 pandas~=2.0 jsonlines~=4.0 onnx
PIP := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt
# pip would compile on one core, and the libraries' own tests too. A few files are not for this Python.
COMPILE := $(BIN)/python -m compileall -qq -j 0 -x '/tests?/' .venv/lib || true
# Three workers fill two cores, since many tests wait. Idle threads of numerical libraries would spin.
# Robots train at the lowest priority, and would starve beside tests at the usual one.
PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 nice -n 18 $(BIN)/pytest --numprocesses 3 \
  --dist loadfile --no-loadscope-reorder --durations 25
SLOW := real_data or full_size or services or browser
# The tests start a thousand processes, and each would compile Covey again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-more test-all lint format proto docs smoke
.PHONY: browser services isaaclab lerobot models

install: $(INSTALLED)

$(INSTALLED): pyproject.toml examples/pyproject.toml constraints.txt
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Covey needs Python 3.11 or later: set PYTHON")'
	$(PYTHON) -m venv .venv
	$(PIP) --editable '.[dev]' --editable examples
	$(COMPILE)
	touch $@

demo: install
	$(BIN)/covey demo

test: install
	$(PYTEST) -m 'not ($(SLOW))'

services:
	@command -v micromamba >/dev/null || { echo "Install micromamba: these tests take PostgreSQL, SeaweedFS and libfaketime from conda-forge"; exit 1; }
	grep -qsx '$(SERVICE_PACKAGES)' $(CACHE)/services/packages.txt \
	  || micromamba create --quiet --yes --prefix $(CACHE)/services --override-channels --channel conda-forge $(SERVICE_PACKAGES)
	echo '$(SERVICE_PACKAGES)' >$(CACHE)/services/packages.txt

isaaclab: install services
	$(BIN)/covey sim setup isaaclab --dir $(CACHE)/isaaclab

lerobot:
	@command -v micromamba >/dev/null || { echo "Install micromamba: these tests take lerobot's Python and PyTorch from conda-forge"; exit 1; }
	grep -qsxF '$(LEROBOT_CONDA) $(LEROBOT_PIP)' $(CACHE)/lerobot/packages.txt || { set -f \
	  && micromamba create --quiet --yes --prefix $(CACHE)/lerobot --override-channels --channel conda-forge $(LEROBOT_CONDA) \
	  && $(CACHE)/lerobot/bin/python -m pip install --quiet --no-compile $(LEROBOT_PIP); }
	echo '$(LEROBOT_CONDA) $(LEROBOT_PIP)' >$(CACHE)/lerobot/packages.txt

models: install
	$(BIN)/covey models fetch
	HF_HUB_DISABLE_TELEMETRY=1 HF_HUB_DISABLE_UPDATE_CHECK=1 $(BIN)/hf download timm/resnet18.a1_in1k model.safetensors

browser: install
	@command -v chromium >/dev/null || command -v chromium-browser >/dev/null \
	  || { [ "$$(id -u)" = 0 ] && apt-get update -qq && apt-get install -y -qq --no-install-recommends chromium fonts-dejavu-core >/dev/null; } \
	  || $(BIN)/playwright install chromium

test-more: browser services isaaclab lerobot models
	$(PIP) 'flwr[simulation]' imageio imageio-ffmpeg scikit-image
	$(PIP) --no-deps deface rapidocr  # or a second OpenCV comes too
	$(PYTEST) -m '$(SLOW)'

test-all: test test-more

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --cache-dir $(CACHE)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

proto: install
	$(BIN)/python tools/generate_proto.py
	$(BIN)/python -m grpc_tools.protoc -I.typing --python_out=.typing --grpc_python_out=.typing covey/core/protocol/rpc/gateway.proto

docs: install
	$(BIN)/python docs/generate.py

smoke: install
	.ci/smoke
