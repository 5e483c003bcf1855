MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --constraint constraints.txt --editable
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: run test test-slow lint format check-install benchmark gpu gpu-kit

run: .venv/installed
	$(BIN)/preheat serve "$(MODEL)" $(ARGS)

test: .venv/installed-dev
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: .venv/installed-dev
	$(PYTEST) -m slow $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/installed-dev
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

check-install: .venv/installed
	bash tests/check_install.sh $(BIN)/python

benchmark: .venv/installed-dev
	$(BIN)/python -m benchmarks.compare $(ARGS)

gpu: .venv/installed-dev
	$(BIN)/python -m benchmarks.gpu $(ARGS)

gpu-kit: .venv/installed-dev
	$(BIN)/python -m benchmarks.gpu.pack $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) ".[dev]"
	touch $@ .venv/installed
