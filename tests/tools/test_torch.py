import subprocess
import sys
import weakref
from functools import partial

import pytest

import opserve
from opserve.operators.registry import registry
from opserve_client.differentiable import LOSS_LAYERS
from tests.graphs import floats, network
from tests.servers import ROOT
from tests.tools.remotes import Remotes

torch = pytest.importorskip("torch")
pytest.importorskip("torch.utils.checkpoint")
as_function = pytest.importorskip("opserve_client.torch").as_function
func, forward_ad = torch.func, torch.autograd.forward_ad
assert_close = torch.testing.assert_close


def doubles(*shape):
    return torch.tensor(floats(*shape), dtype=torch.float64, requires_grad=True)


def gradcheck(function, inputs):
    return torch.autograd.gradcheck(function, inputs, check_forward_ad=True)


def test_gradcheck(client):
    assert gradcheck(as_function(client.op("soft_dense", units=2)), (doubles(2, 3), doubles(2, 3)))
    assert gradcheck(as_function(client.op("split", num_outputs=2)), doubles(1, 2))
    assert gradcheck(as_function(client.op("np::square")), torch.tensor([1 + 2j]).cdouble().requires_grad_())
    graph = network()
    graph.outputs = graph.find(["fc_output"])
    graph.args, graph.aux = (
        {name: x.astype("float64") for name, x in group.items()} for group in (graph.args, graph.aux)
    )
    model = as_function(client.put_graph("wide", graph), is_train=True, seed=1)
    assert gradcheck(lambda x, b: model(data=x, beta=b), (doubles(1, 3, 3, 4), doubles(4)))


def test_complex_results_are_aligned_wherever_they_lie_in_the_reply(client):
    parts = as_function(client.op("split", num_outputs=16))(torch.ones(1, 16, dtype=torch.complex128))
    assert [x.data_ptr() % 16 for x in parts] == [0] * 16


def test_it_keeps_the_seed_and_saves_only_what_is_declared(client):
    x = torch.ones(50, requires_grad=True)
    y = as_function(client.op("Dropout"), is_train=True)(x)
    assert y.grad_fn.saved_tensors == (None, None)
    y.sum().backward()
    assert torch.equal(x.grad, y) and set(y.tolist()) == {0, 2}


@pytest.mark.slow
def test_the_example_trains(server):
    run = subprocess.run(
        [sys.executable, ROOT / "examples" / "train_with_torch.py", server.url],
        capture_output=True,
        text=True,
        check=True,
    )
    first, last = (float(line.split()[-1]) for line in run.stdout.splitlines())
    assert last < first / 20


@pytest.mark.sweep
def test_the_example_serves_a_module_with_a_custom_operator(server, client):
    pytest.importorskip("onnxscript")
    example = ROOT / "examples" / "serve_torch_module.py"
    printed = subprocess.check_output([sys.executable, example, server.url], text=True)
    client.delete_graph("signal")
    assert [float(line.split()[-1]) < 1e-5 for line in printed.splitlines()] == [True, True]


@pytest.fixture(params=["operator", "graph"])
def remote(request, client):
    yield (remotes := Remotes(client, as_function, request.param))
    remotes.clear()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_sees_the_same_draws(remote, reentrant):
    drop, x = remote("Dropout", is_train=True), torch.ones(64, requires_grad=True)
    y = torch.utils.checkpoint.checkpoint(lambda x: drop(x) ** 2, x, use_reentrant=reentrant)
    y.sum().backward()
    assert torch.equal(x.grad, 2 * y.detach()) and not torch.equal(drop(x), drop(x))


def test_a_call_that_draws_nothing_leaves_the_generator_alone(remote):
    before = torch.get_rng_state()
    remote("exp")(torch.ones(2))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("op", ["square", "exp", "negative"])
def test_a_second_derivative_is_an_error_and_never_zeros(remote, op):
    function, x = remote(op), doubles(2)
    with pytest.raises(RuntimeError, match="first derivatives only"):
        torch.autograd.functional.jvp(function, x, torch.ones_like(x))
    with pytest.raises(RuntimeError, match="first derivatives only"):
        torch.autograd.functional.hessian(lambda x: function(x).sum(), x)
    assert torch.equal(
        *(torch.autograd.grad(function(x).sum(), x, create_graph=on)[0] for on in (False, True))
    )


def test_no_mix_of_modes_gives_a_second_derivative(remote):
    function, x = remote("exp"), doubles(1).detach()
    for outer in func.jacrev, func.jacfwd:
        for inner in func.jacrev, func.jacfwd:
            with pytest.raises(RuntimeError, match="first derivatives only"):
                outer(inner(lambda x: function(x) + x**2))(x)
    with forward_ad.dual_level():
        y = function(forward_ad.make_dual(x.requires_grad_(), torch.ones_like(x)))
        with pytest.raises(RuntimeError, match="first derivatives only"):
            forward_ad.unpack_dual(y).tangent.backward()
        with pytest.raises(RuntimeError, match="first derivatives only"):
            y.backward()


TRANSFORMS = {
    "grad": lambda f: func.grad(lambda x: f(x).sin().sum()),
    "jacrev": func.jacrev,
    "jacfwd": func.jacfwd,
    "vmap": lambda f: func.vmap(f, in_dims=1),
    "vmap of grad": lambda f: func.vmap(TRANSFORMS["grad"](f)),
    "vmap of jacfwd": lambda f: func.vmap(func.jacfwd(f)),
    "grad of vmap": lambda f: TRANSFORMS["grad"](func.vmap(f)),
    "jacfwd of vmap": lambda f: func.jacfwd(func.vmap(f)),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_transforms_of_an_operator_that_mixes_rows(remote, transform):
    x = doubles(2, 3).detach()
    assert_close(transform(remote("softmax", {"axis": 0}))(x), transform(lambda x: x.softmax(0))(x))


def test_gradients_by_example_with_a_shared_weight(client):
    def gradients(dense):
        loss = func.grad(lambda x, w: dense(x, w).sum(), argnums=(0, 1))
        return func.vmap(func.vmap(loss, (0, None)), (0, None))(doubles(2, 2, 1, 3), doubles(2, 3))

    ours = as_function(client.op("soft_dense", units=2))
    assert_close(gradients(ours), gradients(lambda x, w: (x @ w.T).tanh()))


def test_inputs_and_outputs_that_have_no_gradient(client):
    x = torch.tensor([3.0, 1.0, 2.0])
    take, indices = as_function(client.op("take")), torch.tensor([2, 2])
    times = as_function(client.op("words_times"))
    top = as_function(client.op("topk", k=1, ret_typ="both", dtype="int64"))
    for jacobian in func.jacrev, func.jacfwd:
        assert jacobian(take)(x, indices).tolist() == [[0, 0, 1]] * 2
        assert jacobian(lambda x: times(["a b", "c", ""], x))(x).diag().tolist() == [2, 1, 0]
        assert jacobian(lambda x: top(x)[0] * (1 + top(x)[1]))(x).tolist() == [[1, 0, 0]]
    head = as_function(client.op("SoftmaxOutput"))
    assert_close(head(x[None], None), x.softmax(0)[None])


def test_an_input_that_backward_does_not_read_is_freed(client):
    x = doubles(2) + 1
    y, alive = as_function(client.op("exp"))(x), weakref.ref(x)
    del x
    assert alive() is None and y.requires_grad


def test_derivatives_see_the_draws_of_their_forward(remote):
    drop, x = remote("Dropout", is_train=True), torch.ones(2, 64)
    y, tangent = func.jvp(drop, (x,), (x,))
    assert torch.equal(y, tangent) and set(y.flatten().tolist()) == {0, 2}
    by_row = func.grad(lambda x: ((y := drop(x)).sum(), y), has_aux=True)
    for randomness in "same", "different":
        grads, y = func.vmap(by_row, randomness=randomness)(x)
        assert torch.equal(grads, y) and torch.equal(*y) == (randomness == "same")
    assert not torch.equal(*func.vmap(lambda _: drop(x), randomness="different")(x))
    with pytest.raises(RuntimeError, match="randomness"):
        func.vmap(drop)(x)


def test_backward_never_reaches_another_version(remote):
    function = remote.roll_out("2 * x")
    y = function(doubles(1))
    remote.roll_out("3 * x")
    with pytest.raises(opserve.DigestMismatch):
        y.backward()
    assert func.jacrev(function)(doubles(1)).item() == 3


def test_what_cannot_be_sent_or_returned(client, remote):
    with pytest.raises(opserve.InvalidInput, match=r"input \S+ is bfloat16.*convert it to float32"):
        remote("exp")(torch.ones(2, dtype=torch.bfloat16))
    with pytest.raises(opserve.InvalidInput, match="output 0 is text"):
        as_function(client.op("echo"))(["a"])


@pytest.mark.slow
def test_compiled_code_calls_it(remote):
    function = remote("softmax", {"axis": 0})
    compile = partial(torch.compile, backend="aot_eager")  # the call never reaches a back end

    def step(softmax, x):
        (loss := softmax(x.cos()).sin().sum()).backward()
        return loss, x.grad

    compiled = compile(lambda x: step(function, x))
    for _ in range(2):
        assert_close(compiled(doubles(2, 3)), step(lambda x: x.softmax(0), doubles(2, 3)))
    transform, x = TRANSFORMS["vmap of grad"], doubles(2, 3).detach()
    assert_close(compile(function)(x), x.softmax(0))
    assert_close(compile(transform(function))(x), transform(lambda x: x.softmax(0))(x))


@pytest.mark.parametrize("op", ["MakeLoss", "make_loss"])
def test_a_loss_layer_has_a_true_forward_mode_and_no_reverse_mode(remote, op):
    assert_close(func.jacfwd(remote(op))(torch.ones(2)), torch.eye(2))
    with pytest.raises(opserve.InvalidInput, match=r"loss layer.*strip_training"):
        func.jacrev(remote(op))(torch.ones(2))
    assert not func.jacrev(remote("BlockGrad"))(torch.ones(2)).any()


@pytest.mark.parametrize(
    ("op", "kwargs"),
    [("SoftmaxOutput", {"out_grad": True}), ("LinearRegressionOutput", {}), ("softmax_loss", {})],
)
def test_a_loss_layer_with_a_label_is_refused_alone_and_in_a_graph(client, op, kwargs):
    graph, label = opserve.Graph(), torch.zeros(1, 2) if "Linear" in op else torch.zeros(1)
    graph.outputs = [graph.add("tanh", graph.add(op, graph.input("x"), graph.input("label"), **kwargs))]
    alone, stored = as_function(client.op(op, **kwargs)), as_function(client.put_graph("headed", graph))
    for function in lambda x: alone(x, label), lambda x: stored(x=x, label=label):
        with pytest.raises(opserve.InvalidInput, match="loss layer"):
            function(torch.zeros(1, 2, requires_grad=True)).sum().backward()


def test_the_client_knows_every_built_in_that_takes_a_label():
    labelled = {name for name, op in registry.builtins.items() if getattr(op, "options", {}).get("labels")}
    assert labelled and labelled <= LOSS_LAYERS <= registry.builtins.keys()
