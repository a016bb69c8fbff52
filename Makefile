PYTHON ?= python3
BIN := .venv/bin

.PHONY: install test test-gpu lint demo

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile -c constraints.txt -e ".[dev]"
	touch $@

# Many tests start a process, which is several times slower if it may not cache bytecode.
test: install
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadfile

test-gpu: install
	$(BIN)/python -m pytest -m gpu

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

demo: install
	$(BIN)/ttt run examples/book.txt --model HuggingFaceTB/SmolLM2-135M-Instruct --tokens 4096 --plot demo.png
	$(BIN)/python examples/memory.py
