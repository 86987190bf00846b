PYTHON ?= python3
VENV ?= .venv
FLOORS ?= build/floors
AGAINST ?= 4356620
BIN := $(VENV)/bin

.PHONY: run test test-all test-floors mutations lint benchmark install

run: install
	$(BIN)/mtd-tf run

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m 'not slow'

test-all: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# The tests on the oldest version of each dependency that setup.cfg allows. TESTS=tests/data runs a part.
test-floors:
	$(PYTHON) -m venv --clear $(FLOORS)
	sed -n 's/^    \([a-z].*\)>=/\1==/p' setup.cfg | sed 's/\[.*\]//' > $(FLOORS)/floors.txt
	$(FLOORS)/bin/pip install --quiet --no-compile --constraint $(FLOORS)/floors.txt --editable '.[dask,serve]' hypothesis pytest
	$(FLOORS)/bin/pytest $(TESTS)

# Plants deliberate bugs in a copy of the source, and fails if the tests miss one.
mutations: install
	$(BIN)/python -m tests.mutations

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Time and memory against the commit AGAINST. ARGS="--help" lists the filters and the other modes.
benchmark: install
	$(BIN)/pip install --quiet --constraint constraints.txt psutil
	$(BIN)/python -m benchmarks.compare --against $(AGAINST) $(or $(ARGS),features)

install: $(VENV)/installed

$(VENV)/installed: setup.cfg constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,dask,serve]'
	touch $@
