.PHONY: bench-replicas bench-replica-costs

# ARGS shortens it, such as ARGS="--requests 4000 --runs 1".
bench-replicas: build
	$(BIN)/python -m benchmarks.replicas $(ARGS)

# Needs redis-server.
bench-replica-costs: build $(VENV)/.extra-dev $(VENV)/.extra-redis
	$(BIN)/python -m benchmarks.replica_costs
