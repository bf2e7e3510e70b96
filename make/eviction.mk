.PHONY: bench-eviction

bench-eviction: build
	$(BIN)/python -m benchmarks.eviction
