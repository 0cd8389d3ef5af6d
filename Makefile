PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALLED := .venv/.installed
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadgroup --no-loadscope-reorder

.PHONY: run test test-quick test-all check docs

# Generate the demo's pool and test set, and take them through every stage.
run: $(INSTALLED) data/demo/model
	$(BIN)/stepsift run .

test: $(INSTALLED)
	$(PYTEST) -m "not extended"

test-quick: $(INSTALLED)
	$(PYTEST) -m "not slow"

test-all: $(INSTALLED)
	$(PYTEST)

# mypy does not follow setuptools' package-dir, so it checks the built tree.
check: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/lib build/typed
	$(BIN)/pip install -q --no-deps --no-compile --target build/typed .
	cd build/typed && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache -p stepsift
	cd build/typed && ../../$(BIN)/lint-imports --no-cache --no-logo ../../pyproject.toml

# Rewrite the files that are made from the settings' code.
docs: $(INSTALLED)
	$(BIN)/python -m stepsift.workspace.demo .
	$(BIN)/python -m stepsift.settings.reference > docs/settings.md

data/demo/model: | $(INSTALLED)
	$(BIN)/python -m stepsift.demo data/demo --questions 2500 --test-questions 500 --student

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@
