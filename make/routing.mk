.PHONY: bench-failing

bench-failing: build
	$(BIN)/python -m benchmarks.failing_workers $(ARGS)
