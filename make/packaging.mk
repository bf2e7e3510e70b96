SANITIZED := build/sanitize
SANITIZE_FLAGS := -O1 -g1 -fno-omit-frame-pointer -fno-wrapv -fsanitize=address,undefined -fno-sanitize-recover=all
# CPython itself is not instrumented and never frees everything, so leaks are left to the soak benchmark.
SANITIZED_PYTEST = cd $(SANITIZED) && LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1 PYTHONMALLOC=malloc \
	RADIXLIB_PORTABLE=$(1) $(abspath $(BIN))/python -m pytest --quiet --capture=sys -p no:cacheprovider $(or $(ARGS),$(2))

.PHONY: sanitize sanitize-build sanitize-vector sanitize-portable test-install

# In a copy of the tree, so that the checkout's own extensions stay as they are. It needs gcc on Linux.
sanitize-build: build $(VENV)/.extra-dev
	mkdir -p $(SANITIZED)
	cd $(SANITIZED) && rm -rf tests docs
	tar --create --exclude '*.so' --exclude __pycache__ radixlib tests docs benchmarks setup.py pyproject.toml *.md \
		| tar --extract --directory $(SANITIZED)
	cd $(SANITIZED) && CFLAGS="$(SANITIZE_FLAGS)" $(abspath $(BIN))/python setup.py --quiet build_ext --inplace

sanitize-vector: sanitize-build
	$(call SANITIZED_PYTEST,0,$(addprefix tests/,core cache routing events gateway threads fuzz integrations/test_kv_events.py))

# The two paths differ only in the kernels, so this one runs the tests that drive those hardest.
sanitize-portable: sanitize-build
	$(call SANITIZED_PYTEST,1,$(addprefix tests/,core gateway fuzz cache/test_input.py cache/test_slot_runs.py))

sanitize:
	$(MAKE) --jobs 2 --output-sync sanitize-vector sanitize-portable

# FROM is any of: wheel (built from the sdist), sdist, git.
FROM ?= wheel
test-install: $(VENV)/.extra-dev
	$(BIN)/python tests/check_install.py $(FROM)

# The engines' images have Python 3.12. The build and the tests each get the lowest versions that pyproject.toml allows.
LOWEST := build/lowest
LOWEST_PYTHON ?= $(VENV)-python3.12/bin/python
LOWEST_INSTALL = $(BIN)/python make/requirements.py --lowest $(1) > $(LOWEST)/requirements.txt \
	&& $(PIP) --python $(LOWEST)/.venv/bin/python install --requirement $(LOWEST)/requirements.txt

$(VENV)-python3.12/bin/python:
	micromamba create --yes --quiet --prefix $(abspath $(VENV))-python3.12 --channel conda-forge python=3.12

.PHONY: test-lowest
test-lowest: $(VENV)/.installed | $(filter $(VENV)-%,$(LOWEST_PYTHON))
	$(LOWEST_PYTHON) -m venv --without-pip $(LOWEST)/.venv
	cd $(LOWEST) && rm -rf tests docs
	tar --create --exclude '*.so' --exclude __pycache__ radixlib tests docs benchmarks setup.py pyproject.toml *.md \
		| tar --extract --directory $(LOWEST)
	$(call LOWEST_INSTALL,build)
	cd $(LOWEST) && CFLAGS=-O1 .venv/bin/python setup.py --quiet build_ext --inplace
	$(call LOWEST_INSTALL,required test)
	cd $(LOWEST) && tests/integrations/offline.sh .venv/bin/python -m pytest --quiet -p no:cacheprovider $(ARGS)
