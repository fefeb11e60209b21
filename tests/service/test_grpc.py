"""The Open Inference Protocol over gRPC, through Triton's client and through bare stubs."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from opserve_service.handlers.open_inference import protobuf
from tests.conftest import PLUGIN_FLAGS
from tests.graphs import floats, network
from tests.servers import Server, address_of, free_port, wait_for

grpc, triton = pytest.importorskip("grpc"), pytest.importorskip("tritonclient.grpc")
KEY = {"authorization": "Bearer secret"}
FLAGS = "--workers", 1, "--grpc-port", 0, "--max-call-bytes", "4MiB", "--timeout", 3


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grpc")
    with Server(folder, *PLUGIN_FLAGS, *FLAGS, env={"OPSERVE_API_KEY": "secret"}) as running:
        running.http.headers.update(KEY)
        yield running


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(address_of(server)) as connection:
        yield connection


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(address_of(server)) as opened:
        yield opened


def infer(client, name, array, input_name="data", **options):
    datatype = pytest.importorskip("tritonclient.utils").np_to_triton_dtype(array.dtype)
    tensor = triton.InferInput(input_name, array.shape, datatype).set_data_from_numpy(array)
    return client.infer(name, [tensor], **{"headers": KEY, **options})


def status_of(action):
    with pytest.raises(triton.InferenceServerException) as caught:
        action()
    return caught.value.status().removeprefix("StatusCode.")


def test_operators_graphs_and_their_descriptions(server, client):
    clipped = infer(
        client, "clip", np.float32([[1, -2, 3]]), parameters={"a_min": 0, "a_max": 2}, request_id="7"
    )
    assert clipped.as_numpy("output").tolist() == [[1, 0, 2]] and clipped.get_response().id == "7"
    assert infer(client, "count_words", np.array([b"a b c"], object), "text").as_numpy("output") == [3]
    stored, x = (
        server.client(api_key="secret").put_graph("net", network(), batch_size=4),
        floats(2, 3, 100, 100),
    )
    (name,) = [x.name for x in client.get_model_metadata("net", headers=KEY).outputs]
    with ThreadPoolExecutor(4) as pool:
        for at, result in enumerate(pool.map(lambda at: infer(client, "net", x + at), range(8))):
            np.testing.assert_allclose(result.as_numpy(name), stored(data=x + at), atol=1e-5)
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("net", headers=KEY)
    assert client.get_server_metadata(headers=KEY).name == "opserve"
    assert client.get_model_config("net", headers=KEY).config.input[0].name == "data"
    assert "net" in [x.name for x in client.get_model_repository_index(headers=KEY).models]
    assert client.get_inference_statistics("net", headers=KEY).model_stats[0].inference_count == 16


def test_failures_have_their_codes(server, client):
    x = np.ones(2, "float32")
    assert {
        code: status_of(action)
        for code, action in {
            "UNAUTHENTICATED": lambda: infer(client, "relu", x, headers={"authorization": "Bearer wrong"}),
            "NOT_FOUND": lambda: infer(client, "reluu", x),
            "INVALID_ARGUMENT": lambda: infer(client, "relu", x, "date"),
            "RESOURCE_EXHAUSTED": lambda: infer(client, "relu", np.ones(2 << 20, "float32")),
            "INTERNAL": lambda: infer(client, "misbehave", x, parameters={"how": "raise"}),
        }.items()
        if status_of(action) != code
    } == {}
    assert status_of(lambda: infer(client, "relu", x, model_version="2")) == "NOT_FOUND"
    assert server.metric('requests_total{route="model_infer",status="401"}') == 1


def test_a_deadline_stops_the_call(server, client):
    hanging = {"parameters": {"seconds": 60}, "client_timeout": 0.2}
    assert status_of(lambda: infer(client, "misbehave", np.ones(1), **hanging)) == "DEADLINE_EXCEEDED"
    wait_for(lambda: server.metric('worker_restarts_total{reason="abandoned"}') == 1)
    assert infer(client, "relu", np.ones(1)).as_numpy("output") == [1] and not server.metric("queue_length")


@pytest.mark.parametrize(
    "datatype, contents, problem",
    [
        ("INT8", {"int_contents": [-1, 2]}, None),
        ("FP64", {"fp64_contents": [-1, 2]}, None),
        ("INT8", {"int_contents": [300, 2]}, "can't hold"),
        ("FP32", {"fp64_contents": [-1, 2]}, "fp32_contents has 0"),
        ("FP16", {}, "needs raw_input_contents"),
    ],
)
def test_typed_contents(channel, datatype, contents, problem):
    stub = triton.service_pb2_grpc.GRPCInferenceServiceStub(channel)
    tensor = {"name": "data", "datatype": datatype, "shape": [2], "contents": contents}
    request = triton.service_pb2.ModelInferRequest(model_name="relu", inputs=[tensor])
    if problem:
        with pytest.raises(grpc.RpcError, match=problem):
            stub.ModelInfer(request, metadata=KEY.items())
    else:
        assert triton.InferResult(stub.ModelInfer(request, metadata=KEY.items())).as_numpy(
            "output"
        ).tolist() == [0, 2]


def test_a_message_that_is_none(channel):
    with pytest.raises(grpc.RpcError, match="not a protobuf message"):
        channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(b"\xff" * 9, metadata=KEY.items())


def test_health_and_reflection(channel):
    from grpc_health.v1 import health_pb2, health_pb2_grpc
    from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

    reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    reflected = ProtoReflectionDescriptorDatabase(channel)
    assert reply.status == reply.SERVING and len(reflected.get_services()) == 3
    assert all(reflected.FindFileContainingSymbol(name).service for name in reflected.get_services())


def test_it_binds_to_the_same_host_and_drains(start):
    server = start("--workers", 1, "--grpc-port", port := free_port())
    listening = [
        x.laddr for x in psutil.Process(server.process.pid).net_connections() if x.status == "LISTEN"
    ]
    assert {(x.ip.removeprefix("::ffff:"), x.port) for x in listening} == {
        ("127.0.0.1", x) for x in (port, server.port)
    }
    with triton.InferenceServerClient(address_of(server)) as client, ThreadPoolExecutor() as pool:
        slow = pool.submit(infer, client, "misbehave", np.ones(1), parameters={"seconds": 1})
        wait_for(lambda: server.metric("queue_length"))
        server.process.send_signal(signal.SIGTERM)
        assert slow.result().as_numpy("output") == [1] and server.process.wait(20) == 0


def test_without_the_extra_the_flag_names_it():
    program = "import sys; sys.modules['grpc'] = None; import opserve_service.__main__"
    done = subprocess.run(
        [sys.executable, "-c", program, "serve", "--grpc-port", "0"], capture_output=True, text=True
    )
    assert done.returncode and "opserve[grpc]" in done.stderr


def test_our_fields_are_tritons():
    def fields(message):
        own = {(message.name, x.name, x.number, x.type, x.is_repeated) for x in message.fields}
        return own.union(*(fields(x.message_type) for x in message.fields if x.message_type))

    def all_fields(file):
        methods = file.services_by_name["GRPCInferenceService"].methods
        return set().union(
            *(fields(x) for method in methods for x in (method.input_type, method.output_type))
        )

    assert all_fields(protobuf.pool.FindFileByName("inference.proto")) <= all_fields(
        triton.service_pb2.DESCRIPTOR
    )


def test_the_descriptors_are_those_of_the_proto_file(tmp_path):
    pytest.importorskip("grpc_tools")
    folder, command = (
        protobuf.Path(protobuf.__file__).parent,
        [sys.executable, "-m", "grpc_tools.protoc", "-I."],
    )
    subprocess.run(
        [*command, f"--descriptor_set_out={tmp_path}/made", "inference.proto"], cwd=folder, check=True
    )
    assert (tmp_path / "made").read_bytes() == (folder / "inference.binpb").read_bytes(), "run `make docs`"
