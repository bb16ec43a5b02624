BIN := .venv/bin
UV := .uv/bin/uv

.PHONY: install demo test lint

install: .venv/installed

# uv finds or downloads the Python in .python-version, whichever Python runs this.
$(UV):
	python3 -m venv .uv
	.uv/bin/pip install --quiet uv

.venv/installed: pyproject.toml .python-version | $(UV)
	$(UV) venv --quiet --clear .venv
	$(UV) pip install --quiet --compile-bytecode --python .venv --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/bathyfacto demo

# Two processes share the cores, so idle threads must sleep and not spin.
test: install
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
