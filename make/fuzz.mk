# The fuzzer has an environment and a copy of the package of its own, so the checkout's extensions stay as they are.
FUZZ_VENV ?= $(VENV)-fuzz
FUZZ_PYTHON := $(abspath $(FUZZ_VENV))/bin/python
FUZZ_TREE := build/fuzz
FUZZ_CC ?= clang
FUZZ_CFLAGS := -O1 -gline-tables-only -fsanitize=address,fuzzer-no-link

# Seconds for each target, and which targets (all by default): make fuzz FUZZ_SECONDS=600 FUZZ_TARGETS='events prompt'
FUZZ_SECONDS ?= 60
FUZZ_TARGETS ?=

.PHONY: fuzz fuzz-build fuzz-compiler

fuzz-compiler:
	@$(FUZZ_CC) --version 2>/dev/null | grep -q clang || { \
		echo "make fuzz needs clang, since the fuzzer sees nothing of code that gcc compiled." >&2; \
		echo "Install it (on Debian: apt-get install clang libclang-rt-dev), or name it with FUZZ_CC=." >&2; exit 1; }

$(FUZZ_VENV)/.installed: tests/fuzz/requirements.txt | fuzz-compiler
	$(PYTHON) -m venv $(FUZZ_VENV)
	$(FUZZ_PYTHON) -m pip --disable-pip-version-check --quiet install --requirement $<
	touch $@

# tar keeps the files' times, so only what changed is compiled again.
fuzz-build: $(FUZZ_VENV)/.installed
	rm -rf $(FUZZ_TREE)/radixlib $(FUZZ_TREE)/tests
	mkdir -p $(FUZZ_TREE)
	tar -c --exclude='*.so' --exclude=__pycache__ radixlib tests setup.py pyproject.toml README.md | tar -x -C $(FUZZ_TREE)
	cd $(FUZZ_TREE) && CC='$(FUZZ_CC)' CFLAGS='$(FUZZ_CFLAGS)' $(FUZZ_PYTHON) setup.py --quiet build_ext --inplace

fuzz: fuzz-build
	cd $(FUZZ_TREE) && $(FUZZ_PYTHON) -m tests.fuzz --seconds $(FUZZ_SECONDS) $(FUZZ_TARGETS)
