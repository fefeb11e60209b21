PYTHON ?= python3
BIN := .venv/bin

.PHONY: serve test lint record compare

serve: .venv/ready
	$(BIN)/python examples/make_model.py build/example
	$(BIN)/opserve serve --plugin examples/plugins --store build/store --model stripes=build/example/stripes

test: .venv/ready
	$(BIN)/pytest -q -n 2

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

record: .venv/ready .venv-mxnet/ready
	$(BIN)/python -m tests.operators.oracle record

compare: .venv/ready .venv-mxnet/ready
	$(BIN)/python -m tests.operators.oracle compare

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e '.[test,lint]'
	touch $@

# MXNet needs an old NumPy, and so Python 3.11 and an environment of its own.
.venv-mxnet/ready:
	python3.11 -m venv .venv-mxnet
	.venv-mxnet/bin/pip install -q mxnet==1.9.1 numpy==1.23.5 onnx==1.14.1 msgpack
	touch $@
