"""A graph as an ONNX file: its operator sets, metadata and external data."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnx

from opserve.base.arrays import as_dtype
from opserve.base.errors import InvalidGraph, InvalidInput, unknown_name
from opserve.base.specs import Spec
from opserve.base.version import VERSION
from opserve.dialects.onnx.files.functions import domain_of, imports_of
from opserve.dialects.onnx.files.graph_writer import File, GraphWriter
from opserve.dialects.onnx.files.lowering import LOWEST_OPSET
from opserve.dialects.onnx.files.messages import draft_of, is_declared, tensor_message
from opserve.dialects.onnx.files.originals import is_original, is_plugin, operators_in
from opserve.dialects.onnx.files.scopes import all_nodes
from opserve.dialects.onnx.files.tensors import from_text
from opserve.dialects.onnx.files.versions import is_same_between, is_spelled_for
from opserve.dialects.onnx.operators.operator import OnnxOperator
from opserve.graph.graph import Graph
from opserve.graph.inference import declared_spec
from opserve.graph.interface import required_inputs
from opserve.graph.nodes import with_inner
from opserve.operators.solver import Solver

LARGEST_FILE = 2**31 - (16 << 20)  # protobuf's limit, less room for the nodes
_MOST_NAMED = 200


def save_onnx(graph: Graph, path: Path, shapes: Mapping[str, Any], dtypes: Mapping[str, Any]) -> None:
    model = write_onnx(graph, shapes, dtypes)
    if is_too_large(model):
        data = path.with_name(f"{path.name}.data")
        with data.open("wb") as file:
            for tensor in model.graph.initializer:
                if (size := len(tensor.raw_data)) >= 1024:
                    onnx.external_data_helper.set_external_data(tensor, data.name, file.tell(), size)
                    file.write(tensor.raw_data + bytes(-size % 4096))
                    tensor.ClearField("raw_data")
    path.write_bytes(model.SerializeToString())


def is_too_large(model: Any) -> bool:
    return sum(len(tensor.raw_data) for tensor in model.graph.initializer) > LARGEST_FILE


def write_onnx(graph: Graph, shapes: Mapping[str, Any], dtypes: Mapping[str, Any]) -> Any:
    inputs = _input_specs(graph, shapes, dtypes)
    model = from_text(onnx.ModelProto, graph.metadata["model"]) if "model" in graph.metadata else _new_model()
    is_small = sum(array.nbytes for array in graph.parameters().values()) < LARGEST_FILE // 2
    imports = imports_of(model)
    file = File(imports, _versions(graph, imports), is_small)
    apart = {name: file.aliases.apart(spec) for name, spec in inputs.items()}
    with Solver(is_cautious=True):
        written = GraphWriter(file, graph, apart, {}).write()
    if file.refusals and apart != inputs:  # a node may need sizes to be equal, which the file then declares
        file = File(imports, file.versions, is_small)
        with Solver(is_cautious=True):
            written = GraphWriter(file, graph, inputs, {}).write()
    if file.refusals:
        reasons = [f"{place} ({reason})" for place, reason in list(file.refusals.items())[:_MOST_NAMED]]
        raise InvalidGraph(f"{len(file.refusals):,} node(s) can't be written as ONNX: {'; '.join(reasons)}")
    written.name, written.doc_string = model.graph.name or "model", model.graph.doc_string
    written.metadata_props.extend(model.graph.metadata_props)
    written.initializer.extend(model.graph.initializer)  # the defaults of inputs that nothing reads
    model.graph.CopyFrom(written)
    model.graph.initializer.extend(tensor_message(*pair) for pair in file.initializers.items())
    versions = {**dict.fromkeys(map(domain_of, all_nodes(written.node)), 1), **file.versions}
    del model.opset_import[:]
    model.opset_import.extend(onnx.helper.make_opsetid(*pair) for pair in sorted(versions.items()))
    model.ir_version = max(model.ir_version, 4, onnx.helper.find_min_ir_version_for(model.opset_import, True))
    _complete_outputs(model)
    return model


def _complete_outputs(model: Any) -> None:
    """ONNX asks for each output's type and rank. It may know them past a type that we lack."""
    names, types = {x.name for x in model.graph.output}, [*model.graph.value_info]
    lacking = {x.name: x for x in model.graph.output if not is_declared(x)}
    if lacking and not is_too_large(model):
        with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            inferred = onnx.shape_inference.infer_shapes(model).graph
            types += [*inferred.value_info, *inferred.output]
    for info in types:
        if info.name in lacking and is_declared(info):
            lacking[info.name].type.CopyFrom(info.type)
    inner = [x for x in model.graph.value_info if x.name not in names]
    del model.graph.value_info[:]
    model.graph.value_info.extend(inner)


def _new_model() -> Any:
    return onnx.ModelProto(producer_name="opserve", producer_version=VERSION)


def _input_specs(graph: Graph, shapes: Mapping[str, Any], dtypes: Mapping[str, Any]) -> dict[str, Spec]:
    variables = {node.name: node for node in graph.nodes if node.is_variable}
    for name in {*shapes, *dtypes} - {*variables, *graph.declared_inputs}:
        raise InvalidInput(unknown_name("input", name, variables))
    specs, solver = {}, Solver()
    for name, likely in required_inputs(graph).items():
        shape = (
            solver.give(solver.take(shapes[name])) if name in shapes else declared_spec(variables[name]).shape
        )
        specs[name] = Spec(shape, as_dtype(dtypes.get(name, likely.dtype)))
    return specs


def _versions(graph: Graph, imports: Mapping[str, int]) -> dict[str, int]:
    """Each domain's operator set: the one that was read, unless some node needs a later one."""
    nodes = [node for node in with_inner(graph.nodes) if not node.is_variable]
    used = [operator for node in nodes if is_original(node) for operator in operators_in(node, imports)]
    ours = [node for node in nodes if node.call and not is_plugin(node.call)]
    drafts = [
        (draft_of(x.bind(), x.stated, ()), x.kwargs["opset"])
        for x in ours
        if isinstance(x.bind().own, OnnxOperator)
    ]
    used += [(draft.domain, draft.op_type, opset) for draft, opset in drafts]
    latest = {domain: version for domain, _, version in sorted(used, key=lambda operator: operator[2])}
    usual = imports.get("", latest.get("", LOWEST_OPSET))
    stays = (
        len(drafts) == len(ours)
        and all(is_spelled_for(draft, usual) for draft, _ in drafts if not draft.domain)
        and all(is_same_between(op_type, version, usual) for domain, op_type, version in used if not domain)
    )
    return {**imports, **latest, "": usual if stays else max(usual, LOWEST_OPSET, latest.get("", 0))}
