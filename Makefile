PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo quick test gpu-test lint format

demo: $(VENV)/.installed
	$(BIN)/monai-ext demo segmentation

QUICK := tests/test_layout.py tests/test_docstrings.py tests/test_migrations.py tests/bundles/test_settings.py \
	tests/bundles/test_releases.py tests/inference/test_predictor.py tests/losses tests/metrics tests/transforms

quick: lint
	$(BIN)/pytest -q -n 2 --dist worksteal $(QUICK)

test: lint
	$(BIN)/pytest -n 3 --dist worksteal

gpu-test: $(VENV)/.installed
	@$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch sees no GPU. make test simulates one.')"
	$(BIN)/monai-ext doctor
	$(BIN)/pytest -m gpu -n 4 --dist worksteal -rs
	$(BIN)/python benchmarks/training_step.py --device cuda
	$(BIN)/python benchmarks/degradation.py --device cuda

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(VENV)/.installed
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

$(VENV)/.installed: setup.cfg constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
