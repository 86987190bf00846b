PYTHON ?= python3
VENV ?= .venv
FLOORS ?= build/floors
NEWEST ?= build/newest
# Unless PYTHON is given: the newest here of those that TensorFlow supports.
NEWEST_PYTHON = $(if $(filter file,$(origin PYTHON)),$(firstword \
	$(foreach version,3.14 3.13 3.12,$(shell python$(version) -c 'import sys; print(sys.executable)' 2>/dev/null)) $(PYTHON)),$(PYTHON))
AGAINST ?= 4356620
BIN := $(VENV)/bin

.PHONY: run test test-floors test-newest mutations lint docs benchmark install

run: install
	$(BIN)/mtd-tf run

test: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal

# The tests on the oldest version of each dependency that setup.cfg allows. TESTS=tests/data runs a part.
test-floors:
	$(PYTHON) -m venv --clear $(FLOORS)
	sed -n 's/^    \([a-z].*\)>=/\1==/p' setup.cfg | sed 's/\[.*\]//; s/,.*//' > $(FLOORS)/floors.txt
	$(FLOORS)/bin/pip install --quiet --no-compile --constraint $(FLOORS)/floors.txt --editable '.[dask,serve]' hypothesis pytest
	$(FLOORS)/bin/pytest $(TESTS)

# The tests on the newest Python, with the dependencies that a plain `pip install` picks today.
test-newest:
	$(NEWEST_PYTHON) -m venv --clear $(NEWEST)
	$(NEWEST)/bin/pip install --quiet --no-compile --editable '.[dev,dask,serve]'
	$(NEWEST)/bin/pytest $(TESTS)

# Plants deliberate bugs in a copy of the source, and fails if the tests miss one.
mutations: install
	$(BIN)/python -m tests.mutations

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual, as build/site/index.html. A broken link or a warning fails it.
docs: install
	$(BIN)/mkdocs build --strict

# Time and memory against the commit AGAINST. ARGS="--help" lists the filters and the other modes.
benchmark: install
	$(BIN)/pip install --quiet --constraint constraints.txt psutil
	$(BIN)/python -m benchmarks.compare --against $(AGAINST) $(or $(ARGS),features)

install: $(VENV)/installed

$(VENV)/installed: setup.cfg constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,docs,dask,serve]'
	touch $@
