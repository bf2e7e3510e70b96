.PHONY: api stubs

# The API reference, from the docstrings: open build/api/index.html.
api: build $(VENV)/.extra-dev
	$(BIN)/python -m pdoc --no-show-source --output-directory build/api $$($(BIN)/python -m tests.public)

# Copies the docstrings of compiled code into its stubs, where editors look for them.
stubs: build $(VENV)/.extra-dev
	$(BIN)/python -m tests.stubs
	$(BIN)/ruff format --quiet $$(find radixlib -name '*.pyi')
