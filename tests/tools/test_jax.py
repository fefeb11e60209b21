import itertools

import numpy as np
import pytest

import opserve
from tests.graphs import floats, network
from tests.tools.remotes import Remotes, computing

jax = pytest.importorskip("jax")
jnp = jax.numpy
as_function = pytest.importorskip("opserve_client.jax").as_function
COMPILED_ERRORS = (jax.errors.JaxRuntimeError, ValueError)  # the second once the function has run before


def assert_close(got, want):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6, strict=True), got, want)


@pytest.fixture(params=["operator", pytest.param("graph", marks=pytest.mark.slow)])
def remote(request, client):
    yield (remotes := Remotes(client, as_function, request.param))
    remotes.clear()


@pytest.fixture
def x64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


TRANSFORMS = {
    "grad": lambda f: jax.grad(lambda x: jnp.sin(f(x)).sum()),
    "jacrev": jax.jacrev,
    "jacfwd": jax.jacfwd,
    "jit of grad": lambda f: jax.jit(TRANSFORMS["grad"](f)),
    "vmap": lambda f: jax.vmap(f, in_axes=1),
    "vmap of grad": lambda f: jax.jit(jax.vmap(TRANSFORMS["grad"](f))),
    "grad of vmap": lambda f: jax.jit(TRANSFORMS["grad"](jax.vmap(f))),
    "vmap of vmap": lambda f: lambda x: jax.vmap(jax.vmap(f, 1, 1), 2)(jnp.stack([x, x * x], 1)),
    "grad of grad": lambda f: jax.jit(TRANSFORMS["grad"](TRANSFORMS["grad"](f))),
    "hessian": lambda f: jax.jit(jax.hessian(f)),
    "jacrev of jacfwd": lambda f: jax.jit(jax.jacrev(jax.jacfwd(f))),
    "jacfwd of jacfwd": lambda f: jax.jit(jax.jacfwd(jax.jacfwd(lambda x: f(x * x)))),
    "vmap of hessian": lambda f: jax.jit(jax.vmap(jax.hessian(lambda x: jnp.sin(f(x)).sum()))),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_transforms_of_an_operator_that_mixes_rows(remote, transform):
    x = floats(2, 3)
    want = jax.jit(transform(lambda x: jax.nn.softmax(x, 0)))(x)
    assert_close(transform(remote("softmax", {"axis": 0}))(x), want)


@pytest.mark.parametrize(
    ("transform", "requests"),
    [
        ("vmap", "forward"),
        ("vmap of vmap", "forward"),
        ("jacrev", "forward backward"),
        ("jacfwd", "forward jvp"),
        ("vmap of grad", "forward backward"),
        ("grad of vmap", "forward backward"),
        ("hessian", "forward hvp"),
    ],
)
def test_rows_share_a_request(client, remote, transform, requests):
    function = TRANSFORMS[transform](remote("exp"))
    with computing(client) as sent:
        function(floats(2, 3)).block_until_ready()
    assert sent == requests.split()


def test_each_row_draws_as_a_call_with_its_key_does(client, remote):
    def noisy(key, x):
        return jax.value_and_grad(lambda x: remote("Dropout", is_train=True, seed=key)(x).sum())(x)

    keys, x = jax.random.split(jax.random.key(0)), np.ones((2, 40), "float32")
    alone = jax.tree.map(lambda *rows: np.stack(rows), *map(noisy, keys, x))
    with computing(client) as sent:
        assert_close(jax.vmap(noisy)(keys, x), alone)
    assert sent == ["forward", "backward"]
    assert (jax.vmap(noisy, (None, 0))(keys[0], x)[1] == alone[1][0]).all()
    with pytest.raises(opserve.InvalidInput, match="pass a JAX key"):
        jax.vmap(remote("Dropout", is_train=True))(x)


def test_a_python_number_under_checkpoint_and_an_input_by_name(client):
    square = as_function(client.op("square"))
    assert jax.grad(jax.checkpoint(square))(2.0) == 4
    with pytest.raises(TypeError, match="by position"):
        square(data=2.0)


@pytest.mark.slow
def test_gradients_by_example_with_a_shared_weight(client, x64):
    def gradients(dense):
        loss = jax.grad(lambda x, w: dense(x, w).sum(), argnums=(0, 1))
        by_example = jax.jit(jax.vmap(jax.vmap(loss, (0, None)), (0, None)))
        x, w = floats(2, 2, 1, 3).astype("float64"), floats(2, 3).astype("float64")
        together = jax.hessian(lambda x, w: jnp.sin(jax.vmap(dense, (0, None))(x, w)).sum(), (0, 1))
        return by_example(x, w), jax.jit(together)(x[0], w)

    ours = as_function(client.op("soft_dense", units=2))
    assert_close(gradients(ours), gradients(lambda x, w: jnp.tanh(x @ w.T)))


@pytest.mark.slow
def test_loops_and_branches(client):
    def gradients(exp):
        def twice(x):
            return jax.lax.scan(lambda x, _: (jax.lax.cond(x > 0, exp, jnp.abs, x), None), x, length=2)[0]

        slope, x = jax.grad(twice), np.float32([0.5, -0.5, 0.25])
        return jax.jit(jax.vmap(jax.value_and_grad(slope)))(x), jax.jit(slope)(x[1])

    assert_close(gradients(as_function(client.op("exp"))), gradients(jnp.exp))


def test_a_graphs_parameter(client):
    graph = network()
    graph.outputs = graph.find(["fc_output"])
    stored, data, beta = client.put_graph("jax-network", graph), floats(2, 3, 4, 4), floats(4)
    model = as_function(stored, is_train=True, seed=2**40 + 1)
    y, backward = stored.vjp(data=data, beta=beta, is_train=True, seed=2**40 + 1)
    ours = jax.jit(jax.value_and_grad(lambda beta: model(data=data, beta=beta).sum()))(beta)
    assert_close(ours, (y.sum(), backward(np.ones_like(y))["beta"]))
    client.delete_graph("jax-network")


def test_a_graph_that_declares_int64_takes_jaxs_integers(client):
    graph = opserve.Graph()
    ids = graph.input("ids", ("N",), "int64")
    graph.outputs = [graph.add("Cast", graph.add("elemwise_mul", ids, ids), dtype="float32")]
    square = jax.jit(as_function(client.put_graph("jax-ids", graph)))
    assert square(ids=np.array([2**20])).tolist() == [2**40]
    client.delete_graph("jax-ids")


def test_complex_numbers_follow_jaxs_convention(client):
    def derivatives(f):
        return lambda z: sum(jax.jvp(f, (z,), (1j * z,))) + 3 * jax.vjp(f, z)[1](2j * z)[0]

    ours, z = as_function(client.op("np::square")), np.complex64([1 + 2j])
    for transform in derivatives, lambda f: derivatives(derivatives(f)):
        assert_close(jax.jit(transform(ours))(z), jax.jit(transform(jnp.square))(z))


@pytest.mark.slow
def test_inputs_and_outputs_that_have_no_gradient(client):
    take, times = as_function(client.op("take")), as_function(client.op("words_times"))
    top = as_function(client.op("topk", k=1, ret_typ="both", dtype="int64"))

    def all_three(x):
        value, index = top(x)
        return take(x, np.int32([2])), times(["a b", "c", ""], x).sum(), value * (1 + index)

    for jacobian in jax.jacrev, jax.jacfwd:
        found = jax.jit(jacobian(all_three))(np.float32([3, 1, 2]))
        assert [x.ravel().tolist() for x in found] == [[0, 0, 1], [2, 1, 0], [1, 0, 0]]


def test_derivatives_see_the_draws_of_their_forward(remote):
    x = np.ones(64, "float32")

    def three_ways(key):
        drop = remote("Dropout", is_train=True, seed=key)
        y, backward = jax.vjp(jax.checkpoint(lambda x: drop(x) ** 2), x)
        return y, backward(x)[0] / 2, 2 * jax.jvp(drop, (x,), (x,))[1]

    y, grad, tangent = jax.jit(jax.vmap(three_ways))(jax.random.split(jax.random.key(0)))
    assert (y == grad).all() and (y == tangent).all() and (y[0] != y[1]).any()
    y, grad, _ = three_ways(None)
    assert (y == grad).all() and (y != three_ways(None)[0]).any()
    with pytest.raises(COMPILED_ERRORS, match="pass a JAX key"):
        jax.jit(remote("Dropout", is_train=True))(x).block_until_ready()


MODES = jax.jacrev, jax.jacfwd


def test_a_third_derivative_is_an_error_and_never_zeros(remote):
    function = remote("exp")
    for outer, middle, inner in itertools.product(MODES, repeat=3):
        with pytest.raises(RuntimeError, match="no third"):
            jax.jit(outer(middle(inner(lambda x: function(x) + x**3))))(floats(1))


def test_a_backward_that_cannot_be_traced_has_no_derivative(remote):
    function, x = remote("opaque_cube"), floats(2)
    assert_close(jax.vmap(jax.grad(function))(x), 3 * x**2)
    for outer, inner in itertools.product(MODES, repeat=2):
        with pytest.raises(opserve.InvalidInput, match=r"opaque_cube.*can't be traced"):
            outer(inner(function))(x)


def test_backward_never_reaches_another_version(remote):
    function, x = remote.roll_out("2 * x"), np.ones(1, "float32")
    compiled = jax.jit(lambda x: jax.vjp(function, x))
    backward, (_, push) = compiled(x)[1], jax.linearize(function, x)
    assert backward(x)[0] == push(x) == 2
    remote.roll_out("3 * x")
    assert compiled(x)[1](x)[0] == 3
    for stale in backward, push:
        with pytest.raises((opserve.DigestMismatch, *COMPILED_ERRORS), match="has the version"):
            jax.block_until_ready(stale(x))


def test_only_compiled_code_needs_a_shape_rule(remote):
    tally, x = remote("tally"), np.float32([5, 5, 7])
    assert jax.tree.leaves(tally(x))[0].tolist() == [5, 7]
    assert jax.tree.leaves(jax.vmap(tally)(np.stack([x, x + 1])))[0].tolist() == [[5, 7], [6, 8]]
    with pytest.raises(opserve.InvalidInput, match="no shape rule gives them"):
        jax.jit(tally)(x)


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_dtypes_that_jax_or_the_server_lacks(remote, wrap):
    with pytest.raises(opserve.InvalidInput, match=r"input \S+ is bfloat16.*convert it to float32"):
        wrap(remote("exp"))(jnp.ones(2, jnp.bfloat16))
    with pytest.raises(opserve.InvalidInput, match=r"needs float64.*jax_enable_x64"):
        wrap(remote("Cast", {"dtype": "float64"}))(floats(2))
    whole = wrap(remote("Cast", {"dtype": "int64"}))
    np.testing.assert_array_equal(whole(np.float32([7])), np.int32([7]), strict=True)
    with pytest.raises((opserve.InvalidInput, *COMPILED_ERRORS), match="needs int64"):
        whole(np.float32([2**40])).block_until_ready()


def test_the_servers_errors_keep_their_message(client):
    dense, x = as_function(client.op("soft_dense", units=2, limit=-1)), floats(2, 3)
    with pytest.raises(opserve.InvalidInput, match="limit must be positive"):
        dense(x, x)
    with pytest.raises(opserve.ShapeMismatch):
        jax.jit(dense)(x, x.T)
    compiled = jax.jit(dense)
    for _ in range(2):
        with pytest.raises(COMPILED_ERRORS, match="InvalidInput: soft_dense: limit must be positive"):
            compiled(x, x).block_until_ready()
