.PHONY: bench-decisions

# ARGS chooses a part, such as ARGS="--traces synthetic --workers 8".
bench-decisions: build
	$(BIN)/python -m benchmarks.decisions $(ARGS)
