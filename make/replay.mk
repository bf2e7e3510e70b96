.PHONY: bench-decisions

# ARGS chooses a part, such as ARGS="--settings 'rag-*' --runs 1".
bench-decisions: build
	$(BIN)/python -m benchmarks.decisions $(ARGS)
