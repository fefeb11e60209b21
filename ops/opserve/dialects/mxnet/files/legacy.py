"""What MXNet changes in a symbol of an earlier version as it loads it."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opserve.graph.nodes import Node

UNSTATED_VERSION = 800  # files have said their version since 0.9

_TRAINING_HINTS = "lr_mult|wd_mult|ctx_group|force_mirroring|mirror_stage"
BARE_HINT = re.compile(rf"(?:(\w+)_)?({_TRAINING_HINTS})")  # alone, or after the name of an input
_HIDDEN_HINT = re.compile(rf"__{BARE_HINT.pattern}__")

# By operator and input. Since 0.9.4 the variable says this itself.
_INITIALIZERS = {
    ("BatchNorm", "moving_mean"): '["zero", {}]',
    ("BatchNorm", "moving_var"): '["one", {}]',
    ("BatchNorm_v1", "moving_mean"): '["zero", {}]',
    ("BatchNorm_v1", "moving_var"): '["one", {}]',
    ("LeakyReLU", "gamma"): '["Constant", {"value": 0.25}]',
    ("UpSampling", "weight"): '["bilinear", {}]',
}


def stated_version(attrs: Any) -> int:
    """The version in a symbol's own `attrs`, such as 10901 for 1.9.1."""
    match attrs:
        case {"mxnet_version": ["int", int(version)]}:
            return version
    return UNSTATED_VERSION


def _hand_hints_to_inputs(node: Node, variables: Mapping[str, Node]) -> None:
    """An operator's `weight_lr_mult` is the `lr_mult` of its weight."""
    for key in list(node.attrs):
        if (hint := _HIDDEN_HINT.fullmatch(key)) and hint[1] in variables:
            variables[hint[1]].attrs[f"__{hint[2]}__"] = node.attrs.pop(key)


def _name_initializers(node: Node, variables: Mapping[str, Node]) -> None:
    for role, variable in variables.items():
        if initializer := _INITIALIZERS.get((node.op, role)):
            variable.attrs.setdefault("__init__", initializer)


def _reduce_all_for_minus_one(node: Node, variables: Mapping[str, Node]) -> None:
    """An axis of -1 stood for no axis, and not for the last."""
    if node.op in ("argmax", "argmin") and node.kwargs["axis"] == -1:
        node.kwargs["axis"] = None


# Each upgrade, with the first version that doesn't need it. The reader itself hides bare hints and adds
# the auxiliary states that files before 0.9 leave out, since no node can be made without that.
_UPGRADES: dict[Callable[[Node, Mapping[str, Node]], None], int] = {
    _hand_hints_to_inputs: 10901,
    _name_initializers: 904,
    _reduce_all_for_minus_one: 905,
}


def upgrade(node: Node, roles: Sequence[str], version: int) -> None:
    """Give an operator's node, whose inputs have these roles, the meaning that it had in its version."""
    pairs = zip(roles, node.inputs, strict=False)
    variables = {role: value.node for role, value in pairs if value.node.is_variable}
    for change, needless_from in _UPGRADES.items():
        if version < needless_from:
            change(node, variables)


def inherited_hints(node: Node) -> dict[str, str]:
    """What a state that its file left out takes over from its operator."""
    return {key: x for key, x in node.attrs.items() if (hint := _HIDDEN_HINT.fullmatch(key)) and not hint[1]}
