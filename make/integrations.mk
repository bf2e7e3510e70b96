.PHONY: test-ray

# A real local Ray Serve deployment. It is apart from `test` because Ray is a large download and slow to start.
test-ray: build $(VENV)/.extra-dev $(VENV)/.extra-ray $(VENV)/.extra-redis
	tests/integrations/offline.sh $(BIN)/python -m pytest tests/integrations/ray_cluster.py
