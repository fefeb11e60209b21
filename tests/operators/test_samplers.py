"""Random operators, by their distributions: here, and as ONNX in ONNX Runtime."""

import numpy as np
import pytest
from scipy import stats

import opserve
from opserve.dialects.onnx.files.writing import write_onnx
from opserve.operators.call import Call
from opserve.operators.registry import registry
from tests.onnx.test_writing_operators import run

COUNT = 20_000
DISTRIBUTIONS = [
    ("uniform", {"low": -1, "high": 3}, stats.uniform(-1, 4)),
    ("normal", {"mu": 2, "sigma": 3}, stats.norm(2, 3)),
    ("exponential", {"lam": 4}, stats.expon(0, 1 / 4)),
    ("gamma", {"alpha": 0.3, "beta": 2}, stats.gamma(0.3, 0, 2)),
    ("gamma", {"alpha": 9, "beta": 0.5}, stats.gamma(9, 0, 0.5)),
    *(("poisson", {"lam": rate}, stats.poisson(rate)) for rate in (0.5, 9.5, 10, 3000)),
    ("negative_binomial", {"k": 3, "p": 0.25}, stats.nbinom(3, 0.25)),
    ("generalized_negative_binomial", {"mu": 6, "alpha": 0.5}, stats.nbinom(2, 0.25)),
    ("generalized_negative_binomial", {"mu": 6, "alpha": 0}, stats.poisson(6)),
]
every_distribution = pytest.mark.parametrize(("name", "parameters", "distribution"), DISTRIBUTIONS)


def drawn(op, *inputs, seed=0, **kwargs):
    outputs = Call(registry.builtins[op], kwargs, input_count=len(inputs)).forward(inputs, seed).outputs
    return outputs[0] if len(outputs) == 1 else outputs


def assert_follows(values, distribution):
    """By the Dvoretzky-Kiefer-Wolfowitz bound, a right sampler fails once in ten billion times."""
    places = distribution.ppf(np.linspace(0.01, 0.99, 50))
    shares = (values.reshape(-1, 1) <= places).mean(0)
    np.testing.assert_allclose(shares, distribution.cdf(places), 0, np.sqrt(12 / values.size))
    assert abs(values.mean() - distribution.mean()) < 7 * distribution.std() / np.sqrt(values.size)


@every_distribution
def test_draws_follow_their_distribution(name, parameters, distribution):
    tensors = [np.full(2, value, "float32") for value in parameters.values()]
    values = drawn(f"sample_{name}", *tensors, shape=(COUNT,))
    assert (values.shape, values.dtype) == ((2, COUNT), "float32")
    assert_follows(values, distribution)
    assert (values != drawn(f"sample_{name}", *tensors, shape=(COUNT,), seed=1)).any()
    if name not in ("uniform", "normal"):
        assert_follows(drawn(f"random_{name}", shape=COUNT, **parameters), distribution)
        assert_follows(drawn(f"_random_{name}_like", values, **parameters), distribution)


@every_distribution
def test_so_do_those_of_onnx_runtime(name, parameters, distribution):
    graph = opserve.Graph()
    graph.outputs = [graph.add(f"sample_{name}", *map(graph.input, parameters))]
    model = write_onnx(graph, dict.fromkeys(parameters, ("N",)), dict.fromkeys(parameters, "float32"))
    (values,) = run(model, {key: np.full(COUNT, value, "float32") for key, value in parameters.items()})
    assert_follows(values, distribution)


def test_each_element_has_its_own_parameters_and_an_impossible_one_gives_nan():
    counts = drawn("sample_poisson", np.float32([0, 1e6, -1, np.nan, 1e30]), shape=3)
    np.testing.assert_allclose(counts.T, [[0, 1e6, np.nan, np.nan, 1e30]] * 3, 0.01)
    assert np.isnan(drawn("sample_gamma", np.float32([-1]), np.float32([1])))


def test_integers_and_outcomes():
    assert_follows(drawn("random_randint", low=-2, high=5, shape=COUNT), stats.randint(-2, 5))
    chances = np.float32([[0, 0.25, 0.75], [0.5, 0.5, 0]])
    outcomes, logs = drawn("sample_multinomial", chances, shape=COUNT, get_prob=True)
    assert_follows(outcomes[0], stats.bernoulli(0.75, 1))
    assert_follows(outcomes[1], stats.bernoulli(0.5))
    np.testing.assert_allclose(np.exp(logs), np.take_along_axis(chances, outcomes, 1), 1e-6)


def test_shuffling_moves_whole_rows():
    rows = np.arange(200).reshape(100, 2)
    shuffled = drawn("shuffle", rows)
    assert (shuffled != rows).any() and sorted(shuffled.tolist()) == rows.tolist()


def test_zipfian_rows_are_distinct_and_favor_small_numbers():
    classes, tries = drawn("_sample_unique_zipfian", range_max=10_000, shape=(3, 200))
    assert [len({*row}) for row in classes] == [200] * 3 and (tries > 200).all()
    assert classes.min() == 0 and classes.max() < 10_000 and np.median(classes) < 1000


def test_random_transforms_of_images():
    image = np.random.default_rng(0).uniform(0, 255, (3, 5, 3)).astype("float32")
    for op, axis in ("_image_random_flip_left_right", 1), ("_image_random_flip_top_bottom", 0):
        results = {drawn(op, image, seed=seed).tobytes() for seed in range(12)}
        assert results == {image.tobytes(), np.flip(image, axis).tobytes()}
    idle = dict.fromkeys(["brightness", "contrast", "saturation", "hue"], 0)
    np.testing.assert_array_equal(drawn("_image_random_color_jitter", image, **idle), image)
    factors = drawn("_image_random_color_jitter", image, **idle | {"brightness": 0.2}) / image
    assert np.ptp(factors) < 1e-6 < abs(factors.mean() - 1) < 0.2
    light = drawn("_image_random_lighting", image, alpha_std=1) - image
    assert np.ptp(light, (0, 1)).max() < 1e-3 < abs(light).min()
