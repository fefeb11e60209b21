"""For /docs: each route's group, and a request that runs as it is."""

from typing import Any

from opserve_service.handlers.routes import Route

GROUPS = {
    "Operators": "Built-in operators, plugins and formulas.",
    "Derivatives of operators": "",
    "Graphs": "Stored models. Run the PUT's example first: the other examples call what it stores.",
    "Derivatives of graphs": "",
    "Sessions": "State that stays on the server. The first route gives the id that the others need.",
    "Passes": "Rewriting graphs.",
    "Open Inference Protocol": "For Triton's and KServe's clients.",
    "Server": "Health and metrics.",
}
_DERIVATIVES = ("backward", "grad", "jvp", "hvp", "jacobian", "hessian")
_SYMBOL = {
    "nodes": [
        {"op": "null", "name": "x", "inputs": []},
        {"op": "square", "name": "y", "inputs": [[0, 0, 0]]},
    ],
    "arg_nodes": [0],
    "heads": [[1, 0, 0]],
}
_X, _ONES = [1, 2, 3], [1, 1, 1]
_OF_OP, _OF_GRAPH = {"inputs": [_X]}, {"inputs": {"x": _X}}
_WEIGHTS = {"out_grads": [_ONES]}
_BY_X = {**_OF_GRAPH, **_WEIGHTS, "wrt": ["x"]}

BODIES: dict[str, Any] = {
    "define_op": {"arguments": ["x"], "formula": "x * x / by", "kwargs": {"by": 2}},
    **{name: {} for name in ("describe_op", "sample_op", "inspect_graph")},
    "infer_op_shape": {"shapes": [["N", 3]]},
    **dict.fromkeys(("forward_op", "jacobian_op"), _OF_OP),
    **dict.fromkeys(("backward_op", "grad_op", "hessian_op"), _OF_OP | _WEIGHTS),
    "jvp_op": {**_OF_OP, "tangents": [_ONES]},
    "hvp_op": {**_OF_OP, **_WEIGHTS, "tangents": [_ONES]},
    "put_graph": {"symbol": _SYMBOL},
    "infer_graph_shape": {"shapes": {"x": ["N", 3]}},
    **dict.fromkeys(("forward_graph", "jacobian_graph"), _OF_GRAPH),
    **dict.fromkeys(("backward_graph", "grad_graph", "hessian_graph"), _BY_X),
    "jvp_graph": {**_OF_GRAPH, "tangents": {"x": _ONES}},
    "hvp_graph": {**_OF_GRAPH, **_WEIGHTS, "tangents": {"x": _ONES}},
    "start_session": {"state": {"x": "y_output"}, "initial": {"x": _X}},
    "forward_session": {"inputs": {}, "step": 0},
    "apply_pass": {"graph": {"symbol": _SYMBOL}},
    "apply_stored_passes": {"passes": [{"name": "optimize"}], "save_as": "docs-example"},
    "model_infer": {"inputs": [{"name": "data", "datatype": "FP32", "shape": [3], "data": _X}]},
}


def group_of(route: Route) -> str:
    if route.is_open_inference:
        return "Open Inference Protocol"
    for word in "sessions", "passes":
        if word in route.path:
            return word.title()
    kind = "operators" if route.path.startswith("/v1/ops") else "graphs"
    return f"Derivatives of {kind}" if route.path.endswith(_DERIVATIVES) else kind.title()


def name_for(route: Route) -> str:
    """What the parameter in its path may be."""
    if route.is_open_inference or (route.parameter == "op" and not route.writes):
        return "square"
    return {"op": "docs_example", "pass": "optimize", "id": "SESSION"}.get(
        route.parameter or "", "docs-example"
    )
