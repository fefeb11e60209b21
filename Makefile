PYTHON ?= python3
BIN := .venv/bin
# Three processes suit two cores, since the servers' tests mostly wait.
# Without cached bytecode, each of those servers would compile the sources again.
PYTEST := PYTHONDONTWRITEBYTECODE= OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n 3 --dist worksteal

.PHONY: serve test test-slow test-sweeps test-examples test-image lint docs soak bench test-gpu bench-gpu test-lowest record compare

serve: .venv/ready
	$(BIN)/python examples/make_model.py build/example
	$(BIN)/opserve serve --plugin examples/plugins --store build/store --model stripes=build/example/stripes

test: .venv/has-test
	$(PYTEST) -m "not slow and not sweep"

test-slow: .venv/has-test
	$(PYTEST) -m "slow and not sweep"

test-sweeps: .venv/has-test
	$(PYTEST) -m sweep

# Downloads a model of 90 MB.
test-examples: .venv/has-test .venv/has-embeddings
	$(BIN)/pytest -q examples/embeddings examples/generation

# With Docker; or, as root, with buildah and debootstrap.
test-image: .venv/has-test
	$(BIN)/pytest -q tests/image.py

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/has-test .venv/has-test-tools
	cd service/opserve_service/handlers/open_inference && $(CURDIR)/$(BIN)/python -m grpc_tools.protoc -I. \
		--descriptor_set_out=inference.binpb inference.proto
	$(BIN)/python -m scripts.operator_page > docs/operators.md
	$(BIN)/python -m scripts.support_tables

soak: .venv/has-test .venv/has-test-tools
	$(BIN)/python -m tests.soak

bench: .venv/has-test .venv/has-grpc .venv/has-bench .venv/has-torch .venv-mxnet/ready
	$(BIN)/pip uninstall -q -y openvino-telemetry
	$(BIN)/python -m benchmarks $(ARGS)

test-gpu: .venv/has-test .venv/has-cuda
	OPSERVE_TEST_GPU=1 $(BIN)/pytest -q -n auto --maxprocesses 12 --dist worksteal -m "not slow" \
		tests/core/test_gpu.py tests/tracing tests/onnx

bench-gpu: .venv/has-cuda .venv/has-torch
	$(BIN)/python -m benchmarks.gpu

# The tests on the lowest versions that pyproject.toml allows.
test-lowest:
	$(PYTHON) -m venv .venv-lowest
	$(PYTHON) scripts/lowest_versions.py > .venv-lowest/constraints.txt
	.venv-lowest/bin/pip install -q --constraint .venv-lowest/constraints.txt -e '.[test]'
	.venv-lowest/bin/pytest -q -n 2

record: .venv/has-test .venv-mxnet/ready
	$(BIN)/python -m tests.operators.oracle record
	.venv-mxnet/bin/python tests/core/record_legacy.py
	.venv-mxnet/bin/python tests/core/record_compact_models.py
	MXNET_ENGINE_TYPE=NaiveEngine .venv-mxnet/bin/python tests/core/ndarray_cases.py

compare: .venv/has-test .venv-mxnet/ready
	$(BIN)/python -m tests.operators.oracle compare

.venv/ready: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e .
	touch $@

# One of the project's extras.
.venv/has-%: .venv/ready
	$(BIN)/pip install -q -e '.[$*]'
	touch $@

# MXNet needs an old NumPy, and so Python 3.11 and an environment of its own.
.venv-mxnet/ready:
	python3.11 -m venv .venv-mxnet
	.venv-mxnet/bin/pip install -q mxnet==1.9.1 numpy==1.23.5 onnx==1.14.1 msgpack
	touch $@
