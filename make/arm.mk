.PHONY: test-arm

# The tests of the compiled code under emulated aarch64. ARGS replaces them with others: make test-arm ARGS=tests/core
test-arm: $(VENV)/.installed
	HOST_PYTHON=$(abspath $(BIN))/python tests/arm.sh $(or $(ARGS),tests/core tests/cache tests/routing tests/events tests/gateway)
