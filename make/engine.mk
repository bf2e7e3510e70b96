# The tiny engine has an environment of its own, so that torch is no dependency of the package or of `make test`.
ENGINE_VENV ?= $(VENV)-engine
ENGINE_PYTHON := $(ENGINE_VENV)/bin/python

.PHONY: engine engine-check engine-scan

$(ENGINE_VENV)/.installed: docs/examples/tiny_engine_requirements.txt | $(VENV)/.installed
	$(BIN)/python -m venv $(ENGINE_VENV)
	$(ENGINE_PYTHON) -m pip --disable-pip-version-check --quiet install --requirement $<
	touch $@

engine: build $(ENGINE_VENV)/.installed
	$(ENGINE_PYTHON) -m docs.examples.tiny_engine

engine-check: build $(ENGINE_VENV)/.installed
	$(ENGINE_PYTHON) -m pytest --noconftest docs/examples/*_check.py tests/cache/test_tensors.py

engine-scan: build $(ENGINE_VENV)/.installed
	$(ENGINE_PYTHON) -m benchmarks.scan
