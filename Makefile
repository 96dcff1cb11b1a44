# Every target installs what it needs into a virtual environment in this folder.
PYTHON ?= python3
VENV ?= .venv
PINS = requirements/dev.txt
INSTALL = -m pip install --quiet --disable-pip-version-check

.PHONY: demo test lint bench chaos install pins

demo: .venv-demo/.installed
	@.venv-demo/bin/sa-outbox demo

# ARGS goes to the command: make test ARGS="tests/relay -k postgres"
test: install
	$(VENV)/bin/python -m pytest -n auto --maxprocesses 4 --dist worksteal $(ARGS)

lint: install
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

# The peers bring their own pins, so they get their own environment.
bench: .venv-bench/.installed
	.venv-bench/bin/python -m benchmarks $(ARGS)

chaos: install
	$(VENV)/bin/python -m chaos $(ARGS)

install: $(VENV)/.installed

# Needs uv. It keeps the versions that are pinned already; ARGS=--upgrade moves them.
pins:
	uv pip compile pyproject.toml requirements/dev.in --all-extras --universal \
		--python-version 3.11 --no-header --no-annotate --quiet --output-file $(PINS) $(ARGS)

$(VENV)/.installed: pyproject.toml $(PINS) | $(VENV)/bin/python
	$(VENV)/bin/python $(INSTALL) --requirement $(PINS) --editable .
	@touch $@

.venv-demo/.installed: pyproject.toml $(PINS) | .venv-demo/bin/python
	.venv-demo/bin/python $(INSTALL) --constraint $(PINS) --editable .
	@touch $@

.venv-bench/.installed: pyproject.toml benchmarks/requirements.txt | .venv-bench/bin/python
	.venv-bench/bin/python $(INSTALL) --requirement benchmarks/requirements.txt --editable .
	@touch $@

%/bin/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv $*
