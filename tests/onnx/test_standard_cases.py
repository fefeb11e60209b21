"""The operator tests that the onnx package generates. Each is right, or is refused and listed."""

import copy
import functools
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator

import opserve
from opserve.base.arrays import DTYPES
from opserve.graph.runner import run_graph
from tests.onnx.models import needing, runtimes, saved

pytestmark = pytest.mark.filterwarnings("ignore")  # the cases' own arithmetic overflows on purpose

REFUSED = set(Path(__file__).with_name("refused_cases.txt").read_text().split())
RANDOM = re.compile("bernoulli|random(uniform|normal)|training_dropout(?!_zero_ratio)")
# ONNX Runtime doesn't give these cases' own answers, or they use a value that earlier sets don't define.
RUNTIME_DIFFERS = re.compile(
    "averagepool_.d_dilations_(same|large)|mvn_zero|scatter.*_mean|onehot_(negative|out_of_range)_ind"
)


@functools.cache
def all_cases():
    """Those with one right answer."""
    return [case for case in collect_testcases() if not RANDOM.search(case.name)]


def is_for_us(case):
    """Of the standard domain, and with inputs and outputs that the wire can carry."""
    tensors = [x for inputs, outputs in case.data_sets for x in (*inputs, *outputs)]
    are_plain = all(isinstance(x, np.ndarray | np.generic) and x.dtype.name in DTYPES for x in tensors)
    return are_plain and not any(x.domain for x in case.model.graph.node)


def loaded(model, folder):
    onnx.save(model, folder / "case.onnx")
    return opserve.load(folder / "case.onnx")


def is_valid(model):
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return False
    return True


def named(case, inputs):
    return {info.name: np.asarray(x) for info, x in zip(case.model.graph.input, inputs, strict=False)}


def assert_close(case, results, outputs):
    for got, want in zip(results, map(np.asarray, outputs), strict=True):
        if want.dtype.kind not in "fc":
            np.testing.assert_array_equal(got, want, strict=True)
            continue
        precision = 2e-3 if want.dtype == "float16" else 1e-5
        scale = float(np.abs(want[np.isfinite(want)]).max(initial=1))
        np.testing.assert_allclose(got, want, max(case.rtol, precision), precision * scale, strict=True)


def failures(check, cases):
    found = {}
    for case in cases:
        try:
            check(case)
        except Exception as error:
            found[case.name] = error
    return found


def interpreted(graph, folder):
    return functools.partial(run_graph, graph)


def compiled(graph, folder):
    model = opserve.compile(graph, threads=1)
    return lambda inputs: model.run(inputs).values()


def exported(graph, folder):
    opserve.save(graph, folder / "saved.onnx")
    return interpreted(opserve.load(folder / "saved.onnx"), folder)


@pytest.mark.parametrize(
    "way",
    [
        pytest.param(interpreted, marks=pytest.mark.slow),
        pytest.param(compiled, marks=pytest.mark.sweep),
        pytest.param(exported, marks=pytest.mark.sweep),
    ],
)
def test_onnxs_own_cases(tmp_path, way):
    def check(case):
        run = way(loaded(case.model, tmp_path), tmp_path)
        for inputs, outputs in case.data_sets:
            assert_close(case, run(named(case, inputs)), outputs)

    cases = [*filter(is_for_us, all_cases())]
    failed = failures(check, cases)
    wrong = {
        name: x for name, x in failed.items() if not isinstance(x, opserve.MissingOp | opserve.InvalidGraph)
    }
    assert len(cases) > 1800 and not wrong
    assert failed.keys() == REFUSED & {case.name for case in cases}


@pytest.mark.slow
@pytest.mark.parametrize("way", [compiled, exported])
def test_the_cases_with_strings_or_of_the_ml_domain(tmp_path, way):
    def is_string(x):
        return isinstance(x, np.ndarray) and x.dtype.kind in "OU"

    def check(case):
        inputs, outputs = ([x.astype("T") if is_string(x) else x for x in side] for side in case.data_sets[0])
        assert_close(case, way(loaded(case.model, tmp_path), tmp_path)(named(case, inputs)), outputs)

    cases = [x for x in all_cases() if "ai_onnx_ml" in x.name or any(map(is_string, x.data_sets[0][0]))]
    assert len(cases) >= 30 and not failures(check, cases)


@pytest.mark.sweep
def test_the_cases_compiled_with_constant_weights(tmp_path):
    """As in real models, only the first input is given. Kernels and folding then take over more."""

    def check(case):
        model, (inputs, outputs) = copy.deepcopy(case.model), case.data_sets[0]
        first, *others = named(case, inputs).items()
        model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in others)
        del model.graph.input[1:]
        assert_close(case, compiled(loaded(model, tmp_path), tmp_path)(dict([first])), outputs)

    cases = [x for x in all_cases() if is_for_us(x) and len(x.model.graph.input) > 1]
    assert len(cases) > 1000 and not failures(check, cases)


@pytest.mark.sweep
def test_every_case_is_exported_validly_whatever_its_types(tmp_path):
    """Those that we can't run must give in ONNX's reference what they gave before."""
    compared = []

    def reference(model, case):
        inputs = (
            onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x
            for x in case.data_sets[0][0]
        )
        feed = {info.name: x for info, x in zip(case.model.graph.input, inputs, strict=False)}
        with np.printoptions(threshold=10**6):
            return repr(ReferenceEvaluator(model).run(None, feed)[: len(case.model.graph.output)])

    def check(case):
        graph = loaded(case.model, tmp_path)
        again = onnx.load(saved(graph, tmp_path))
        assert [x.name for x in again.graph.input] == [x.name for x in case.model.graph.input]
        latest = onnx.load(saved(needing(graph, 29), tmp_path))
        if not is_for_us(case) and not failures(lambda case: reference(case.model, case), [case]):
            assert reference(again, case) == reference(latest, case) == reference(case.model, case)
            compared.append(case)

    assert not failures(check, [case for case in all_cases() if is_valid(case.model)])
    assert len(compared) > 250


def in_earlier_versions(case):
    """A case of one node, in each operator set that changed its operator and in which it is still valid."""
    (node,), (own, *_) = case.model.graph.node, case.model.opset_import
    versions = {
        onnx.defs.get_schema(node.op_type, x).since_version
        for x in range(7, own.version)
        if onnx.defs.has(node.op_type, x)
    }
    for version in sorted(max(x, 7) for x in versions):
        model = copy.deepcopy(case.model)
        model.opset_import[0].version, model.ir_version = version, 10
        if is_valid(model):
            yield type(case)(**vars(case) | {"name": f"{case.name} in {version}", "model": model})


@pytest.mark.sweep
def test_the_cases_in_earlier_operator_sets(tmp_path):
    """They are read as ONNX Runtime reads them, and mean the same when their export needs a later set."""
    compared = []

    def check(case):
        graph, inputs = loaded(case.model, tmp_path), named(case, case.data_sets[0][0])
        ours = run_graph(graph, inputs)
        for opset in 18, 29:
            assert_close(
                case, run_graph(opserve.load(saved(needing(graph, opset), tmp_path)), inputs)[:-1], ours
            )
        if not RUNTIME_DIFFERS.search(case.name) and not failures(
            lambda _: runtimes(tmp_path / "case.onnx", inputs), [case]
        ):
            assert_close(case, ours, runtimes(tmp_path / "case.onnx", inputs))
            compared.append(case)

    single = [
        x for x in all_cases() if is_for_us(x) and len(x.model.graph.node) == 1 and x.name not in REFUSED
    ]
    assert not failures(check, [earlier for case in single for earlier in in_earlier_versions(case)])
    assert len(compared) > 1000
