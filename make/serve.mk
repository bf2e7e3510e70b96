# `radixlib serve` and the LiteLLM callback beside the real things, each of which has an environment of its own.
GATEWAYS_VENV ?= $(VENV)-gateways
LITELLM_VENV ?= $(VENV)-litellm
LLAMA_CPP ?= $(VENV)-llama-cpp
GGUF_VENV ?= $(VENV)-gguf
LLAMA_SERVER ?= $(LLAMA_CPP)/bin/llama-server
LLAMA_MODEL := $(GGUF_VENV)/smollm2.gguf
SERVE_TESTS := tests/integrations/serve
WITH_GATEWAYS := RADIXLIB_GATEWAY_PYTHON=$(abspath $(GATEWAYS_VENV))/bin/python tests/integrations/offline.sh

.PHONY: test-serve test-llama-cpp test-gateway test-serve-soak test-litellm bench-serve bench-serve-cpu

$(GATEWAYS_VENV)/.installed: benchmarks/serve/requirements.txt
$(GGUF_VENV)/.installed: $(SERVE_TESTS)/model_requirements.txt
$(LITELLM_VENV)/.installed: tests/integrations/litellm_requirements.txt
$(addsuffix /.installed,$(GATEWAYS_VENV) $(GGUF_VENV) $(LITELLM_VENV)): | $(VENV)/.installed
	$(BIN)/python -m venv --without-pip $(@D)
	$(PIP) --python $(@D)/bin/python install --no-compile --requirement $^
	touch $@

$(LLAMA_CPP)/bin/llama-server:
	micromamba create --yes --quiet --prefix $(abspath $(LLAMA_CPP)) --channel conda-forge 'llama.cpp=*=cpu*'

$(LLAMA_MODEL): | $(GGUF_VENV)/.installed
	$(GGUF_VENV)/bin/python $(SERVE_TESTS)/make_gguf.py $@.partial
	mv $@.partial $@

test-serve: test-llama-cpp test-gateway test-serve-soak test-litellm

test-llama-cpp: build $(VENV)/.extra-dev $(LLAMA_MODEL) | $(LLAMA_SERVER)
	LLAMA_SERVER=$(LLAMA_SERVER) LLAMA_MODEL=$(LLAMA_MODEL) \
		tests/integrations/offline.sh $(BIN)/python -m pytest --capture=no $(SERVE_TESTS)/llama_cpp.py

test-gateway: build $(VENV)/.extra-dev $(GATEWAYS_VENV)/.installed
	$(WITH_GATEWAYS) $(BIN)/python -m pytest $(SERVE_TESTS)/beside_gateway.py

test-serve-soak: build $(VENV)/.extra-serve
	$(BIN)/python -m benchmarks.serve.soak $(ARGS)

test-litellm: build $(LITELLM_VENV)/.installed
	tests/integrations/offline.sh $(LITELLM_VENV)/bin/python -m pytest --noconftest tests/integrations/litellm_router.py

bench-serve: bench-serve-cpu
	$(WITH_GATEWAYS) $(BIN)/python -m benchmarks.serve.first_token $(ARGS)

bench-serve-cpu: build $(VENV)/.extra-serve $(GATEWAYS_VENV)/.installed
	$(WITH_GATEWAYS) $(BIN)/python -m benchmarks.serve.cpu
