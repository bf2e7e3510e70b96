PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check --quiet
COMPILED := setup.py $(shell find radixlib -name '*.pyx' -o -name '*.pxd' -o -name '*.h')
# Runs a command where only loopback can be reached.
OFFLINE := tests/support/offline.sh

##@ Every day

help: ## this list
	@awk -F ':.*## ' '/^##@/ { print "\n" substr($$0, 5) } /^[a-z-]+:.*## / { printf "  %-21s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	@echo "Compiling radixlib into $(VENV); this takes a minute or two."
	$(PIP) install $$($(BIN)/python make/requirements.py build)
	$(PIP) install --no-build-isolation --editable .
	touch $@ $(VENV)/.built

$(VENV)/.built: $(COMPILED) | $(VENV)/.installed
	@test $@ -nt $$(ls -t $(COMPILED) | head -n 1) || $(BIN)/python setup.py --quiet build_ext --inplace
	@touch $@

$(VENV)/.extra-%: $(VENV)/.installed
	$(BIN)/python make/requirements.py $* > $@.txt
	$(PIP) install --requirement $@.txt
	touch $@

.PRECIOUS: $(VENV)/.extra-%

build: $(VENV)/.installed $(VENV)/.built ## compile into .venv

demo: build ## cache-aware routing against round robin
	@$(BIN)/radixlib simulate

test: build $(VENV)/.extra-dev ## the tests that need no engine or server
	$(BIN)/python -m pytest

lint: build $(VENV)/.extra-dev ## ruff, cython-lint, mypy and stubtest
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@PATH="$(abspath $(BIN)):$$PATH" cython-lint $(filter %.pyx %.pxd,$(COMPILED))
	$(BIN)/mypy --strict
	$(BIN)/python -m mypy.stubtest --mypy-config-file pyproject.toml --allowlist tests/support/stubtest_allowlist.txt \
		$(subst /,.,$(basename $(shell find radixlib -name '*.pyi')))

clean: ## remove all environments and builds
	rm -rf $(VENV) $(VENV)-* build dist *.egg-info
	find radixlib -name '*.so' -delete

.PHONY: help build demo test lint clean

include make/checks.mk make/hosts.mk make/bench.mk
