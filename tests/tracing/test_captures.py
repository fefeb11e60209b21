"""A traced function sees each change in what it has captured, and its own changes happen once in a call."""

import dataclasses
import enum
import functools
import itertools
import os
import random
import subprocess
import sys
import threading
from array import array
from collections import Counter, OrderedDict, UserDict, defaultdict, deque
from pathlib import Path
from types import MappingProxyType, ModuleType, SimpleNamespace

import numpy as np
import pytest
from scipy import sparse

import opserve
from opserve.composites.traced import why_by_value
from tests.tracing.compare import assert_gradients, traced

X = np.array([0.5, 1.5, 2.5])
LARGE = 6000  # elements, which is past what is compared at each call
GAIN = 2.0
calls = 0


def each(*makers):
    return pytest.mark.parametrize("make", makers, ids=lambda x: x.__name__)


def gained(x):
    return x * GAIN


def setting(holder, name, value=7.0):
    return lambda: setattr(holder, name, value)


def storing(holder, key, value=7.0):
    return lambda: holder.__setitem__(key, value)


# Each of these gives a function, and something that changes its result.


def a_helpers_global():
    return lambda x: gained(x) + 1, storing(globals(), "GAIN", GAIN + 1)


def a_closure():
    gain = 2.0

    def change():
        nonlocal gain
        gain = 7.0

    return lambda x: x * gain, change


def the_sign_of_zero():
    held = [0.0]
    return lambda x: np.copysign(x, held[0]), storing(held, 0, -0.0)


def a_nested_item():
    settings = {"layers": [{"gain": 2.0}]}
    return lambda x: x * settings["layers"][0]["gain"], storing(settings["layers"][0], "gain")


def a_longer_list():
    terms = [1.0]
    return lambda x: x * sum(terms), lambda: terms.append(2.0)


def an_attribute():
    settings = SimpleNamespace(gain=2.0)
    return lambda x: x * settings.gain, setting(settings, "gain")


def an_attribute_of_a_librarys_object():
    settings = UserDict(gain=2.0)
    return lambda x: x * settings["gain"], storing(settings, "gain")


def an_attribute_of_a_dict():
    class Settings(dict):
        pass

    (settings := Settings()).gain = 2.0
    return lambda x: x * settings.gain, setting(settings, "gain")


def a_read_only_view_of_a_dict():
    view = MappingProxyType(settings := {"gain": 2.0})
    return lambda x: x * view["gain"], storing(settings, "gain")


def a_threads_own_setting():
    (local := threading.local()).gain = 2.0
    return lambda x: x * local.gain, setting(local, "gain")


def a_buffer():
    gains = array("d", [2.0])
    return lambda x: x * gains[0], storing(gains, 0)


def a_slot():
    @dataclasses.dataclass(slots=True)
    class Settings:
        gain: float

    settings = Settings(2.0)
    return lambda x: x * settings.gain, setting(settings, "gain")


def a_private_slot():
    class Amplifier:
        __slots__ = "__gain"

        def turn_to(self, gain=7.0):
            self.__gain = gain

        def __call__(self, x):
            return x * self.__gain

    (amplifier := Amplifier()).turn_to(2.0)
    return lambda x: amplifier(x), amplifier.turn_to


def a_base_classs_attribute():
    class Base:
        gain = 2.0

    class Model(Base):
        def apply(self, x):
            return x * self.gain

    model = Model()
    return lambda x: model.apply(x), setting(Base, "gain")


def a_class_attribute_that_hides_its_bases():
    class Base:
        gain = 2.0

    class Model(Base):
        pass

    return lambda x: x * Model.gain, setting(Model, "gain")


def a_functions_attribute():
    def helper(x):
        return x * getattr(helper, "gain", 2.0)

    return lambda x: helper(x), setting(helper, "gain")


def a_default():
    def helper(x, gain=2.0):
        return x * gain

    return lambda x: helper(x), setting(helper, "__defaults__", (7.0,))


def reloaded_code():
    def helper(x):
        return x * 2

    return lambda x: helper(x), setting(helper, "__code__", (lambda x: x * 7).__code__)


def an_enums_member():
    Unit = enum.Enum("Unit", {"metre": 1.0, "foot": 0.3048})
    chosen = [Unit.metre]
    return lambda x: x * chosen[0].value, storing(chosen, 0, Unit.foot)


def a_module(**settings):
    module = ModuleType("settings")
    vars(module).update(settings, __file__="settings.py")
    return module


def a_modules_setting():
    package = a_module(inner=a_module(gain=2.0))
    return lambda x: x * package.inner.gain, setting(package.inner, "gain")


def a_module_that_an_object_holds():
    model = SimpleNamespace(settings=a_module(gain=2.0))
    return lambda x: x * model.settings.gain, setting(model.settings, "gain")


def a_module_that_a_helper_is_given():
    module = a_module(gain=2.0)

    def helper(x, settings):
        return x * settings.gain

    return lambda x: helper(x, module), setting(module, "gain")


def a_modules_setting_by_name():
    module = a_module(gain=2.0)
    return lambda x: x * getattr(module, "gain", 1.0), setting(module, "gain")


def a_module_imported_inside():
    def function(x):
        from captured_settings import gain

        return x * gain

    sys.modules["captured_settings"] = module = a_module(gain=2.0)
    return function, setting(module, "gain")


def the_environment():
    os.environ["TEST_GAIN"] = "2"
    return lambda x: x * float(os.environ["TEST_GAIN"]), storing(os.environ, "TEST_GAIN", "7")


def a_bound_method_of_a_dict():
    lookup = (settings := {"gain": 2.0}).get
    return lambda x: x * lookup("gain"), storing(settings, "gain")


def a_vectorized_closure():
    gains = [2.0]
    scale = np.vectorize(lambda k: k * gains[0])
    return lambda x: x * scale(np.arange(3.0)), storing(gains, 0)


def a_cached_helper_that_is_cleared():
    gains = [2.0]
    gain = functools.cache(lambda: gains[0])
    return lambda x: x * gain(), lambda: (storing(gains, 0)(), gain.cache_clear())


def a_polynomial():
    polynomial = np.poly1d([1.0, 2.0])
    return lambda x: x * polynomial(3.0), storing(polynomial.coeffs, 0)


def a_sparse_matrix():
    matrix = sparse.csr_array(np.eye(3))
    return lambda x: x * matrix.diagonal(), storing(matrix.data, 1)


def an_array_of_objects():
    table = np.array([{"gain": 2.0}])
    return lambda x: x * table[0]["gain"], storing(table[0], "gain")


def a_large_table_of_records():
    table = np.ones(LARGE, [("mass", float), ("charge", float)])
    return lambda x: x * table["mass"].sum(), storing(table["mass"], 17)


def a_large_masked_array():
    table = np.ma.ones(LARGE)
    return lambda x: x * float(table.sum()), storing(table, 17, np.ma.masked)


def a_long_list():
    table = [1.0] * 30_000
    return lambda x: x * table[17], storing(table, 17)


@each(
    a_helpers_global, a_closure, the_sign_of_zero, a_nested_item, a_longer_list, an_attribute,
    an_attribute_of_a_librarys_object, an_attribute_of_a_dict, a_read_only_view_of_a_dict,
    a_threads_own_setting, a_buffer, a_slot, a_private_slot, a_base_classs_attribute,
    a_class_attribute_that_hides_its_bases, a_functions_attribute, a_default, reloaded_code, an_enums_member,
    a_modules_setting, a_module_that_an_object_holds, a_module_that_a_helper_is_given,
    a_modules_setting_by_name, a_module_imported_inside, the_environment, a_bound_method_of_a_dict,
    a_vectorized_closure, a_cached_helper_that_is_cleared, a_polynomial, a_sparse_matrix, an_array_of_objects,
    a_large_table_of_records, a_large_masked_array, a_long_list,
)  # fmt: skip
def test_a_change_is_seen(make):
    assert_follows(*make())


def assert_follows(function, change):
    model, before = opserve.compile(traced(function), threads=1), function(X)
    np.testing.assert_allclose(model(x0=X), before)
    assert_gradients(model, function, [X])
    change()
    assert not np.allclose(function(X), before)
    np.testing.assert_allclose(model(x0=X), function(X))
    assert_gradients(model, function, [X])


def why(function):
    return why_by_value(traced(function).outputs[0].node.bind(), [X])


@each(a_helpers_global, a_nested_item, a_slot, a_base_classs_attribute, an_enums_member, a_modules_setting)
def test_settings_dont_keep_it_from_being_compiled(make):
    assert why(make()[0]) == ""


READERS = {
    "directly": lambda held: held["table"].sum(),
    "through a view": lambda held: held["table"][10:20].max(),
    "as a number": lambda held: float(held["table"][17]),
    "in a branch": lambda held: 3.0 if held["table"][17] > 5 else 1.0,
    "in a loop over a dict": lambda held: sum(x.sum() for x in held.values()),
    "by a builtin": lambda held: sum(held.values())[17],
    "by a library": lambda held: np.concatenate(list(held.values())).sum(),
    "by map": lambda held: max(map(np.sum, held.values())),
    "by a method that was bound": lambda held: held.get("table").sum(),
}


@pytest.mark.parametrize("size", [20, LARGE])
@pytest.mark.parametrize("way", READERS)
def test_a_write_into_a_captured_array_is_seen(way, size):
    held, read = {"table": np.ones(size)}, READERS[way]
    assert_follows(lambda x: x * read(held), storing(held["table"], 17))


@pytest.mark.parametrize("size", [20, LARGE])
def test_another_array_in_its_place_is_seen(size):
    held = [np.ones(size)]
    assert_follows(lambda x: x * held[0].sum(), storing(held, 0, np.ones(size + 1, "float32")))


def test_a_write_into_the_base_of_a_captured_view_is_seen():
    view = (base := np.ones((LARGE, 2)))[:, 1]
    assert_follows(lambda x: x * view.sum(), storing(base, 17))


def test_a_write_into_a_mapped_file_is_seen(tmp_path):
    table = np.memmap(tmp_path / "table", float, "w+", shape=LARGE)
    assert_follows(lambda x: x * table[16:19], storing(table, 17))


def test_a_large_array_is_read_without_tracing_again():
    table = np.ones(LARGE)
    graph = traced(lambda x: x * table.sum())
    model, operator = opserve.compile(graph), graph.outputs[0].node.bind().own
    model(x0=X)
    generation = operator.generation()
    table += 1
    np.testing.assert_array_equal(model(x0=X), X * 2 * LARGE)
    assert operator.generation() == generation


def test_a_result_keeps_the_values_that_a_captured_array_had():
    table = np.ones(LARGE)
    for function in (lambda x: table), (lambda x: table if x[0] > 0 else -table):
        table[:] = 1
        result = opserve.compile(traced(function))(x0=X)
        table[:] = 2
        assert result[0] == 1


def test_a_backward_belongs_to_the_captured_values_of_its_forward():
    table = np.ones(LARGE)
    _, backward = opserve.compile(traced(lambda x: x * table[:3])).vjp(x0=X)
    table[:] = 5
    np.testing.assert_array_equal(backward(np.ones(3))["x0"], 1)


def test_a_constant_is_folded():
    table = opserve.constant(np.ones(LARGE))

    def function(x):
        return x * 2 if table.sum() > 0 else x

    assert why(function) == ""
    np.testing.assert_array_equal(opserve.compile(traced(function))(x0=X), 2 * X)


def test_a_setting_that_changes_at_each_call_is_not_compiled_each_time():
    gains = [0.0]
    graph = traced(lambda x: x * gains[0])
    model = opserve.compile(graph)
    for gains[0] in range(30):
        np.testing.assert_array_equal(model(x0=X), X * gains[0])
    assert "changes from call to call" in why_by_value(graph.outputs[0].node.bind(), [X])


# Each of these gives a function whose result depends on its earlier calls.


def a_global_counter():
    def function(x):
        global calls
        calls += 1
        return x * calls

    globals()["calls"] = 0
    return function


def an_iterator():
    count = itertools.count(1)
    return lambda x: x * next(count)


def an_iterator_in_a_loop():
    stream = iter(range(1, 100))
    return lambda x: x * sum(k for _, k in zip(range(2), stream, strict=False))


def a_bound_next():
    following = itertools.count(1).__next__
    return lambda x: x * following()


def a_history():
    history = []

    def function(x):
        history.append(x.sum())
        return x * len(history) + history[0]

    return function


def a_list_that_is_added_to():
    held = []

    def function(x):
        history = held
        history += [1]
        return x * len(history)

    return function


def a_mutable_default():
    def helper(x, counts=Counter()):  # noqa: B006
        counts.update(["call"])
        return x * counts["call"]

    return lambda x: helper(x)


def a_running_mean():
    class Smoother:
        def __call__(self, x):
            self.mean = 0.5 * getattr(self, "mean", 0.0) + 0.5 * x
            return self.mean

    smoother = Smoother()
    return lambda x: smoother(x)


def a_state_in_a_slot():
    @dataclasses.dataclass(slots=True)
    class Filter:
        level: float = 0.0

    state = Filter()

    def function(x):
        state.level += x.sum()
        return x * state.level

    return function


def a_state_in_a_class():
    class Filter:
        level = 0.0

    def function(x):
        Filter.level += x.sum()
        return x * Filter.level

    return function


def a_state_in_a_new_object():
    held = deque([SimpleNamespace(last=np.zeros(3))], maxlen=1)

    def function(x):
        last = held[0].last
        held.append(SimpleNamespace(last=2 * x))
        return x + last

    return function


def an_accumulator(size=3):
    total = np.zeros(size)

    def function(x):
        total[:3] += x
        return total[:3] * x

    return function


def a_large_accumulator():
    return an_accumulator(LARGE)


def two_views_of_a_buffer():
    head = (buffer := np.zeros(6))[:3]

    def function(x):
        head[:] += x
        return buffer[:3] * x

    return function


def a_cache_that_fills():
    cache = defaultdict(OrderedDict)

    def function(x):
        if len(x) not in cache["ramps"]:
            cache["ramps"][len(x)] = np.arange(len(x)) + 1.0
        return x * cache["ramps"][len(x)]

    return function


def a_cached_helper():
    ramp = functools.cache(lambda n: np.arange(n) + 1.0)
    return lambda x: x * ramp(len(x))


def a_cached_helper_that_calls_back():
    def function(x):
        return x * cache.get(len(x))

    class Cache:
        @functools.cached_property
        def ramp(self):
            return np.arange(9.0)

        def get(self, n):
            return self.ramp[:n]

    cache = Cache()
    return function


def numpys_generator():
    rng = np.random.default_rng(0)
    return lambda x: x * rng.random(3)


def pythons_generator():
    rng = random.Random(0)
    return lambda x: x * rng.gauss(1, 1)


def a_generator_that_scipy_uses():
    from scipy import stats

    noise = stats.norm()
    noise.random_state = np.random.default_rng(0)
    return lambda x: x * noise.rvs(3)


def a_generator_of_each_call():
    return lambda x: x * np.random.default_rng(3).random(3)


@pytest.mark.parametrize("first", [0, 1], ids=["called first", "differentiated first"])
@each(
    a_global_counter, an_iterator, an_iterator_in_a_loop, a_bound_next, a_history, a_list_that_is_added_to,
    a_mutable_default, a_running_mean, a_state_in_a_slot, a_state_in_a_class, a_state_in_a_new_object,
    an_accumulator, a_large_accumulator, a_cache_that_fills, a_cached_helper,
    a_cached_helper_that_calls_back, numpys_generator, pythons_generator, a_generator_that_scipy_uses,
    a_generator_of_each_call,
)  # fmt: skip
def test_a_call_or_a_grad_has_its_effects_once(make, first):
    plain = make()
    want = [np.array(plain(X + turn)) for turn in range(4)]
    model = opserve.compile(opserve.get_op(traced(make()).outputs[0].node.bind().operator.name))
    for turn in range(4):
        got = model.grad(X + turn, out_grads=[X])[0] if (turn + first) % 2 else model(X + turn)
        np.testing.assert_allclose(got, want[turn], err_msg=f"call {turn}")


def test_a_write_into_a_captured_view_is_seen_through_its_base():
    model = opserve.compile(traced(two_views_of_a_buffer()))
    for count in 1, 2:
        np.testing.assert_allclose(model.vjp(x0=X)[0], count * X * X)


@each(numpys_generator, pythons_generator, a_generator_that_scipy_uses, an_iterator)
def test_the_gradient_belongs_to_its_forwards_draws(make):
    result, backward = opserve.compile(traced(make())).vjp(x0=X)
    np.testing.assert_allclose(backward(np.ones(3))["x0"], result / X)


def test_numpy_is_a_library_wherever_it_is_installed(tmp_path):
    for folder in Path(np.__file__).parents[1].glob("numpy*"):
        (tmp_path / folder.name).symlink_to(folder)
    (script := tmp_path / "script.py").write_text(
        "import numpy as np, opserve, opserve.testing\n"
        "def spectrum(x):\n"
        "    return abs(np.fft.rfft(np.cumsum(x)))\n"
        "print(np.__file__, opserve.testing.tier_of(opserve.op(spectrum, trace=True), np.ones(4)))\n"
    )
    told = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True).stdout
    assert told.split() == [str(tmp_path / "numpy" / "__init__.py"), "compiled"]
