# Each target first sets up what it needs in a virtual environment.
PYTHON ?= python3
VENV ?= .venv
# The version of JAX to install. By default, the newest that this Python can have.
JAX ?=
# More arguments for pytest, such as the tests to run.
ARGS ?=

BIN := $(VENV)/bin
PINS := $(if $(JAX),jax==$(JAX) jaxlib==$(JAX))
SOURCES := pyproject.toml $(wildcard ffi/*.*)
CXX_FILES = $(shell find ffi -name '*.cc' -o -name '*.h')
PYTEST := $(BIN)/python -m pytest -q

.PHONY: demo test test-slow test-docs test-h100 lint

demo: $(VENV)/.jaxmem
	$(BIN)/python -m examples.demo

test: $(VENV)/.test
	$(PYTEST) -n 2 --dist worksteal -m "not h100 and not docs and not slow" $(ARGS)

test-slow: $(VENV)/.test
	$(PYTEST) -n 2 --dist worksteal -m slow $(ARGS)

test-docs: $(VENV)/.test $(VENV)/.target
	$(PYTEST) -n 2 -m docs $(ARGS)

# Compiles for an H100, with no GPU. JAX's CUDA plugin is about 1.2 GB.
test-h100: $(VENV)/.test $(VENV)/.target
	$(PYTEST) -n 2 --dist worksteal -m h100 $(ARGS)

lint: $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.jaxmem: $(SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install -q -e . $(PINS)
	touch $@

# An extra's packages, without building jaxmem again.
extra = $(shell $(BIN)/python -c "import shlex, tomllib; print(shlex.join(tomllib.load(open('pyproject.toml', 'rb'))['project']['optional-dependencies']['$(1)']))")

$(VENV)/.test $(VENV)/.lint $(VENV)/.target: $(VENV)/.%: $(VENV)/.jaxmem
	$(BIN)/python -m pip install -q $(call extra,$*) $(PINS)
	touch $@
