"""An MXNet custom operator as an `Operator`."""

import hashlib
import inspect
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from opserve.base.arrays import FLOAT32, Array
from opserve.base.budget import Cache, Cost
from opserve.base.errors import InvalidInput, PluginFailed, ShapeMismatch
from opserve.base.specs import Spec, byte_count, is_fixed
from opserve.mxnet import calls
from opserve.mxnet.array import NDArray
from opserve.mxnet.context import Context
from opserve.operators.base import DTypes, EnvArguments, Shapes
from opserve.operators.kwargs import to_text
from opserve.operators.own import OwnOperator
from opserve.operators.resources import Random
from opserve.operators.versions import users_files

_INSTANCES_KEPT = 64
_CALLS_KEPT = 256
_DRAWS = re.compile(rb"random|\.(rnd|rvs|uniform|normal|shuffle|sample_multinomial|Dropout)\b")
_REMOVED_ALIAS = re.compile(r"module 'numpy' has no attribute '(float|int|bool|object|str|complex)'")


class _CallKey(NamedTuple):
    """Two calls of one instance that agree in this leave the same state on it."""

    seed: int | None
    is_train: bool
    contents: list[bytes] | None  # of the inputs, if it may keep state


@dataclass
class _Instance:
    operator: Any
    likely_bytes: int  # that it keeps from its last call
    last_call: bytes | None = None  # the fingerprint of forward's
    # By fingerprint, the states that recent calls began with. Nodes of one graph share an instance.
    earlier_states: dict[bytes, list[Array]] = field(default_factory=dict)


def _fingerprint(call: _CallKey, states: Sequence[Array]) -> bytes:
    """Of a forward call, and of the states that it left."""
    digest = hashlib.sha256(repr((call.seed, call.is_train)).encode())
    for content in [*(call.contents or ()), *(state.tobytes() for state in states)]:
        digest.update(content)
    return digest.digest()


@contextmanager
def _running(is_train: bool = False) -> Iterator[None]:
    """Around the user's code, which was written for an older NumPy too."""
    token = calls.is_training.set(is_train)
    try:
        yield
    except AttributeError as error:
        if alias := _REMOVED_ALIAS.match(str(error)):
            raise PluginFailed(
                f"its code uses np.{alias[1]}, which NumPy has removed; write {alias[1]} instead"
            ) from error
        raise
    finally:
        calls.is_training.reset(token)


def _seed_streams(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    calls.stream.seed([seed, 1])  # not NumPy's numbers over again


def _attributes(method: Any) -> set[str]:
    return set(re.findall(r"self\.(\w+)", inspect.getsource(method))) - {"assign"}


def _looks_further(backward: Any, kind: Any) -> bool:
    """Whether it can reach state other than as `self.NAME`: through a parent, a helper or a global."""
    code, source = backward.__code__, inspect.getsource(backward)
    named = [backward.__globals__.get(name) for name in code.co_names]
    return (
        code.co_varnames[:1] != ("self",)
        or bool(code.co_freevars)  # super() makes one too
        or len(re.findall(r"\bself\b(?!\.\w)", source)) > 1
        or any(value is kind or isinstance(value, dict | list) for value in named)
        or bool(re.search(r"^\s*global\b", inspect.getsource(kind.forward), re.MULTILINE))
    )


def _passes_state(kind: type) -> bool:
    """Whether a class's backward might read what its forward left behind."""
    try:
        methods = dict(inspect.getmembers(kind, inspect.isfunction))
        read = _attributes(backward := methods.pop("backward"))
        if _looks_further(backward, kind):
            return True
        written = set().union(
            *(_attributes(method) for name, method in methods.items() if name != "__init__")
        )
    except OSError:  # it has no source file
        return True
    return not read.isdisjoint(written | methods.keys())


class LegacyOperator(OwnOperator):
    """In MXNet, backward runs on the instance that ran forward, and may read what that left there.

    Here backward may reach another process, or follow other calls. Where it might read such state, it
    depends on all the inputs, and forward is run again first unless it was the instance's last call.
    """

    backward_follows_forward = True

    def __init__(self, name: str, description: Any) -> None:
        self.name, self._description = name, description
        self.__doc__ = description.__doc__ or f"The MXNet custom operator {description.__name__}."
        self._described = lru_cache(_INSTANCES_KEPT)(lambda kwargs: description(**dict(kwargs)))
        self._instances = Cache[_Instance](lambda instance: Cost(instance.likely_bytes), _INSTANCES_KEPT)

    @cached_property
    def _keeps_state(self) -> bool:
        create = self._description.create_operator
        named = [create.__globals__.get(name) for name in create.__code__.co_names]
        kinds = [x for x in [self._description, *named] if isinstance(x, type) and hasattr(x, "backward")]
        if self._description in kinds:  # the older kind, which computes as well
            kinds = [self._description]
        return not kinds or any(map(_passes_state, kinds))

    @cached_property
    def _may_draw(self) -> bool:
        """Such code draws from Python's, NumPy's or MXNet's stream, so each call seeds them."""
        texts = users_files(self._description)
        return not texts or any(map(_DRAWS.search, texts))

    def parse(self, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        try:
            inspect.signature(self._description).bind(**kwargs)
        except TypeError as error:
            raise InvalidInput(f"kwargs: {error}") from None
        return {key: to_text(value) for key, value in kwargs.items()}

    @_running()
    def _prop(self, env: EnvArguments) -> Any:
        try:
            return self._described(tuple(env.kwargs.items()))
        except (ValueError, AssertionError) as error:
            raise InvalidInput(f"its kwargs {env.kwargs} are refused: {error!r}") from error

    def list_arguments(self, env: EnvArguments) -> Sequence[str]:
        return list(self._prop(env).list_arguments())

    def list_outputs(self, env: EnvArguments) -> Sequence[str]:
        return list(self._prop(env).list_outputs())

    def list_auxiliary_states(self, env: EnvArguments) -> Sequence[str]:
        return list(self._prop(env).list_auxiliary_states())

    def list_resources(self, env: EnvArguments) -> Sequence[type]:
        return [Random] if self._may_draw else []

    def list_labels(self, env: EnvArguments) -> Sequence[str]:
        is_head = not self._prop(env).need_top_grad_
        return [name for name in self.list_arguments(env)[1:] if is_head and name.endswith("label")]

    @_running()
    def infer_shape(self, env: EnvArguments, shapes: Shapes) -> tuple[Shapes, Shapes]:
        """The rule is given plain integers, and an empty list for an unknown shape."""
        arguments = shapes[: len(self.list_arguments(env))]
        unknown = shapes, [None] * len(self.list_outputs(env))
        if arguments[:1] == [None] or not all(shape is None or is_fixed(shape) for shape in arguments):
            return unknown
        try:
            found = self._prop(env).infer_shape([list(shape or ()) for shape in arguments])
        except (AssertionError, ValueError, IndexError) as error:
            if None in arguments:
                return unknown
            raise ShapeMismatch(f"its infer_shape refuses {list(arguments)}: {error!r}") from error
        inputs, outputs, *aux = ([tuple(map(int, shape)) or None for shape in group] for group in found)
        states = (aux and aux[0]) or shapes[len(arguments) :]
        return [*inputs, *states], outputs

    @_running()
    def infer_type(self, env: EnvArguments, dtypes: DTypes) -> DTypes:
        arguments = dtypes[: len(self.list_arguments(env))]
        first = arguments[0] if arguments else FLOAT32
        if first is None:
            return [None] * len(self.list_outputs(env))
        given = [(first if dtype is None else dtype).type for dtype in arguments or [first]]
        return list(self._prop(env).infer_type(given)[1])

    def declare_backward_dependency(
        self, env: EnvArguments, out_grads: list[str], inputs: list[str], outputs: list[str]
    ) -> Sequence[str]:
        count = len(self.list_arguments(env))
        declared = self._prop(env).declare_backward_dependency(out_grads, inputs[:count], outputs)
        return [*declared, *(inputs if self._keeps_state or inputs[count:] else ())]

    @_running()
    def _create(self, kwargs: Any, shapes: Any, dtypes: Any) -> _Instance:
        prop = self._description(**dict(kwargs))  # its own, since the older kind computes on it
        prop.infer_shape([list(shape) for shape in shapes])  # some rely on what this leaves on it
        operator = prop.create_operator(Context(), [list(shape) for shape in shapes], list(dtypes))
        return _Instance(operator, 2 * byte_count([*map(Spec, shapes, map(np.dtype, dtypes))]))

    def _prepare(
        self, env: EnvArguments, inputs: Sequence[Array], aux: Sequence[Array]
    ) -> tuple[_Instance, list[Array], _CallKey]:
        """The instance for these shapes, the inputs (zeros for an absent label) and the call's key."""
        shapes: Any = self.infer_shape(env, [x if x is None else x.shape for x in [*inputs, *aux]])[0]
        arrays = [
            np.zeros(s, inputs[0].dtype) if x is None else x for x, s in zip(inputs, shapes, strict=False)
        ]
        signature = tuple(x.shape for x in arrays), tuple(x.dtype.type for x in arrays)
        seed = int(env.resource[0].integers(2**32)) if env.resource else None
        contents = [x.tobytes() for x in arrays] if self._keeps_state else None
        key = (tuple(env.kwargs.items()), *signature)
        instance = self._instances.get(key) or self._instances.put(key, self._create(*key))
        return instance, arrays, _CallKey(seed, env.is_train, contents)

    def _forward(
        self,
        env: EnvArguments,
        instance: _Instance,
        inputs: Sequence[Array],
        aux: Sequence[Array],
        call: _CallKey,
    ) -> list[Array]:
        shapes: Any = self.infer_shape(env, [x.shape for x in [*inputs, *aux]])[1]
        dtypes = self.infer_type(env, [x.dtype for x in inputs])
        outputs = [np.zeros(shape, dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
        if call.seed is not None:
            _seed_streams(call.seed)
        instance.last_call = None
        before = [state.copy() for state in aux]
        with _running(env.is_train):
            instance.operator.forward(
                is_train=env.is_train,
                req=["write"] * len(outputs),
                in_data=_copies(inputs),
                out_data=[*map(NDArray, outputs)],
                aux=[*map(NDArray, aux)],
            )
        instance.last_call = _fingerprint(call, aux)
        if aux and self._keeps_state:
            instance.earlier_states[instance.last_call] = before
            if len(instance.earlier_states) > _CALLS_KEPT:
                del instance.earlier_states[next(iter(instance.earlier_states))]
        return outputs

    def forward(self, env: EnvArguments, inputs: Sequence[Array], aux: Sequence[Array]) -> Sequence[Array]:
        instance, arrays, call = self._prepare(env, inputs, aux)
        return self._forward(env, instance, arrays, aux, call)

    def backward(
        self,
        env: EnvArguments,
        out_grads: Sequence[Array],
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        aux: Sequence[Array],
    ) -> Sequence[Array | None]:
        instance, arrays, call = self._prepare(env, inputs, aux)
        if self._keeps_state and instance.last_call != (forward := _fingerprint(call, aux)):
            states = instance.earlier_states.get(forward, aux)
            self._forward(env, instance, arrays, [state.copy() for state in states], call)
        instance.last_call = None  # backward may use its state up
        grads = [np.zeros(x.shape, x.dtype) for x in arrays]
        requests = ["write" if name in env.wrt else "null" for name in self.list_arguments(env)]
        if call.seed is not None:  # its own draws too must follow from the seed
            _seed_streams(call.seed ^ 1)
        with _running(env.is_train):
            instance.operator.backward(
                req=requests,
                out_grad=_copies(out_grads),
                in_data=_copies(arrays),
                out_data=_copies(outputs),
                in_grad=[*map(NDArray, grads)],
                aux=[*map(NDArray, aux)],
            )
        return grads


def _copies(arrays: Sequence[Array]) -> list[NDArray]:
    """MXNet let an operator write to its inputs, and some use them as scratch."""
    return [NDArray(np.array(array, order="C")) for array in arrays]
