"""The precision that operators compute in."""

from opserve.arrays import Array


def widened(array: Array) -> Array:
    """float16 as float32, in which sums keep their digits and matmul is quick. Others as they are."""
    return array.astype("float32") if array.dtype == "float16" else array
