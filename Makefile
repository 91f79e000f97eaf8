PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint deploy/constraints.txt
# Tests in one file share their servers.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: demo test test-slow test-deploy test-wheel lint tools

demo: .venv/base
	$(BIN)/micefleet demo

test: .venv/development
	$(PYTEST)

test-slow: .venv/development tools
	PATH="$(CURDIR)/.tools/bin:$$PATH" MICEFLEET_TEST_S3=minio $(PYTEST) -m slow

test-deploy: .venv/development tools
	PATH="$(CURDIR)/.tools/bin:$$PATH" $(BIN)/pytest -m deploy

test-wheel:
	.ci/check-wheel $(PYTHON)

lint: .venv/development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

tools:
	deploy/install-tools.sh

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/base: pyproject.toml deploy/constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	$(BIN)/python -m compileall -q src
	touch $@

.venv/development: pyproject.toml deploy/constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[test,lint]'
	$(BIN)/python -m compileall -q src
	touch $@ .venv/base
