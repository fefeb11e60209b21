"""What MXNet's custom operators need of MXNet, for `import opserve.mxnet as mx`."""

from opserve.mxnet import ndarray, operator
from opserve.mxnet.array import Context, cpu, current_context, gpu

nd = ndarray

__all__ = ["Context", "cpu", "current_context", "gpu", "nd", "ndarray", "operator"]
