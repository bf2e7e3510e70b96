##@ Further checks

SANITIZED := build/sanitize
SANITIZE_FLAGS := -O1 -g1 -fno-omit-frame-pointer -fno-wrapv -fsanitize=address,undefined -fno-sanitize-recover=all
# CPython itself is not instrumented and never frees everything, so leaks are left to the soak benchmark.
SANITIZED_PYTEST = cd $(SANITIZED) && LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1 PYTHONMALLOC=malloc \
	RADIXLIB_PORTABLE=$(1) $(abspath $(BIN))/python -m pytest --quiet --capture=sys -p no:cacheprovider $(or $(ARGS),$(2))

# In a copy of the tree, so that the checkout's own extensions stay as they are. It needs gcc on Linux.
sanitize-build: build $(VENV)/.extra-dev
	mkdir -p $(SANITIZED)
	cd $(SANITIZED) && rm -rf tests docs
	tar --create --exclude '*.so' --exclude __pycache__ radixlib tests docs benchmarks setup.py pyproject.toml *.md \
		| tar --extract --directory $(SANITIZED)
	cd $(SANITIZED) && CFLAGS="$(SANITIZE_FLAGS)" $(abspath $(BIN))/python setup.py --quiet build_ext --inplace

sanitize-vector: sanitize-build
	$(call SANITIZED_PYTEST,0,$(addprefix tests/,core cache routing events gateway threads fuzz integrations/test_kv_events.py \
		integrations/test_vllm_tickets.py serve/test_relay.py))

# The two paths differ only in the kernels, so this one runs the tests that drive those hardest.
sanitize-portable: sanitize-build
	$(call SANITIZED_PYTEST,1,$(addprefix tests/,core gateway fuzz cache/test_input.py cache/test_slot_runs.py))

# The relay is the one module with threads that run without the GIL, so it alone is built again. ThreadSanitizer needs
# the addresses that `setarch` gives.
RACES := build/races
RELAY := radixlib/serve/_http/passage
sanitize-threads: build $(VENV)/.extra-dev
	rm -rf $(RACES) && mkdir -p $(RACES)
	tar --create --exclude __pycache__ radixlib tests pyproject.toml | tar --extract --directory $(RACES)
	cd $(RACES) && $(abspath $(BIN))/cython -3 $(RELAY).pyx && $(CC) -shared -fPIC -O1 -g -fsanitize=thread $(RELAY).c \
		-I"$$($(abspath $(BIN))/python -c 'import sysconfig; print(sysconfig.get_path("include"))')" -o $(RELAY).*.so
	cd $(RACES) && $(OFFLINE) setarch --addr-no-randomize env LD_PRELOAD="$$($(CC) -print-file-name=libtsan.so)" \
		TSAN_OPTIONS=halt_on_error=1 $(abspath $(BIN))/python -m pytest --quiet --capture=sys -p no:cacheprovider \
		tests/serve/test_relay.py -k 'not without_a_guard'

sanitize: ## the compiled code under the sanitizers for addresses, undefined behaviour and threads
	$(MAKE) --jobs 2 --output-sync sanitize-vector sanitize-portable sanitize-threads

# FROM is any of: wheel (built from the sdist), sdist, git.
FROM ?= wheel
test-install: $(VENV)/.extra-dev ## a wheel, installed outside the checkout
	$(BIN)/python tests/support/check_install.py $(FROM)

# The engines' images have Python 3.12. The build and the tests each get the lowest versions that pyproject.toml allows.
LOWEST := build/lowest
LOWEST_PYTHON ?= $(VENV)-python3.12/bin/python
LOWEST_INSTALL = $(BIN)/python make/requirements.py --lowest $(1) > $(LOWEST)/requirements.txt \
	&& $(PIP) --python $(LOWEST)/.venv/bin/python install --requirement $(LOWEST)/requirements.txt

$(VENV)-python3.12/bin/python:
	micromamba create --yes --quiet --prefix $(abspath $(VENV))-python3.12 --channel conda-forge python=3.12

test-lowest: $(VENV)/.installed | $(filter $(VENV)-%,$(LOWEST_PYTHON)) ## the tests on Python 3.12 with the lowest versions allowed
	$(LOWEST_PYTHON) -m venv --without-pip $(LOWEST)/.venv
	cd $(LOWEST) && rm -rf tests docs
	tar --create --exclude '*.so' --exclude __pycache__ radixlib tests docs benchmarks make setup.py pyproject.toml *.md \
		| tar --extract --directory $(LOWEST)
	$(call LOWEST_INSTALL,build)
	cd $(LOWEST) && CFLAGS=-O1 .venv/bin/python setup.py --quiet build_ext --inplace
	$(call LOWEST_INSTALL,required test)
	cd $(LOWEST) && $(OFFLINE) .venv/bin/python -m pytest --quiet -p no:cacheprovider $(ARGS)

# The fuzzer has an environment and a copy of the package of its own, so the checkout's extensions stay as they are.
FUZZ_VENV ?= $(VENV)-fuzz
FUZZ_PYTHON := $(abspath $(FUZZ_VENV))/bin/python
FUZZ_TREE := build/fuzz
FUZZ_CC ?= clang
FUZZ_CFLAGS := -O1 -gline-tables-only -fsanitize=address,fuzzer-no-link

# Seconds for each target, and which targets (all by default): make fuzz FUZZ_SECONDS=600 FUZZ_TARGETS='events prompt'
FUZZ_SECONDS ?= 60
FUZZ_TARGETS ?=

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

fuzz: fuzz-build ## atheris on the readers, the decoders and sequences of calls
	cd $(FUZZ_TREE) && $(FUZZ_PYTHON) -m tests.fuzz --seconds $(FUZZ_SECONDS) $(FUZZ_TARGETS)

# The tests of the compiled code under emulated aarch64. ARGS replaces them with others: make test-arm ARGS=tests/core
test-arm: $(VENV)/.installed ## the compiled code under emulated aarch64
	HOST_PYTHON=$(abspath $(BIN))/python tests/support/arm.sh $(or $(ARGS),tests/core tests/cache tests/routing tests/events tests/gateway)

# The API reference, from the docstrings: open build/api/index.html.
api: build $(VENV)/.extra-dev ## build the API reference in build/api
	$(BIN)/python -m pdoc --no-show-source --output-directory build/api $$($(BIN)/python -m tests.support.public)

# Copies the docstrings of compiled code into its stubs, where editors look for them.
stubs: build $(VENV)/.extra-dev ## copy compiled docstrings into the stubs
	$(BIN)/python -m tests.support.stubs
	$(BIN)/ruff format --quiet $$(find radixlib -name '*.pyi')

.PHONY: sanitize-build sanitize-vector sanitize-portable sanitize-threads sanitize test-install test-lowest fuzz-compiler \
	fuzz-build fuzz test-arm api stubs
