PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet
export PYTHONPATH := examples

.PHONY: demo test lint bench accuracy accuracy-labelled accuracy-peers conformance package

demo: .venv/.demo
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/pytest -q

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/.bench .venv-guidance/.done
	$(BIN)/python benchmarks/run.py $(ONLY)

accuracy: .venv/.test
	$(BIN)/python benchmarks/accuracy_answers.py
	$(BIN)/python benchmarks/accuracy_calls.py

accuracy-labelled: .venv/.test
	$(BIN)/python benchmarks/accuracy_fields.py

accuracy-peers: .venv/.bench
	$(BIN)/python benchmarks/accuracy_answers.py Granite SmolLM2 --peers
	$(BIN)/python benchmarks/accuracy_copying.py --peers

conformance: .venv/.demo
	$(BIN)/python benchmarks/conformance.py

package: .venv/.test
	$(BIN)/python tests/check_package.py

$(BIN)/python:
	$(PYTHON) -m venv .venv
	$(INSTALL) "pip>=25.1"

.venv/.demo: pyproject.toml | $(BIN)/python
	@echo "Installing. The first time, llama.cpp compiles for about 4 minutes."
	$(INSTALL) --editable ".[llamacpp,quoted]" --group demo
	@touch $@

# MLX has no build for some machines, and there its tests skip.
.venv/.test: .venv/.demo
	$(INSTALL) --editable ".[transformers,openai,serve,sentencepiece]" --group test
	-$(INSTALL) --editable ".[mlx]"
	@touch $@

# xgrammar's own dependencies bring several GB of CUDA.
.venv/.bench: .venv/.test
	$(INSTALL) --group bench
	$(INSTALL) --no-deps xgrammar
	@touch $@

# guidance pins an older llguidance.
.venv-guidance/.done:
	$(PYTHON) -m venv .venv-guidance
	.venv-guidance/bin/python -m pip install --quiet guidance llama-cpp-python
	@touch $@
