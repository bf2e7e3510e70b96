# SGLang has an environment of its own, so that it is no dependency of the package or of `make test`.
SGLANG_VENV ?= $(VENV)-sglang
SGLANG_PYTHON := $(SGLANG_VENV)/bin/python
SGLANG_TESTS := tests/integrations/sglang
SGLANG_INSTALL := $(SGLANG_PYTHON) -m pip --disable-pip-version-check --quiet install --no-compile
SGLANG_SITE = $$($(SGLANG_PYTHON) -c "import sysconfig; print(sysconfig.get_path('purelib'))")
SGLANG_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
# Without these settings SGLang looks for a GPU, a compiler and the machine's outside address. Bytecode is kept, because
# each of its processes would compile thousands of modules again.
SGLANG_RUN := SGLANG_USE_CPU_ENGINE=1 SGLANG_HOST_IP=127.0.0.1 SGLANG_RUST_BUILD_MODE=never GLOO_SOCKET_IFNAME=lo \
	TORCHDYNAMO_DISABLE=1 OMP_NUM_THREADS=1 HF_HUB_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1 PYTHONDONTWRITEBYTECODE= \
	tests/integrations/offline.sh $(SGLANG_PYTHON)
SGLANG_PYTEST := RADIXLIB_TEST_MODEL=$(abspath $(SGLANG_VENV))/model $(SGLANG_RUN) -m pytest --quiet --noconftest

.PHONY: sglang test-sglang test-sglang-scheduler test-sglang-server bench-sglang

# Made from the project's interpreter, so that it can load the extensions built in the checkout.
$(SGLANG_VENV)/.installed: $(SGLANG_TESTS)/requirements.txt $(SGLANG_TESTS)/requirements-no-deps.txt | $(VENV)/.installed
	$(BIN)/python -m venv $(SGLANG_VENV)
	$(SGLANG_INSTALL) --no-warn-conflicts --requirement $(SGLANG_TESTS)/requirements.txt
	$(SGLANG_INSTALL) --no-deps --requirement $(SGLANG_TESTS)/requirements-no-deps.txt
	touch $@

# The checkout and its metadata alone, so that SGLang finds the entry point and nothing is compiled again.
$(SGLANG_VENV)/.linked: pyproject.toml $(SGLANG_TESTS)/stand_ins.py $(SGLANG_VENV)/.installed
	$(BIN)/python -c "import setuptools; setuptools.setup()" --quiet egg_info --egg-base "$(SGLANG_SITE)"
	cp $(SGLANG_TESTS)/stand_ins.py "$(SGLANG_SITE)/sglang_stand_ins.py"
	printf '%s\nimport sglang_stand_ins\n' "$(CURDIR)" > "$(SGLANG_SITE)/radixlib.pth"
	touch $@

sglang: build $(SGLANG_VENV)/.linked

$(SGLANG_VENV)/.model: | $(SGLANG_VENV)/.installed
	$(SGLANG_PYTHON) -c "import huggingface_hub as hub; hub.snapshot_download('$(SGLANG_MODEL)', \
		local_dir='$(SGLANG_VENV)/model', allow_patterns=['*.json', 'merges.txt', 'model.safetensors'])"
	touch $@

test-sglang: sglang $(SGLANG_VENV)/.model
	$(MAKE) --jobs 2 --output-sync test-sglang-server test-sglang-scheduler

# The files are named one by one, because their names keep them out of `make test`.
test-sglang-scheduler: sglang $(SGLANG_VENV)/.model
	$(SGLANG_PYTEST) $(wildcard $(SGLANG_TESTS)/check_*.py) $(ARGS)

test-sglang-server: sglang $(SGLANG_VENV)/.model
	$(SGLANG_PYTEST) $(SGLANG_TESTS)/real_server.py $(ARGS)

bench-sglang: sglang
	$(SGLANG_RUN) -m benchmarks.inside_sglang $(PICKED_ROWS)
