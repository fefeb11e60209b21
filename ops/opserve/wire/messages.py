"""The bodies of requests and replies. `T` is a tensor: an array when sending, its wire form when reading."""

from typing import Annotated, Any, Generic, TypeAlias, TypeVar

from msgspec import Meta, Struct

from opserve.base.arrays import Precision
from opserve.wire.tensors import DTypeName, Size

T = TypeVar("T")

WireShape: TypeAlias = list[Size | str | None] | None
Kwargs: TypeAlias = dict[str, Any] | list[tuple[str, Any]] | None
Verify: TypeAlias = bool | Annotated[float, Meta(ge=0)]  # a number is a tolerance
Seed: TypeAlias = Annotated[int, Meta(ge=0, lt=2**53)]
BatchSize: TypeAlias = Annotated[int, Meta(ge=1, le=1024)]
BatchWait: TypeAlias = Annotated[float, Meta(ge=0, le=1)]
Pad: TypeAlias = dict[str, bool | int | float | str]


class Request(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class Reply(Struct, kw_only=True, omit_defaults=True):
    pass


class Failure(Reply):
    code: str
    message: str


class Error(Reply):
    error: Failure


class Done(Reply):
    pass


class Steps(Reply):
    done: int | float
    total: int | float | None


class Progressed(Reply):
    """What a streamed reply starts with, any number of times."""

    progress: Steps


class Env(Request, kw_only=True):
    scalar: float | str | None = None
    kwargs: Kwargs = None
    is_train: bool | None = None
    seed: Seed | None = None
    version: str | None = None  # the call fails if the operator has another


class Describe(Env, kw_only=True):
    input_count: Size | None = None  # stands in for `num_args`, as the inputs of a call do
    shapes: list[WireShape] | None = None  # these two are what `compiled` is told for
    dtypes: list[DTypeName | None] | None = None


class KwargInfo(Reply):
    name: str
    type: str
    required: bool
    default: Any
    doc: str | None = None


class OpSummary(Reply):
    name: str
    summary: str
    origin: str | None = None  # "plugin" or "formula"; absent for a built-in


class OpList(Reply):
    ops: list[OpSummary]


class OpInfo(Reply):
    name: str
    doc: str
    version: str
    kwargs: list[KwargInfo]
    origin: str | None = None
    approximate_gradient: bool | None = None


class OpDefinition(Request):
    arguments: list[str]
    formula: str
    kwargs: dict[str, float | None] | None = None  # None makes a kwarg required


class BackwardDependency(Reply):
    out_grads: list[str]
    inputs: list[str]
    outputs: list[str]


class Description(Reply):
    arguments: list[str]
    aux: list[str]
    outputs: list[str]
    resources: list[str]
    backward_dependency: BackwardDependency | None
    approximate_gradient: bool | None = None  # true if any derivative is taken by finite differences
    version: str | None = None
    compiled: bool | None = None  # only for a traced operator; false if it runs by value
    reason: str | None = None  # the line that keeps it from being compiled whole


class OpInfer(Env, kw_only=True):
    shapes: list[WireShape]
    dtypes: list[DTypeName | None] | None = None


class OpShapes(Reply):
    inputs: list[WireShape]
    outputs: list[WireShape]
    output_dtypes: list[DTypeName | None]
    constraints: list[str]


class OpForward(Env, Generic[T], kw_only=True):
    inputs: list[T | None]
    mapped: list[str] | None = None  # the inputs that have a leading axis, with a row for each call
    shared: list[str] | None = None  # in place of `mapped`, all the others
    seeds: list[Seed] | None = None  # each row draws as a call with its seed does

    @property
    def has_rows(self) -> bool:
        return self.mapped is not None or self.shared is not None or self.seeds is not None


class OpOutputs(Reply, Generic[T]):
    outputs: list[T]
    aux: list[T] | None = None
    seed: Seed | None = None
    version: str | None = None


class OpBackward(OpForward[T], Generic[T]):
    # Not `kw_only`, so that it precedes `inputs`: generated clients take the required fields by position.
    out_grads: list[T | None]
    outputs: list[T | None] | None = None
    wrt: list[str] | None = None


class OpGrads(Reply, Generic[T]):
    in_grads: list[T | None]
    aux: list[T] | None = None
    version: str | None = None
    has_loss_layer: bool | None = (
        None  # true if a traced operator calls one, and its gradients are that loss's
    )


class OpGrad(OpForward[T], Generic[T], kw_only=True):
    out_grads: list[T | None] | None = None  # needed unless there is one output, with no axes
    wrt: list[str] | None = None


class OpOutputsAndGrads(OpOutputs[T], Generic[T], kw_only=True):
    in_grads: list[T | None]


class OpHvp(OpGrad[T], Generic[T], kw_only=True):
    tangents: list[T | None]


class OpHessianProduct(Reply, Generic[T]):
    hvp: list[T | None]
    seed: Seed | None = None
    version: str | None = None


class OpJvp(OpForward[T], Generic[T], kw_only=True):
    tangents: list[T | None]
    second_tangents: list[T | None] | None = None  # the reply's are then differentiated again, along these


class OpTangents(Reply, Generic[T]):
    outputs: list[T]
    tangents: list[T | None]
    seed: Seed | None = None
    version: str | None = None


class OpJacobianRequest(Env, Generic[T], kw_only=True):
    inputs: list[T | None]
    wrt: list[str] | None = None


class OpHessianRequest(OpJacobianRequest[T], Generic[T], kw_only=True):
    out_grads: list[T | None] | None = None


class OpHessian(Reply, Generic[T]):
    hessian: dict[str, dict[str, T]]  # by argument, twice
    seed: Seed | None = None
    version: str | None = None


class OpJacobian(Reply, Generic[T]):
    outputs: list[T]
    jacobian: dict[str, dict[str, T]]  # by output, then by argument
    seed: Seed | None = None
    version: str | None = None


class GraphBody(Request, Generic[T]):
    symbol: dict[str, Any] | str | None = None
    args: dict[str, T] | None = None
    aux: dict[str, T] | None = None
    params: Any = None  # the bytes of a .params file; in JSON, base64
    onnx: Any = None  # the bytes of an ONNX file, in place of all the others


class GraphUpload(GraphBody[T], Generic[T]):
    copy_of: str | None = None
    batch_size: BatchSize | None = None
    batch_wait: BatchWait | None = None
    pad: Pad | None = None
    precision: Precision | None = None
    samples: list[dict[str, T]] | None = None  # calls on which batching is checked


class WholeGraph(Reply, Generic[T]):
    symbol: dict[str, Any]
    args: dict[str, T]
    aux: dict[str, T]


class PassInfo(Reply):
    name: str
    summary: str
    options: list[KwargInfo]


class PassList(Reply):
    passes: list[PassInfo]


class PassCall(Request, Generic[T]):
    graph: GraphBody[T]
    options: Kwargs = None
    shapes: dict[str, WireShape] | None = None
    verify: Verify | None = None
    samples: list[dict[str, T]] | None = None


class PassResult(Reply, Generic[T]):
    graph: WholeGraph[T]
    report: dict[str, Any]


class PassChoice(Request):
    name: str
    options: Kwargs = None


class StoredPasses(Request, Generic[T]):
    passes: list[PassChoice]
    save_as: str
    digest: str | None = None  # the call fails if the source has another
    shapes: dict[str, WireShape] | None = None
    verify: Verify | None = None
    samples: list[dict[str, T]] | None = None
    batch_size: BatchSize | None = None
    batch_wait: BatchWait | None = None
    pad: Pad | None = None
    precision: Precision | None = None


class GraphEntry(Reply):
    name: str
    digest: str | None
    error: str | None = None  # why a damaged entry has no digest


class GraphList(Reply):
    graphs: list[GraphEntry]


class InputInfo(Reply):
    name: str
    dtype: DTypeName
    shape: WireShape
    dtype_assumed: bool | None = None  # true if the graph tells none, and float32 is only the default


class GraphInfo(Reply, Generic[T]):
    name: str
    digest: str
    inputs: list[InputInfo]
    output_names: list[str]
    missing_ops: list[str]
    batch_size: int = 1
    batch_wait: float = 0.002
    pad: Pad = {}
    batch_checked: bool | None = None  # where batching is on, whether storing the graph could check it
    precision: Precision = "float32"  # that it runs in
    precision_asked: Precision | None = None  # if that is another, which this server's processor lacks
    symbol: dict[str, Any] | None = None
    args: dict[str, T] | None = None
    aux: dict[str, T] | None = None
    reports: list[dict[str, Any]] | None = None


class GraphInfer(Request):
    shapes: dict[str, WireShape]
    outputs: list[str] | None = None
    per_node: bool | None = None
    dtypes: dict[str, DTypeName] | None = None  # if given, the reply has `output_dtypes`
    is_train: bool | None = None


class GraphShapes(Reply):
    arguments: dict[str, WireShape]
    aux: dict[str, WireShape]
    outputs: list[WireShape]
    constraints: list[str]
    nodes: list[list[WireShape]] | None = None  # each node's outputs, in the order of the stored symbol
    output_dtypes: list[DTypeName | None] | None = None


class GraphCall(Request, Generic[T], kw_only=True):
    inputs: dict[str, T]
    outputs: list[str] | None = None
    is_train: bool | None = None
    seed: Seed | None = None
    digest: str | None = None
    versions: dict[str, str] | None = None  # the call fails if one of these plugins has another
    profile: bool | None = None


class GraphForward(GraphCall[T], Generic[T], kw_only=True):
    mapped: list[str] | None = None  # the inputs that have a leading axis, with a row for each call
    seeds: list[Seed] | None = None  # each row draws as a call with its seed does

    @property
    def has_rows(self) -> bool:
        return self.mapped is not None or self.seeds is not None


class GraphGrad(GraphForward[T], Generic[T], kw_only=True):
    out_grads: list[T | None] | None = None  # needed unless there is one output, with no axes
    wrt: list[str] | None = None  # by default, the floating inputs


class GraphHvp(GraphGrad[T], Generic[T], kw_only=True):
    tangents: dict[str, T]


class GraphJacobian(GraphCall[T], Generic[T], kw_only=True):
    wrt: list[str] | None = None


class GraphHessian(GraphJacobian[T], Generic[T], kw_only=True):
    out_grads: list[T | None] | None = None


class GraphBackward(GraphForward[T], Generic[T], kw_only=True):
    out_grads: list[T | None]
    wrt: list[str]


class GraphJvp(GraphForward[T], Generic[T], kw_only=True):
    tangents: dict[str, T]
    second_tangents: dict[str, T] | None = None  # the reply's are then differentiated again, along these


class GraphOutputs(Reply, Generic[T]):
    outputs: list[T]
    output_names: list[str]
    digest: str
    versions: dict[str, str] | None = None  # of its plugins and formulas
    aux: dict[str, T] | None = None
    seed: Seed | None = None
    grads: dict[str, T] | None = None
    tangents: list[T | None] | None = None
    hvp: dict[str, T] | None = None
    jacobian: dict[str, dict[str, T]] | None = None  # by output, then by input
    hessian: dict[str, dict[str, T]] | None = None
    profile: list[dict[str, Any]] | None = None


class SessionStart(Request, Generic[T]):
    state: dict[str, str]  # for some inputs, the output that is each one's next value
    initial: dict[str, T] | None = None
    idle_seconds: Annotated[float, Meta(gt=0, le=86_400)] | None = None


class Started(Reply):
    session: str
    digest: str


class SessionStep(Request, Generic[T]):
    inputs: dict[str, T]
    step: int
    outputs: list[str] | None = None
    seed: Seed | None = None


class SessionState(Reply, Generic[T]):
    state: dict[str, T]
    step: int  # the next
    digest: str


# By the last part of a route's path: an operator's request, its reply, and the derivative's field in that.
OP_DERIVATIVES: dict[str, tuple[Any, Any, str]] = {
    "grad": (OpGrad, OpOutputsAndGrads, "in_grads"),
    "jvp": (OpJvp, OpTangents, "tangents"),
    "hvp": (OpHvp, OpHessianProduct, "hvp"),
    "jacobian": (OpJacobianRequest, OpJacobian, "jacobian"),
    "hessian": (OpHessianRequest, OpHessian, "hessian"),
}
GRAPH_CALLS: dict[str, Any] = {
    "forward": GraphForward,
    "backward": GraphBackward,
    "grad": GraphGrad,
    "jvp": GraphJvp,
    "hvp": GraphHvp,
    "jacobian": GraphJacobian,
    "hessian": GraphHessian,
}
