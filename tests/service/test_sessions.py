"""State that stays in a worker, or in a compiled graph, from call to call."""

import asyncio
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opserve
from opserve.graph.state import State
from opserve_client import AsyncClient, Client
from tests.graphs import floats
from tests.onnx.models import written
from tests.servers import nginx, wait_for

ATTENDING = """g (float[1,2,T,8] new, float[1,2,P,8] past, int64[1] place)
    => (float[1,2,T,8] y, float[1,2,L,8] present, float[1,2,1,8] picked) {
    present = Concat<axis=-2>(past, new)
    turned = Transpose<perm=[0,1,3,2]>(present)
    scores = MatMul(new, turned)
    shares = Softmax(scores)
    y = MatMul(shares, present)
    picked = Gather<axis=2>(present, place)
}"""
EMPTY = {"past": np.zeros((1, 2, 0, 8), "float32")}
FIRST = np.array([0])


@pytest.fixture
def attending(tmp_path):
    return opserve.load(written(tmp_path, ATTENDING, opset=17))


def summing(factor=1.0, op=None, **kwargs):
    graph = opserve.Graph()
    x = graph.input("x", (None,), "float32")
    x = graph.add(op, x, **kwargs) if op else x
    total = graph.add("broadcast_add", graph.input("total", (None,), "float32"), x, name="next")
    graph.outputs = [graph.add("_mul_scalar", total, scalar=factor), total]
    return graph


def begin(model, size=1, **options):
    return model.session({"total": "next_output"}, {"total": np.zeros(size, "float32")}, **options)


def test_a_session_gives_what_passing_the_state_around_gives(attending, models):
    plain, model, past = opserve.compile(attending), models(attending), EMPTY["past"]
    with model.session({"past": "present"}, initial=EMPTY) as session:
        for at, count in enumerate([3, 1, 1, 40, 1, 1, 700, 1, 1]):
            new = floats(1, 2, count, 8, seed=at)
            with pytest.raises(opserve.InvalidInput):  # after the new rows have been written
                session(new=new + 1, place=np.array([5000]))
            y, past, picked = plain(new=new, past=past, place=np.array([-1]))
            results = session.run({"new": new, "place": [-1]})
            assert [*results] == ["y", "picked"]
            np.testing.assert_allclose(results["y"], y, atol=1e-5)
            np.testing.assert_array_equal(results["picked"], picked)
        state = session.state()
        np.testing.assert_array_equal(state["past"], past)
        with model.session({"past": "present"}, initial=state) as twin:
            state["past"][...] = 0
            np.testing.assert_array_equal(twin(new=new, place=FIRST)[0], session(new=new, place=FIRST)[0])
    with pytest.raises(opserve.SessionLost):
        session(new=new, place=FIRST)


def test_a_growing_state_is_not_copied(attending):
    state = State.first(
        opserve.compile(attending)._runner, {"past": "present"}, {"past": floats(1, 2, 600, 8)}
    )
    addresses, inputs = set(), {"new": floats(1, 2, 1, 8), "place": FIRST}
    for _ in range(200):
        _, state = state.step(inputs, None, None)
        addresses.add(state.arrays["past"].ctypes.data)
    assert len(addresses) == 1
    scratch = state.runner.plans.plans()[-1].plan.at({"size0": 100_000}).arena_size
    assert scratch < 100_000 * inputs["new"].nbytes / 2  # nor do the kernels get a copy


def test_two_appends_to_one_array_do_not_meet():
    append = opserve.compile(opserve.get_op("np::append"))
    start = append(np.zeros(100), np.ones(1))
    first, second = append(start, np.full(1, 2.0)), append(start, np.full(1, 3.0))
    assert (first[-1], second[-1], len(start)) == (2, 3, 101)


@pytest.mark.parametrize(
    "state, initial, problem",
    [
        ({}, {}, "at least one input"),
        ({"pest": "present"}, EMPTY, "did you mean 'past'"),
        ({"past": "presant"}, EMPTY, "did you mean 'present'"),
        ({"past": "present"}, {}, "initial lacks"),
        ({"past": "present"}, EMPTY | {"new": [1]}, "no state named 'new'"),
    ],
)
def test_a_wrong_start_is_refused(attending, models, state, initial, problem):
    with pytest.raises(opserve.InvalidInput, match=problem):
        models(attending).session(state, initial)


def test_a_call_cannot_give_the_state(models):
    with begin(models(summing())) as session, pytest.raises(opserve.InvalidInput, match="as its state"):
        session(x=[1], total=[1])


@pytest.mark.doors("serve", "app")
def test_steps_over_http(server, client):
    client.put_graph("steps", summing())
    started = server.post(
        "/v1/graphs/steps/sessions", state={"total": "next_output"}, initial={"total": [10]}
    )
    client.delete_graph("steps")
    path = f"/v1/sessions/{started.json()['session']}"

    def step(number, x):
        reply = server.post(f"{path}/forward", step=number, inputs={"x": [x]})
        return reply.json()["outputs"][0]["data"] if reply.is_success else reply.status_code

    taken = [step(*x) for x in [(-1, 1), (1, 1), (0, 1), (0, 1), (0, 5), (1, 2), (0, 1), (3, 1), (1, 2)]]
    assert taken == [409, 409, [11], [11], 409, [13], 409, 409, [13]]
    with ThreadPoolExecutor(6) as pool:
        at_once = [*pool.map(step, [2] * 6, range(6))]
    (winner,) = [x for x in at_once if x != 409]
    state = server.http.get(path).json()
    assert winner == [13 + at_once.index(winner)] == state["state"]["total"]["data"] and state["step"] == 3
    assert server.http.delete(path).is_success and server.http.delete(path).is_success and step(3, 1) == 410
    assert server.http.get("/v1/sessions/unheard-of").json()["error"]["code"] == "session_lost"
    assert server.http.delete("/v1/sessions/unheard-of").is_success
    assert path not in server.log.read_text()


def test_it_outlives_a_roll_out_but_not_its_idle_time_or_its_worker(start):
    server = start("--workers", 2, env={"OPSERVE_API_KEY": "secret"})
    client = server.client(api_key="secret")
    model = client.put_graph("sums", summing())
    sessions, brief = [begin(model) for _ in range(4)], begin(model, idle_seconds=0.2)
    assert server.http.get(f"/v1/sessions/{brief.id}").status_code == 401
    client.put_graph("sums", summing(100))
    with ThreadPoolExecutor(4) as pool:
        assert [*pool.map(lambda s: [s(x=[1]).item() for _ in range(50)], sessions)] == [[*range(1, 51)]] * 4
    assert begin(model)(x=[1]) == 100
    time.sleep(0.3)
    with pytest.raises(opserve.SessionLost):
        brief(x=[1])
    os.kill(server.workers[0].pid, signal.SIGKILL)
    wait_for(lambda: any(x["event"] == "worker ended" for x in server.events))
    found = []
    for session in sessions:
        try:
            found.append(session(x=[1]).item())
        except opserve.SessionLost:
            found.append(0)
        session.close()
    assert sorted(found) == [0, 0, 51, 51]


def test_past_the_budget_new_state_is_refused_and_none_is_evicted(start, attending):
    server = start("--workers", 1, "--max-session-bytes", "1MiB")
    model, growing = (server.client().put_graph(*x) for x in [("sums", summing()), ("attending", attending)])
    first = begin(model, 150_000)
    with pytest.raises(opserve.Overloaded, match="other sessions hold"):
        begin(model, 150_000)
    with pytest.raises(opserve.TooLarge, match="max-session-bytes"):
        begin(model, 300_000)
    with growing.session({"past": "present"}, EMPTY) as session:
        with pytest.raises(opserve.Overloaded):
            session(new=floats(1, 2, 3000, 8), place=FIRST)
        assert not session.state()["past"].size and server.metric("sessions") == 2
    assert len(first.state()["total"]) == 150_000
    first.close()
    assert server.metric("session_bytes") == 0 and begin(model, 150_000).id


def test_a_step_whose_caller_has_left_runs_once(start):
    server = start("--workers", 1)
    session = begin(server.client().put_graph("slow", summing(op="misbehave", seconds=2.6)))
    body = b'{"inputs": {"x": [1]}, "step": 0}'
    head = f"POST /v1/sessions/{session.id}/forward HTTP/1.1\r\nHost: localhost\r\n"
    head += "Content-Type: application/json"
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)
        wait_for(lambda: server.metric("queue_length"))
    assert session(x=[1]) == 1 == session.state()["total"] and not server.metric("worker_restarts_total")


def test_with_asyncio(server, client):
    async def count():
        async with AsyncClient(server.url) as connection, begin(connection.graph("counting")) as session:
            both = await asyncio.gather(session(x=[1]), session(x=[1]), return_exceptions=True)
            return both, await session(x=[1])

    client.put_graph("counting", summing())
    (first, second), third = asyncio.run(count())
    client.delete_graph("counting")
    assert first == 1 and isinstance(second, opserve.Conflict) and third == 2


@pytest.mark.slow
def test_nginx_sends_a_sessions_calls_to_its_replica(start, tmp_path):
    replicas = [start("--workers", 1) for _ in range(2)]
    with nginx(tmp_path, *replicas) as proxy, Client(proxy.url, retries=0) as client:
        model = client.put_graph("sums", summing())
        sessions = [begin(model) for _ in range(24)]
        assert {tuple(s(x=[1]).item() for _ in range(3)) for s in sessions} == {(1, 2, 3)}
    assert all(x.metric("sessions") for x in replicas)
