"""Whatever is sent, the answer is never a 5xx."""

import msgpack
import numpy as np
import pytest
import schemathesis
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from opserve.composites.base import Composite
from opserve.operators.kwargs import to_native
from opserve.operators.registry import registry
from opserve_service import handlers  # noqa: F401  (fills the table)
from opserve_service.handlers.routes import ROUTES
from tests.graphs import floats, network
from tests.operators import table
from tests.servers import Server
from tests.service.test_routes import MSGPACK, tensor

HEADERS = {"content-type": MSGPACK}
ODD_VALUES = [
    0,
    -1,
    1,
    2,
    10**6,
    2**62,
    0.5,
    float("nan"),
    True,
    None,
    "",
    [],
    [0],
    [-1, -1],
    [10**5, 10**5],
    [1] * 9,
]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """Without the plugins that misbehave."""
    with Server(tmp_path_factory.mktemp("plain"), "--timeout", 30, "--max-memory-bytes", "64MiB") as server:
        yield server


@pytest.mark.slow
@pytest.mark.parametrize("route", ROUTES.values(), ids=list(ROUTES))
def test_the_openapi_description(plain, route):
    operation = schemathesis.openapi.from_url(f"{plain.url}/openapi.json")[route.path][route.method]
    plain.client().put_graph("net", network())
    known = {"op": "Pooling" if route.method == "POST" else "f", "pass": "optimize", "name": "net"}
    started = plain.post("/v1/graphs/net/sessions", state={"data": "fc_output"}, initial={"data": [1]})
    known["id"] = started.json()["session"]
    checks = [schemathesis.checks.not_a_server_error, schemathesis.checks.response_schema_conformance]

    @settings(max_examples=20)
    @given(
        st.one_of(operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode),
        st.booleans(),
    )
    def send(case, with_known_name):
        if with_known_name and case.path_parameters:
            case.path_parameters = {name: known[name] for name in case.path_parameters}
        assume(case.media_type != MSGPACK)  # the next test does those
        case.call_and_validate(checks=checks)

    send()


@settings(max_examples=400)
@given(st.data())
def test_damaged_messages(plain, data):
    body = bytearray(msgpack.packb({"inputs": [tensor(floats(2, 2))], "kwargs": {"axis": [1]}, "seed": 1}))
    start = data.draw(st.integers(0, len(body)))
    body[start : start + data.draw(st.integers(0, 3))] = data.draw(st.binary(max_size=5))
    assert plain.http.post("/v1/ops/sum/forward", content=bytes(body), headers=HEADERS).status_code < 500


@pytest.mark.sweep
def test_every_operator_with_odd_kwargs_and_inputs(plain):
    failures = []
    for row in table.load_rows():
        draw, names = (
            table.Draw(len(row.key(0))),
            [kwarg.name for kwarg in registry.builtins[row.op].list_kwargs()],
        )
        is_composite = isinstance(registry.builtins[row.op], Composite)  # each of whose calls compiles
        for seed in range(2 if is_composite else 6):
            sample = row.draw(seed)
            kwargs, inputs = (
                {key: to_native(value) for key, value in sample.kwargs.items()},
                list(sample.inputs),
            )
            if names and seed % 3:
                kwargs[draw.pick(*names)] = draw.pick(*ODD_VALUES)
            elif inputs:
                x = np.atleast_1d(inputs[slot := draw.randint(len(inputs))])
                inputs[slot] = draw.pick(
                    x.ravel(),
                    x[:0],
                    x.ravel()[0],
                    x[None],
                    np.full_like(x, 100),
                    (x * 0 - 1e9).astype("float32"),
                )
            body = {
                "inputs": [tensor(np.asarray(x)) for x in inputs],
                "kwargs": kwargs,
                "is_train": sample.is_train,
                "seed": 0,
            }
            reply = plain.http.post(f"/v1/ops/{row.op}/forward", content=msgpack.packb(body), headers=HEADERS)
            if reply.is_success:
                body["out_grads"] = msgpack.unpackb(reply.content)["outputs"]
                reply = plain.http.post(
                    f"/v1/ops/{row.op}/backward", content=msgpack.packb(body), headers=HEADERS
                )
            if reply.status_code >= 500:
                failures.append(
                    (
                        row.op,
                        kwargs,
                        [x.shape for x in inputs],
                        msgpack.unpackb(reply.content)["error"]["message"],
                    )
                )
    assert failures == []
