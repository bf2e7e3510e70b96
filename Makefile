PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check --quiet
COMPILED := setup.py $(shell find radixlib -name '*.pyx' -o -name '*.pxd' -o -name '*.h')

.PHONY: build demo test lint clean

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

build: $(VENV)/.installed $(VENV)/.built

demo: build
	@$(BIN)/radixlib simulate --policy round_robin,cache_aware,least_delay

test: build $(VENV)/.extra-dev
	$(BIN)/python -m pytest

lint: build $(VENV)/.extra-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(abspath $(BIN)):$$PATH" cython-lint $(filter %.pyx %.pxd,$(COMPILED))
	$(BIN)/mypy --strict
	$(BIN)/python -m mypy.stubtest --mypy-config-file pyproject.toml --allowlist tests/stubtest_allowlist.txt \
		$(subst /,.,$(basename $(shell find radixlib -name '*.pyi')))

clean:
	rm -rf $(VENV) $(VENV)-* build dist *.egg-info
	find radixlib -name '*.so' -delete

include $(wildcard make/*.mk)
