import itertools
import subprocess
import sys
from functools import partial

import pytest

import opserve
from opserve.operators.registry import registry
from opserve_client.calls import LOSS_LAYERS
from tests.graphs import floats, network
from tests.servers import ROOT
from tests.tools.remotes import Remotes, computing

torch = pytest.importorskip("torch")
pytest.importorskip("torch.utils.checkpoint")
as_function = pytest.importorskip("opserve_client.torch").as_function
func, forward_ad = torch.func, torch.autograd.forward_ad
assert_close = torch.testing.assert_close


def doubles(*shape):
    return torch.tensor(floats(*shape), dtype=torch.float64, requires_grad=True)


def gradcheck(function, inputs):
    first = torch.autograd.gradcheck(function, inputs, check_forward_ad=True)
    return first and torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)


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


def test_it_keeps_the_seed(client):
    x = torch.ones(50, requires_grad=True)
    y = as_function(client.op("Dropout"), is_train=True)(x)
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
def test_second_derivatives_by_repeated_backward(remote, op):
    x, direction, functional = doubles(2), torch.tensor([1.0, -3.0]).double(), torch.autograd.functional

    def derivatives(f):
        def loss(x):
            return f(2 * x).sin().sum()

        return (
            functional.jvp(f, x, direction),
            functional.hessian(loss, x),
            functional.hvp(loss, x, direction),
        )

    assert_close(derivatives(remote(op)), derivatives(getattr(torch, op)))


def test_second_derivatives_of_dual_tensors(remote):
    def derivatives(f):
        with forward_ad.dual_level():
            y = f(forward_ad.make_dual(x := doubles(2), torch.ones(2).double())).sum()
            (over_reverse,) = torch.autograd.grad(y, x, create_graph=True)
            slope, over_reverse = (forward_ad.unpack_dual(z).tangent for z in (y, over_reverse))
        return over_reverse, torch.autograd.grad(slope, x)

    assert_close(derivatives(remote("exp")), derivatives(torch.exp))


MODES = func.jacrev, func.jacfwd


def test_a_third_derivative_is_an_error_and_never_zeros(remote):
    function, x = remote("exp"), doubles(1)
    for outer, middle, inner in itertools.product(MODES, repeat=3):
        with pytest.raises(RuntimeError, match="no third"):
            outer(middle(inner(lambda x: function(x) + x**3)))(x.detach())
    y = function(x) + x**3
    for _ in range(2):
        (y,) = torch.autograd.grad(y, x, create_graph=True)
    with pytest.raises(RuntimeError, match="no third"):
        y.backward()


def test_a_backward_that_cannot_be_traced_has_no_derivative(remote):
    function, x = remote("opaque_cube"), doubles(2).detach()
    assert_close(func.vmap(func.grad(function))(x), 3 * x**2)
    for outer, inner in itertools.product(MODES, repeat=2):
        with pytest.raises(opserve.InvalidInput, match=r"opaque_cube.*can't be traced"):
            outer(inner(function))(x)


def test_a_second_derivative_is_linear_in_a_direction_that_varies(remote):
    def by_direction(f):
        def second(direction):
            return func.jvp(lambda x: func.jvp(f, (x,), (x * direction,))[1], (x,), (direction,))[1]

        return [mode(second)(x + 1) for mode in MODES]

    x = doubles(2).detach()
    assert_close(by_direction(remote("exp")), by_direction(torch.exp))


TRANSFORMS = {
    "grad": lambda f: func.grad(lambda x: f(x).sin().sum()),
    "jacrev": func.jacrev,
    "jacfwd": func.jacfwd,
    "vmap": lambda f: func.vmap(f, in_dims=1),
    "vmap of grad": lambda f: func.vmap(TRANSFORMS["grad"](f)),
    "vmap of jacfwd": lambda f: func.vmap(func.jacfwd(f)),
    "grad of vmap": lambda f: TRANSFORMS["grad"](func.vmap(f)),
    "jacfwd of vmap": lambda f: func.jacfwd(func.vmap(f)),
    "vmap of vmap": lambda f: lambda x: func.vmap(func.vmap(f, 1, 1), 2)(torch.stack([x, x * x], 1)),
    "hessian": func.hessian,
    "jacrev of jacrev": lambda f: func.jacrev(func.jacrev(f)),
    "jacrev of jacfwd": lambda f: func.jacrev(func.jacfwd(f)),
    "jacfwd of jacfwd": lambda f: func.jacfwd(func.jacfwd(lambda x: f(x * x))),
    "vmap of hessian": lambda f: func.vmap(func.hessian(lambda x: f(x).sin().sum())),
    "hessian of vmap": lambda f: func.hessian(lambda x: func.vmap(f)(x).sin().sum()),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_transforms_of_an_operator_that_mixes_rows(remote, transform):
    x = doubles(2, 3).detach()
    assert_close(transform(remote("softmax", {"axis": 0}))(x), transform(lambda x: x.softmax(0))(x))


@pytest.mark.parametrize(
    ("transform", "requests"),
    [
        ("vmap", "forward"),
        ("vmap of vmap", "forward"),
        ("jacrev", "forward backward"),
        ("jacfwd", "forward jvp"),
        ("vmap of grad", "forward backward"),
        ("grad of vmap", "forward backward"),
        ("hessian", "forward jvp backward hvp"),
    ],
)
@pytest.mark.parametrize("op", ["exp", "Dropout"])
def test_rows_share_a_request(client, remote, op, transform, requests, monkeypatch):
    monkeypatch.setattr(func, "vmap", partial(func.vmap, randomness="different"))
    function = TRANSFORMS[transform](remote(op, is_train=True, seed=1))
    with computing(client) as sent:
        function(doubles(3, 4).detach())
    assert sent == requests.split()


def test_a_shared_weight(client):
    def derivatives(dense):
        def loss(x, w):
            return dense(x, w).sum()

        def by_example(f):
            return func.vmap(func.vmap(f, (0, None)), (0, None))

        def crossed(x, w):
            return (
                func.vmap(func.vmap(loss, (0, None)), (None, 1))(x[0], torch.stack([w, w * w], 1)).sin().sum()
            )

        x, w = doubles(2, 2, 1, 3), doubles(2, 3)
        (plain,) = torch.autograd.grad(by_example(dense)(x, w).sum(), w)
        return by_example(func.grad(loss, (0, 1)))(x, w), func.hessian(crossed, (0, 1))(x, w), plain

    ours = as_function(client.op("soft_dense", units=2))
    assert_close(derivatives(ours), derivatives(lambda x, w: (x @ w.T).tanh()))


@pytest.mark.parametrize("rows", [0, 1])
def test_no_rows_or_one(remote, rows):
    function, x = remote("exp"), torch.ones(rows, 2)
    assert_close(func.vmap(function)(x), x.exp())
    assert_close(func.jvp(func.vmap(function), (x,), (x,))[1], x.exp())
    assert_close(func.vmap(func.grad(lambda x: function(x).sum()))(x), x.exp())


def test_rows_go_to_the_right_input_of_a_new_version(client):
    function = func.vmap(as_function(client.op("reordered")), (0, None))
    for arguments, want in (["a", "b"], [1, 2]), (["b", "a"], [-1, -2]):
        client.define_op("reordered", arguments, "a - b")
        assert function(torch.tensor([2.0, 3.0]), torch.tensor(1.0)).tolist() == want
    client.delete_op("reordered")


def test_auxiliary_states_may_have_rows_and_have_no_gradient(client):
    norm = as_function(client.op("BatchNorm", fix_gamma=False, eps=0.25))
    x, mean, one = doubles(3, 2, 2), doubles(3, 2), torch.ones(2).double()
    y = func.vmap(norm, (0, None, None, 0, None))(x, one, 0 * one, mean, 3.75 * one)
    assert_close(y, (x - mean[:, None]) / 2)
    y.sum().backward()
    assert mean.grad is None and (x.grad == 0.5).all()


def test_inputs_and_outputs_that_have_no_gradient(client):
    x = torch.tensor([3.0, 1.0, 2.0])
    take, indices = as_function(client.op("take")), torch.tensor([2, 2])
    times = as_function(client.op("words_times"))
    top = as_function(client.op("topk", k=1, ret_typ="both", dtype="int64"))
    for jacobian in func.jacrev, func.jacfwd:
        assert jacobian(take)(x, indices).tolist() == [[0, 0, 1]] * 2
        assert jacobian(lambda x: times(["a b", "c", ""], x))(x).diag().tolist() == [2, 1, 0]
        assert jacobian(lambda x: top(x)[0] * (1 + top(x)[1]))(x).tolist() == [[1, 0, 0]]
        assert not jacobian(take, 1)(x, indices.float()).any()
        assert jacobian(jacobian(lambda x: top(x)[0] ** 2))(x).flatten().tolist() == [2] + [0] * 8
    head = as_function(client.op("SoftmaxOutput"))
    assert_close(head(x[None], None), x.softmax(0)[None])


def test_an_input_that_backward_does_not_read_may_be_changed_in_place(client):
    def second(exp):
        y = (x := doubles(2)) + 1
        y += exp(y)
        y = func.vmap(lambda row: row.add_(exp(row)))(-y)
        return torch.autograd.grad(torch.autograd.grad(y.sum(), x, create_graph=True)[0].sum(), x)

    assert_close(second(as_function(client.op("exp"))), second(torch.exp))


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


@pytest.mark.parametrize("outer", ["same", "different"])
@pytest.mark.parametrize("inner", ["same", "different"])
def test_the_draws_of_nested_rows_reach_their_second_derivatives(remote, outer, inner):
    def derivatives(x):
        def slope(x):
            return func.grad(lambda x: ((y := drop(x)).square().sum() / 2, y), has_aux=True)(x)

        return func.jacrev(slope, has_aux=True)(x)

    drop = remote("Dropout", is_train=True)
    hessian, y = func.vmap(func.vmap(derivatives, randomness=inner), randomness=outer)(torch.ones(2, 2, 40))
    assert torch.equal(hessian, torch.diag_embed(y * y))
    assert (torch.equal(*y), torch.equal(*y[0])) == (outer == "same", inner == "same")


def test_a_jacobian_and_rows_that_draw_the_same_are_those_of_a_plain_call(remote):
    drop, x = remote("Dropout", is_train=True, seed=5), torch.ones(40)
    assert torch.equal(func.vmap(drop)(x.expand(2, 40)), drop(x).expand(2, 40))
    for jacobian in MODES:
        assert torch.equal(jacobian(drop)(x), drop(x).diag())


def test_backward_never_reaches_another_version(remote):
    function = remote.roll_out("2 * x")
    y = function(doubles(1))
    remote.roll_out("3 * x")
    with pytest.raises(opserve.DigestMismatch):
        y.backward()
    (slope,) = torch.autograd.grad(function(x := doubles(1)), x, create_graph=True)
    remote.roll_out("3 * x + 0")
    with pytest.raises(opserve.DigestMismatch):
        slope.backward()
    assert func.jacrev(function)(doubles(1)).item() == 3


def test_what_cannot_be_sent_or_returned(client, remote):
    with pytest.raises(opserve.InvalidInput, match=r"input \S+ is bfloat16.*convert it to float32"):
        remote("exp")(torch.ones(2, dtype=torch.bfloat16))
    with pytest.raises(opserve.InvalidInput, match=r"exp.*got 2"):
        func.vmap(as_function(client.op("exp")))(torch.ones(2), torch.ones(2))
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


def test_a_loss_layer_inside_a_traced_operator_is_refused(remote):
    with pytest.raises(opserve.InvalidInput, match="is a loss layer"):
        remote("doubled_head")(torch.ones(2, requires_grad=True)).sum().backward()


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
