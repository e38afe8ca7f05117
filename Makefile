PYTHON_VERSION := $(shell cat .python-version)
BIN := .venv/bin
CHECK_VERSION := -c 'import sys; sys.exit(not sys.version.startswith("$(PYTHON_VERSION)."))' > /dev/null 2>&1

# The first candidate that runs and has that version: a pyenv shim can exist and fail. `make PYTHON=...` overrides it.
PYTHON ?= $(shell IFS=:; \
	for candidate in $$(for directory in $$PATH; do printf '%s:' "$$directory/python$(PYTHON_VERSION)"; done) \
		python3 python \
		"$$(PYENV_VERSION=$(PYTHON_VERSION) pyenv which python 2> /dev/null)" \
		"$$(uv python find --system $(PYTHON_VERSION) 2> /dev/null)"; \
	do "$$candidate" $(CHECK_VERSION) && echo "$$candidate" && break; done)

.PHONY: demo test lint

demo: .venv/.base
	$(BIN)/rcnn demo

# One worker for each core, with one torch thread each. A file's tests share a worker and its fixtures.
test: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses auto --maxprocesses 8 --dist loadfile

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/.created: .python-version
	@if [ ! -e $(BIN)/pip ]; then \
		python="$(PYTHON)"; \
		"$$python" $(CHECK_VERSION) || { \
			echo "rcnn needs Python $(PYTHON_VERSION). Get it from python.org, or with" \
				"'uv python install $(PYTHON_VERSION)' or 'pyenv install $(PYTHON_VERSION)'." \
				"If it is installed, run: make PYTHON=/path/to/python$(PYTHON_VERSION)" >&2; \
			exit 1; }; \
		"$$python" -m venv .venv; \
	fi
	@$(BIN)/python $(CHECK_VERSION) || { \
		echo ".venv does not run Python $(PYTHON_VERSION). Delete it and run make again." >&2; exit 1; }
	@touch $@

.venv/.base: pyproject.toml .venv/.created
	$(BIN)/python -m pip install -e .
	touch $@

.venv/.dev: pyproject.toml .venv/.created
	$(BIN)/python -m pip install -e '.[dev]'
	touch .venv/.base $@
