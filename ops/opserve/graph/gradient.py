"""Reverse-mode differentiation: a program's backward steps, appended to its forward ones."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from opserve.base.errors import InvalidInput, ShapeMismatch, excerpt, unknown_name
from opserve.base.specs import Spec, is_fixed
from opserve.graph.graph import Graph
from opserve.graph.inference import blame
from opserve.graph.nodes import Value
from opserve.graph.program import Program
from opserve.graph.quantizing import straight_through
from opserve.graph.stages import Stage
from opserve.graph.steps import Backward, Forward, Pause
from opserve.graph.withheld import require_gradients
from opserve.operators.call import Call
from opserve.operators.registry import registry


def gradient_program(
    graph: Graph, stage: Stage, inputs: Mapping[str, Any], out_grads: Sequence[Any], wrt: Sequence[str]
) -> Program:
    """`stage` is the last of forward. `out_grads` are tensors or specs; a loss head's may be None."""
    program = straight_through(stage.whole())
    if len(out_grads) != len(program.outputs):
        raise InvalidInput(
            f"out_grads needs one entry per output, {len(program.outputs)}; got {len(out_grads)}"
        )
    variables = {node.name: node.outputs[0] for node in graph.nodes if node.is_variable}
    given = {**graph.parameters(), **inputs}
    for name in wrt:
        if name not in variables or name not in given:
            raise InvalidInput(f"wrt: {unknown_name('input or parameter', name, variables.keys() & given)}")
        if name not in program.variables:  # the outputs don't depend on it
            program.variables[name] = variables[name]
            program.specs[variables[name]] = Spec(given[name].shape, given[name].dtype)
    require_gradients(program, wrt)

    shares: dict[Value, list[Value]] = defaultdict(list)
    for head, output, grad in zip(stage.heads, program.outputs, out_grads, strict=True):
        program.out_grads.append(program.new_value(output))
        share = shares[output]  # even if it stays empty, the output has been reached
        if grad is None and _needs_gradient(head, program.specs[output], stage.is_train):
            raise InvalidInput(
                f"out_grads lacks the gradient of {excerpt(head.name)}; only a loss head needs none"
            )
        if grad is not None:
            _check_out_grad(head, program.specs[output], grad)
            program.specs[program.out_grads[-1]] = Spec(grad.shape, grad.dtype)
            share.append(program.out_grads[-1])

    for step, names in reversed(_steps_that_matter(program, {variables[name] for name in wrt})):
        if any(value in shares for value in step.outputs):
            _add_backward(program, step, names, shares)
    for name in wrt:
        variable = variables[name]
        program.grads[name] = _total(program, shares[variable]) or _apply(program, "zeros_like", [variable])
    return program


def usual_out_grads(stage: Stage) -> list[Spec | None]:
    """The specs of those gradients that a caller must bring."""
    pairs = zip(stage.heads, stage.output_specs, strict=True)
    return [spec if _needs_gradient(head, spec, stage.is_train) else None for head, spec in pairs]


def paused_program(graph: Graph, stage: Stage, inputs: Mapping[str, Any], wrt: Sequence[str]) -> Program:
    """It stops after forward, with the outputs and the states so far, and waits for the usual gradients."""
    forward, program = (
        straight_through(stage.whole()),
        gradient_program(graph, stage, inputs, usual_out_grads(stage), wrt),
    )
    call = Call(registry.builtins["np::positive"], {})  # a step must have one
    pause = Pause(stage.heads[0].node, call, [*forward.results], program.out_grads)
    program.steps.insert(len(forward.steps), pause)
    return replace(program, outputs=[])


def _needs_gradient(output: Value, spec: Spec, is_train: bool) -> bool:
    if spec.dtype is not None and spec.dtype.kind not in "fc":
        return False
    needed = None if output.node.is_variable else output.node.bind(is_train).dependency()
    return output.node.is_variable or bool(needed and output.role in needed.out_grads)


def _check_out_grad(output: Value, spec: Spec, grad: Any) -> None:
    what = f"the gradient of {excerpt(output.name)}"
    if spec.dtype is not None and grad.dtype != spec.dtype:
        raise InvalidInput(f"{what} must be {spec.dtype}, got {grad.dtype}")
    if is_fixed(spec.shape) and grad.shape != spec.shape:
        raise ShapeMismatch(f"{what} must have shape {spec.shape}, got {grad.shape}")


def _steps_that_matter(program: Program, sources: set[Value]) -> list[tuple[Forward, list[str]]]:
    """The steps that depend differentiably on the sources, each with the arguments through which it does."""
    varying, found = set(sources), []
    for step in program.steps:
        assert isinstance(step, Forward)
        reached = [
            name for name, value in zip(step.call.arguments, step.inputs, strict=False) if value in varying
        ]
        if names := step.call.differentiable(program.specs_of(step.inputs), reached):
            found.append((step, names))
            varying.update(step.results)
    return found


def _add_backward(program: Program, step: Forward, wrt: list[str], shares: dict[Value, list[Value]]) -> None:
    call = step.call
    with blame(step.node):
        needed = call.dependency(wrt)
        if needed is None:
            raise InvalidInput(f"{call.operator.name} has no backward, and a gradient must pass through it")
    outputs, count = step.results, len(call.arguments)
    grads = [
        _total(program, shares[value]) if name in needed.out_grads else None
        for name, value in zip(call.outputs, outputs, strict=True)
    ]
    states = step.outputs[len(outputs) :] or step.inputs[count:]  # as forward left them
    changing = (
        step.node.inputs[count:] if call.backward_may_change_states and outputs == step.node.outputs else ()
    )
    if changing:  # nodes that share a state change it in turn
        pairs = zip(changing, states, strict=True)
        states = [program.states[state.name] if state.node.is_variable else left for state, left in pairs]
    inputs = [*step.inputs[:count], *states]

    def keep(names: list[str], values: Sequence[Value | None], declared: set[str]) -> list[Value | None]:
        """What isn't declared is dropped early, unless only the tensor itself can tell its shape."""
        return [
            value if name in declared or step.is_sized_by_data else None
            for name, value in zip(names, values, strict=True)
        ]

    # States are small, and MXNet always gave them to backward.
    kept = keep(call.inputs, inputs, {*needed.inputs, *call.aux})
    kept += keep(call.outputs, outputs, set(needed.outputs))
    wanted = set(wrt)
    targets = [value for name, value in zip(call.arguments, inputs, strict=False) if value and name in wanted]
    results = [program.new_value(value) for value in targets]
    specs = program.specs_of(inputs)
    changed = [program.new_value(state) for state in changing]
    for state, value in zip(changing, changed, strict=True):
        if state.node.is_variable:
            program.states[state.name] = value
    program.steps.append(Backward(step.node, call, grads + kept, results + changed, step, wrt, needed, specs))
    for value, result in zip(targets, results, strict=True):
        shares[value].append(result)


def _total(program: Program, shares: list[Value]) -> Value | None:
    return _apply(program, "add_n", shares) if len(shares) > 1 else next(iter(shares), None)


def _apply(program: Program, op: str, inputs: list[Value]) -> Value:
    result = program.new_value(inputs[0])
    call = Call(registry.builtins[op], {}, input_count=len(inputs))
    program.steps.append(Forward(result.node, call, list(inputs), [result], 0, [program.specs[result]]))
    return result
