# Everything is installed into .venv. The versions that the kernels were measured with are used where there is a GPU.
PYTHON ?= python3
CONFIG ?= serve_config.yaml
BIN := .venv/bin
DEVICE := $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && echo cuda || echo cpu)
INSTALL := $(BIN)/pip install --constraint constraints/$(DEVICE).txt

.PHONY: serve test test-long lint

serve: .venv/installed
	exec $(BIN)/braid serve --config $(CONFIG)

test: .venv/installed-dev
	$(BIN)/pytest $(if $(filter cpu,$(DEVICE)),--numprocesses 2 --dist loadfile --no-loadscope-reorder)

test-long: .venv/installed-dev
	$(BIN)/pytest -m long

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy -p braid
	$(BIN)/lint-imports

.venv/installed: pyproject.toml constraints/$(DEVICE).txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Braid needs Python 3.11 or later: set PYTHON")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) --editable '.[dev]'
	touch $@
