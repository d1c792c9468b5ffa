# Each target installs what it needs. Prerequisites: Python 3.15, make, and Java 17, 21 or 25.
PYTHON ?= python3
VENV ?= .venv
DIST ?= dist
BIN = $(VENV)/bin
OLDEST_VENV = .venv-spark4.0
OLDER_PEERS_VENV = .venv-peers3.14
OLDEST_SPARK = 4.0.6
SPARK_VERSION := $(shell sed -n 's/^pyspark==//p' constraints.txt)

# Wheels only, so that nothing is compiled. pyspark has no wheel, and is pure Python.
INSTALL = -m pip install --quiet --disable-pip-version-check --only-binary :all: --no-binary pyspark

.PHONY: demo test test-slow test-cluster test-spark4.0 lint benchmarks dist clean check-python check-java

demo: $(VENV)/.runs
	$(BIN)/centroidal demo

test: $(VENV)/.tests
	$(BIN)/pytest -q -m "not slow"
	$(BIN)/pytest -q -m short tests/ml tests/spark --spark connect

test-slow: $(VENV)/.tests $(VENV)/.tools
	$(BIN)/pytest -q -m "not short and not slow" tests/ml tests/spark --spark connect
	$(BIN)/pytest -q -m short tests/ml tests/spark --spark local-cluster
	$(BIN)/pytest -q -m slow
	NUMBA_CPU_NAME=generic $(BIN)/pytest -q tests/kernels  # the narrow registers of other processors

# Iceberg has no runtime for the current Spark, so its tests run on an older one.
ICEBERG_TESTS = tests/integration/test_iceberg.py
test-cluster: $(VENV)/.tests $(VENV)/.tools
	$(BIN)/python -m tests.integration.components
	$(BIN)/pytest -q tests/integration --ignore $(ICEBERG_TESTS)
	$(BIN)/python -m tests.integration.components \
		$(BIN)/pytest -q tests/integration/test_tables.py $(ICEBERG_TESTS)

# Spark 4.0 does not run on Java 25: set JAVA_HOME to Java 17 or 21.
test-spark4.0: SPARK_VERSION = $(OLDEST_SPARK)
test-spark4.0: $(OLDEST_VENV)/.tests
	$(OLDEST_VENV)/bin/pytest -q -m short

lint: $(VENV)/.tests $(VENV)/.tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmarks: $(VENV)/.peers $(OLDER_PEERS_VENV)/.peers
	$(BIN)/python -m benchmarks

# The wheel; the same as a zip for --py-files; and an environment for --archives, which leaves
# pyspark to the cluster.
dist: $(VENV)/.tools
	rm -rf $(DIST)/centroidal-*.whl $(DIST)/.environment
	$(BIN)/python -m build --wheel --outdir $(DIST)
	cp $(DIST)/centroidal-*.whl $(DIST)/centroidal.zip
	$(BIN)/python -m venv $(DIST)/.environment
	$(DIST)/.environment/bin/python $(INSTALL) --no-deps $(DIST)/centroidal-*.whl
	$(DIST)/.environment/bin/python -c 'import importlib.metadata as m; print(*m.requires("centroidal"), sep="\n")' \
		| grep -v -e ^pyspark -e 'extra ==' > $(DIST)/requirements.txt
	$(DIST)/.environment/bin/python $(INSTALL) --no-warn-conflicts -c constraints.txt -r $(DIST)/requirements.txt
	$(BIN)/venv-pack --quiet --force --prefix $(DIST)/.environment --output $(DIST)/environment.tar.gz
	rm -rf $(DIST)/.environment

clean:
	rm -rf build dist centroidal-demo

# An existing environment decides which Python runs.
INTERPRETER = $(firstword $(wildcard $(BIN)/python) $(PYTHON))
check-python:
	@$(INTERPRETER) -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null || { \
		echo "centroidal requires Python 3.15 or later, and $(INTERPRETER) is $$($(INTERPRETER) -V 2>/dev/null || echo missing). Delete any older $(VENV), and run make with PYTHON=python3.15." >&2; \
		exit 1; }

check-java: check-python
	@PYTHONPATH=src $(INTERPRETER) -m centroidal.job.java $(SPARK_VERSION)

$(BIN)/python $(OLDEST_VENV)/bin/python: | check-java
	$(PYTHON) -m venv $(@:/bin/python=)

$(VENV)/.runs: EXTRAS =
$(VENV)/.tests: EXTRAS = [test,connect]
$(VENV)/.tools: EXTRAS = [dev]
$(VENV)/.peers: EXTRAS = [peers,connect]
$(VENV)/.runs $(VENV)/.tests $(VENV)/.tools $(VENV)/.peers: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into $(VENV); the first time takes a few minutes."
	$(BIN)/python $(INSTALL) -c constraints.txt -e ".$(EXTRAS)"
	@touch $@

# These peers have no build for Python 3.15.
$(OLDER_PEERS_VENV)/.peers:
	python3.14 -m venv $(OLDER_PEERS_VENV)
	$(OLDER_PEERS_VENV)/bin/python $(INSTALL) k-means-constrained scikit-learn-intelex
	@touch $@

$(OLDEST_VENV)/.tests: pyproject.toml constraints.txt | $(OLDEST_VENV)/bin/python
	sed -e '/^pyspark==/d' -e '/^py4j==/d' constraints.txt > $(OLDEST_VENV)/constraints.txt
	$(OLDEST_VENV)/bin/python $(INSTALL) -c $(OLDEST_VENV)/constraints.txt pyspark==$(OLDEST_SPARK) -e ".[test]"
	@touch $@
