.PHONY: bench-decisions bench-walkthrough bench-beside-dynamo

# ARGS chooses a part, such as ARGS="--settings 'rag-*' --runs 1".
bench-decisions: build
	$(BIN)/python -m benchmarks.decisions $(ARGS)

bench-walkthrough: build $(VENV)/.extra-plot
	$(BIN)/python -m benchmarks.walkthrough $(ARGS)

bench-beside-dynamo: build peers
	$(PEERS)/bin/python -m benchmarks.peers.simulator
