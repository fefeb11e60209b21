"""The operators of ai.onnx.ml but for trees, against ONNX Runtime."""

import itertools

import numpy as np
import onnx
import pytest

import opserve
from opserve.operators.registry import registry
from tests.onnx.models import runtimes, saved
from tests.onnx.nodes import STRING, check_node, one_node
from tests.onnx.test_trees import TRANSFORMS
from tests.tracing.compare import assert_gradients, assert_same

RNG = np.random.default_rng(0)
X = RNG.standard_normal((23, 4)).astype("float32")
WHOLE, WORDS = RNG.integers(-2, 4, (9, 4)), RNG.choice(["Köln", "Oslo", "", "a, b"], (9, 2))
HOLES = np.where(WHOLE == 1, np.nan, WHOLE).astype("float32")


def normal(*shape, scale=0.5):
    return scale * RNG.standard_normal(shape)


def svc(classes, kernel, has_probabilities, **more):
    pairs, counts = classes * (classes - 1) // 2, RNG.integers(1, 4, classes)
    curves = {"prob_a": normal(pairs) - 2, "prob_b": normal(pairs)} if has_probabilities else {}
    return {
        "kernel_type": kernel,
        "kernel_params": [0.3, 0.5, 3.0],
        "vectors_per_class": counts,
        "support_vectors": normal(counts.sum(), 4),
        "coefficients": normal(classes - 1, counts.sum()),
        "rho": normal(pairs, scale=0.1),
        "classlabels_ints": np.arange(classes) * 2 + 1,
        **curves,
        **more,
    }


def linear(count, **more):
    """Its scores are probabilities, as PROBIT needs, and far from 0.5, where its formula cancels."""
    return {"coefficients": normal(count, 4, scale=0.02), "intercepts": np.full(count, 0.2), **more}


KERNELS = ["LINEAR", "POLY", "RBF", "SIGMOID"]
SVR = {
    "n_supports": 3,
    "support_vectors": normal(3, 4),
    "coefficients": normal(3),
    "rho": [0.1],
    "kernel_params": [0.3, 0.5, 2.0],
}
NAMES = ["Oslo", "Köln", "a, b"]
CASES = [
    *(
        ("Scaler", x, {"offset": normal(n), "scale": normal(n)})
        for x in (X, WHOLE, X.astype(float))
        for n in (1, 4)
    ),
    *(
        ("Normalizer", x, {"norm": norm})
        for x in (X, WHOLE * (WHOLE[:, :1] > 0))
        for norm in ("MAX", "L1", "L2")
    ),
    ("Binarizer", X, {"threshold": 0.3}),
    ("Imputer", HOLES, {"imputed_value_floats": normal(4), "replaced_value_float": np.nan}),
    ("Imputer", HOLES, {"imputed_value_floats": [7.0]}),
    ("Imputer", WHOLE, {"imputed_value_int64s": [5, 6, 7, 8], "replaced_value_int64": -1}),
    *(
        ("FeatureVectorizer", [x, x], {"inputdimensions": sizes})
        for x, sizes in ((X, [4, 4]), (WHOLE.astype("int32"), [2, 6]))
    ),
    *(("OneHotEncoder", x, {"cats_int64s": [3, 0, -1, 0]}) for x in (WHOLE, X * 2, WHOLE[:, 0])),
    ("OneHotEncoder", WORDS, {"cats_strings": NAMES}),
    ("OneHotEncoder", WORDS, {"cats_strings": ["", *NAMES], "zeros": 0}),
    *(
        (
            "CategoryMapper",
            x,
            {"cats_strings": [*NAMES, "Oslo"], "cats_int64s": [3, -1, 3, 0], "default_string": "?"},
        )
        for x in (WORDS, WHOLE)
    ),
    *(
        ("LabelEncoder", x, {"version": 1, "classes_strings": NAMES, "default_int64": 9})
        for x in (WORDS, WHOLE)
    ),
    *(
        ("LabelEncoder", x, {"version": version, **keys, **values})
        for version, (x, keys), values in itertools.product(
            (2, 4),
            [
                (WORDS, {"keys_strings": NAMES}),
                (WHOLE, {"keys_int64s": [3, -1, 3]}),
                (HOLES, {"keys_floats": [2.0, np.nan, 0.0]}),
            ],
            [
                {"values_strings": NAMES},
                {"values_int64s": [4, 5, 6]},
                {"values_floats": normal(3), "default_float": np.nan},
            ],
        )
    ),
    (
        "LabelEncoder",
        WORDS,
        {
            "version": 4,
            "keys_tensor": np.array(NAMES),
            "values_tensor": np.int16([4, 5, 6]),
            "default_tensor": np.int16([9]),
        },
    ),
    (
        "LabelEncoder",
        HOLES.astype(float),
        {
            "version": 4,
            "keys_tensor": np.array([2, np.nan]),
            "values_tensor": normal(2),
            "default_tensor": normal(1),
        },
    ),
    *(("LinearRegressor", X, linear(n, targets=n, post_transform=x)) for n in (1, 3) for x in TRANSFORMS),
    ("LinearRegressor", X, {"coefficients": normal(4)}),
    *(("LinearClassifier", X, linear(3, classlabels_strings=NAMES, post_transform=x)) for x in TRANSFORMS),
    *(
        ("LinearClassifier", X, linear(1, intercepts=[0.0], classlabels_ints=[7, 5], post_transform=x))
        for x in TRANSFORMS[:4]
    ),
    ("LinearClassifier", WHOLE, linear(2, classlabels_ints=[0, 1], multi_class=1)),
    *(
        ("SVMRegressor", X, SVR | {"kernel_type": kernel, "one_class": one})
        for kernel in KERNELS
        for one in (0, 1)
    ),
    ("SVMRegressor", X, {"coefficients": normal(4), "rho": [0.5], "kernel_params": [0.0, 0.0, 0.0]}),
    *(("SVMClassifier", X, svc(*form)) for form in itertools.product((2, 4), KERNELS, (False, True))),
    *(("SVMClassifier", X, svc(n, "RBF", False, post_transform=x)) for n in (2, 3) for x in TRANSFORMS[1:4]),
    *(
        (
            "SVMClassifier",
            X,
            {
                "coefficients": x,
                "rho": [0.1],
                "kernel_params": [0.0, 0.0, 0.0],
                "classlabels_strings": NAMES[: len(x)],
            },
        )
        for x in (normal(2, 4), abs(normal(2, 4)), normal(3, 4))
    ),
]


@pytest.mark.parametrize(("op", "x", "attributes"), CASES, ids=[case[0] for case in CASES])
def test_as_onnx_runtime(tmp_path, op, x, attributes):
    inputs = x if isinstance(x, list) else [x]
    check_node(tmp_path, f"ai.onnx.ml::{op}", inputs, 1 + op.endswith("Classifier"), **attributes)


@pytest.mark.parametrize("x", [X, X[0], WORDS, WHOLE.reshape(3, 3, 4)])
def test_extracting_features(tmp_path, x):
    model = check_node(tmp_path, "ai.onnx.ml::ArrayFeatureExtractor", [x, [1, 0, 1]], by_row=False)
    with pytest.raises(opserve.InvalidInput, match="indices"):
        model(x0=x, x1=np.array([-1]))


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("Scaler", {"offset": normal(4), "scale": normal(4)}),
        ("Normalizer", {"norm": "L2"}),
        ("LinearRegressor", linear(2, targets=2, post_transform="PROBIT")),
        (
            "LinearClassifier",
            linear(3, coefficients=normal(3, 4), classlabels_strings=NAMES, post_transform="SOFTMAX"),
        ),
        *(("SVMClassifier", svc(3, kernel, False)) for kernel in KERNELS),
    ],
)
def test_gradients(tmp_path, op, attributes):
    """Against ONNX Runtime's differences. The operators compute in float32, so the step is long."""
    path = one_node(tmp_path, f"ai.onnx.ml::{op}", [X], 1 + op.endswith("Classifier"), **attributes)
    graph, rng = opserve.load(path), np.random.default_rng(1)
    y, backward = opserve.compile(graph).vjp({"x0": X}, outputs=graph.output_names[-1:])
    direction, weights = (rng.standard_normal(x.shape, "float32") for x in (X, y))
    up, down = (runtimes(path, {"x0": X + step * direction})[-1] for step in (0.01, -0.01))
    got, want = (backward(weights)["x0"] * direction).sum(1), (weights * (up - down)).sum(1) / 0.02
    np.testing.assert_allclose(got, want, atol=2e-3 * abs(want).max())


def test_the_gradient_of_coupled_probabilities():
    minimum = registry.builtins["np::simplex_minimum"]
    graph = opserve.Graph()
    graph.outputs = [
        graph.trace(lambda x: minimum(x @ x.mT, tolerance=1e-14), graph.input("x0", (2, 3, 9), "float64"))
    ]
    model = opserve.compile(graph)
    assert_gradients(model, lambda x: model(x0=x), [normal(2, 3, 9)])


@pytest.mark.parametrize(
    ("op", "x", "attributes", "problem"),
    [
        ("Scaler", X, {"scale": [1.0, 2.0]}, "features and of items in scale"),
        ("Scaler", X, {"scale": [1.0], "shift": [1.0]}, "the attribute shift"),
        ("Normalizer", X, {"norm": "L3"}, "this value of norm"),
        ("OneHotEncoder", WORDS, {"cats_strings": NAMES, "zeros": 0}, "category is unknown"),
        ("OneHotEncoder", WORDS, {"cats_int64s": [1]}, "its input is string"),
        ("LabelEncoder", WHOLE, {"keys_int64s": [1, 2], "values_int64s": [1]}, "as many values"),
        ("LinearRegressor", X, {"coefficients": normal(7), "targets": 2}, "coefficients must fill"),
        ("LinearClassifier", X, linear(3, classlabels_ints=[1, 2]), "3 intercept"),
        ("SVMClassifier", X, svc(3, "RBF", False, rho=[0.0]), "rho needs"),
        ("SVMClassifier", X, svc(3, "RBF", False, vectors_per_class=[1, 1]), "vectors_per_class"),
        ("ZipMap", X, {"classlabels_int64s": [1]}, "columns and of labels"),
    ],
)
def test_refusals(tmp_path, op, x, attributes, problem):
    with pytest.raises(opserve.OpserveError, match=problem):
        opserve.compile(opserve.load(one_node(tmp_path, f"ai.onnx.ml::{op}", [x], **attributes)))(x0=x)


PIPELINE = """<ir_version: 10, opset_import: ["": 18, "ai.onnx.ml": 1]>
g (string[N, 1] city, float[N, 1] age) => (string[N] label, seq(map(string, float)) chances) {
    columns = Constant<value_ints = [0]>()  rows = Constant<value_ints = [-1, 2]>()
    names = Gather<axis = 1>(city, columns)
    hot = ai.onnx.ml.OneHotEncoder<cats_strings = ["Köln", "Oslo"]>(names)
    flat = Reshape(hot, rows)
    scaled = ai.onnx.ml.Scaler<offset = [40.0], scale = [0.1]>(age)
    features = Concat<axis = 1>(flat, scaled)
    best, scores = ai.onnx.ml.LinearClassifier<
        coefficients = [1.0, -1.0, 0.5, -1.0, 1.0, -0.5], intercepts = [0.0, 0.0],
        classlabels_strings = ["stays", "leaves"], post_transform = "LOGISTIC">(features)
    label = Identity(best)
    chances = ai.onnx.ml.ZipMap<classlabels_strings = ["stays", "leaves"]>(scores)
}"""
PEOPLE = {"city": np.array([["Oslo"], ["Köln"], ["Rom"]]), "age": np.float32([[30], [35], [50]])}


@pytest.fixture
def pipeline(tmp_path):
    onnx.save(onnx.parser.parse_model(PIPELINE), path := tmp_path / "pipeline.onnx")
    labels, maps = runtimes(path, PEOPLE)
    return path, [labels.astype(STRING), np.float32([[row["stays"], row["leaves"]] for row in maps])]


def test_a_zip_map_is_a_matrix_and_is_saved_as_it_came(pipeline, tmp_path):
    path, want = pipeline
    graph = opserve.apply_pass("optimize", opserve.load(path))
    assert_same(opserve.compile(graph).run(PEOPLE).values(), want)
    assert runtimes(saved(graph, tmp_path), PEOPLE)[1] == runtimes(path, PEOPLE)[1]
    graph.outputs = [graph.outputs[1], graph.trace(lambda chances: chances.max(axis=1), graph.outputs[1])]
    maps, highest = runtimes(saved(graph, tmp_path), PEOPLE)
    assert maps == runtimes(path, PEOPLE)[1]
    assert_same([highest], [want[1].max(1)])


def test_a_pipeline_through_the_servers_doors(server, client, pipeline):
    (path, want), lists = pipeline, {name: x.tolist() for name, x in PEOPLE.items()}
    model = client.put_graph("people", opserve.load(path), batch_size=8)
    assert_same(model.run(PEOPLE).values(), want)
    assert (
        server.post("/v1/graphs/people/forward", inputs=lists).json()["outputs"][0]["data"]
        == want[0].tolist()
    )
    tensors = [
        {"name": name, "datatype": kind, "shape": [3, 1], "data": PEOPLE[name].ravel().tolist()}
        for name, kind in {"city": "BYTES", "age": "FP32"}.items()
    ]
    labels, chances = server.post("/v2/models/people/infer", inputs=tensors).json()["outputs"]
    assert labels["data"] == want[0].tolist()
    assert_same([np.float32(chances["data"]).reshape(chances["shape"])], want[1:])
    client.delete_graph("people")
