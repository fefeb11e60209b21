"""For the tests of batching and of samples."""

import opserve


@opserve.op(shape="(n,k)->(n,k)", batch_size=2, batch_wait=50)
def less_the_largest(data, *, axis: int):
    """Its rows are independent along one axis only."""
    return data - data.max(axis=axis, keepdims=True)


@opserve.graph_pass
def tell_samples(graph, *, samples):
    """Fail with the samples that it got."""
    raise opserve.InvalidInput("; ".join(f"{call['x'].dtype} {call['x'].tolist()}" for call in samples))
