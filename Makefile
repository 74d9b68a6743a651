BIN := .venv/bin
UV := $(or $(shell command -v uv),.uv/bin/uv)

.PHONY: demo test lint

demo: .venv/installed
	$(BIN)/gatecut demo --overwrite

test: .venv/installed
	$(BIN)/pytest -q -n 2

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

# uv finds or installs the interpreter that .python-version names.
.venv/installed: pyproject.toml .python-version | $(UV)
	$(UV) venv --quiet --clear --seed .venv
	$(UV) pip install --quiet --compile-bytecode --python .venv --editable '.[dev]'
	touch $@

# Independent of .python-version, which would stop a version manager that lacks that interpreter.
.uv/bin/uv:
	cd / && python3 -m venv $(CURDIR)/.uv
	.uv/bin/pip install --quiet uv
