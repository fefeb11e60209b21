"""Which operator a name stands for."""

import importlib
import inspect
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from opserve.base.errors import InvalidInput, NotFound, excerpt, unknown_name
from opserve.operators.base import Operator
from opserve.operators.versions import version_of

NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")
_PLUGIN_NAME = re.compile(f"((?!np::){NAME.pattern}::)?{NAME.pattern}")  # may start with an ONNX domain
# These mean the built-in in any graph. No more are added: they would displace plugins.
RESERVED = frozenset(Path(__file__).with_name("reserved.txt").read_text().split())

OperatorClass = TypeVar("OperatorClass", bound=type[Operator])


class Origins:
    """Where each plugin's name was defined, so that no two definitions share one."""

    strict = False
    claimed: ClassVar[list[str]] = []  # of every kind, in order

    def __init__(self, kind: str, pattern: re.Pattern[str] = NAME) -> None:
        self._kind, self._pattern = kind, pattern
        self._places: dict[str, str] = {}

    def claim(self, name: str, source: Any) -> None:
        if not isinstance(name, str) or not self._pattern.fullmatch(name):
            hint = "" if self._pattern is NAME else ", or DOMAIN::TYPE for a domain other than np"
            raise TypeError(f"{excerpt(name)} can't name {self._kind}: use letters, digits, _, . and -{hint}")
        code = getattr(inspect.unwrap(source), "__code__", None)
        module = getattr(source, "__module__", "")
        place = f"{code.co_filename}:{code.co_firstlineno}" if code else f"{module}.{source.__qualname__}"
        # Outside a server, running a definition again is no clash, and neither is editing it in a notebook.
        again = not self.strict and (self._places.get(name) == place or module == "__main__")
        if name in self._places and not again:
            raise ValueError(f"two plugins define {self._kind} {name!r}: {self._places[name]} and {place}")
        self._places[name] = place
        self.claimed.append(name)


class Registry:
    def __init__(self) -> None:
        self._builtins: dict[str, Operator] = {}
        self.has_all_builtins = False  # until then, other threads wait on the import's lock
        self.plugins: dict[str, Operator] = {}
        self.formulas: Mapping[str, Operator] = {}  # a server puts its store's here
        self._origins = Origins("an operator", _PLUGIN_NAME)

    @property
    def builtins(self) -> dict[str, Operator]:
        """By name and by alias. Their modules, which register them, are imported at the first look."""
        if not self.has_all_builtins:
            importlib.import_module("opserve.api.builtins")
        return self._builtins

    def add_builtin(self, operator: Operator, aliases: Sequence[str] = ()) -> None:
        for name in operator.name, *aliases:
            if self._builtins.setdefault(name, operator) is not operator:
                raise ValueError(f"the built-in {name!r} is defined twice")

    def add_plugin(self, operator: Operator, source: Any) -> None:
        _check_options(operator)
        standard = str(operator.name).replace("ai.onnx::", "onnx::")
        if standard.startswith("onnx::") and standard in self.builtins:
            raise TypeError(f"{operator.name!r} can't name a plugin: opserve implements that operator itself")
        self._origins.claim(operator.name, source)
        if operator.name in self.builtins:
            hint = f"; graphs reach it as Custom(op_type={operator.name!r})" * (operator.name in RESERVED)
            warnings.warn(f"the plugin {operator.name!r} shadows a built-in operator{hint}", stacklevel=3)
        if not _states_version(operator):
            operator.version = version_of(source) or operator.version
        self.plugins[operator.name] = operator

    def custom(self, name: str) -> Operator | None:
        """What `Custom(op_type=name)` stands for. DOMAIN::TYPE falls back on TYPE, unless it is built in."""
        if "::" not in name:
            return self.plugins.get(name) or self.formulas.get(name)
        return self.plugins.get(name) if name in self.builtins else self.for_node(*name.rsplit("::", 1))

    def for_node(self, domain: str, op_type: str) -> Operator | None:
        """The plugin or formula for an ONNX node that isn't built in."""
        domains = [domain, "ai.onnx"] if domain == "onnx" else [domain]
        names = [*(f"{x}::{op_type}" for x in domains), op_type]
        return next(filter(None, map(self.plugins.get, names)), None) or self.formulas.get(op_type)

    def is_taken_over(self, name: str) -> bool:
        """Whether a node that a user or a file gives this built-in's name means a plugin or formula."""
        return name in self.builtins and name not in RESERVED and self.custom(name) is not None

    def find(self, name: str) -> Operator:
        """The operator that a direct call reaches."""
        operator = self.plugins.get(name) if "::" in name else self.custom(name)
        operator = operator or self.builtins.get(name)
        if operator is None:
            raise NotFound(unknown_name("operator", name, [*self.builtins, *self.plugins, *self.formulas]))
        return operator

    def unwrap(self, operator: Operator, kwargs: Mapping[str, Any]) -> tuple[Operator, Mapping[str, Any]]:
        """For `Custom`, the operator that its `op_type` names, and the kwargs that are left."""
        if operator is not self.builtins.get("Custom"):
            return operator, kwargs
        rest = dict(kwargs)
        name = rest.pop("op_type", None)
        if not isinstance(name, str):
            raise InvalidInput("Custom: kwarg 'op_type' (str) is required")
        found = self.custom(name)
        if found is None:
            raise NotFound(unknown_name("custom operator", name, [*self.plugins, *self.formulas]))
        return found, rest


def _check_options(operator: Operator) -> None:
    what, timeout = f"operator {operator.name!r}", operator.call_timeout
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise TypeError(f"{what}: timeout must be a positive number of seconds, got {excerpt(timeout)}")
    if operator.finite_differences and operator.device_arrays:
        raise TypeError(f"{what}: finite differences are taken on the host, so leave device_arrays out")


def _states_version(operator: Operator) -> bool:
    return any("version" in vars(x) for x in (operator, *type(operator).__mro__) if x is not Operator)


registry = Registry()

_METHODS = [name for name, member in vars(Operator).items() if inspect.isfunction(member) and name[0] != "_"]


def register(name: str) -> Callable[[OperatorClass], OperatorClass]:
    """Register a subclass of `Operator` under a name."""
    if not isinstance(name, str):
        raise TypeError("register needs the operator's name, as in @register('center')")

    def decorate(cls: OperatorClass) -> OperatorClass:
        if not (isinstance(cls, type) and issubclass(cls, Operator)) or cls.forward is Operator.forward:
            raise TypeError(f"operator {name!r} must be a subclass of Operator that has a forward")
        operator = cls()
        for method in _METHODS:
            parameters = list(inspect.signature(getattr(Operator, method)).parameters)
            try:
                inspect.signature(getattr(operator, method)).bind(*parameters[1:])
            except TypeError:
                raise TypeError(f"operator {name!r}: {method} must take ({', '.join(parameters)})") from None
        operator.name = name
        registry.add_plugin(operator, cls)
        return cls

    return decorate
