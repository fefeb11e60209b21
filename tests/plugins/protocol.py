"""Operators for the tests of /v2 and of text in batches."""

import numpy as np

import opserve


@opserve.op(shape="(...)->(...)", dtypes="bytes")
def reversed_bytes(items):
    return np.array([item[::-1] for item in items.flat], object).reshape(items.shape)


@opserve.op(shape="(n)->(n)", dtypes="string")
def type_names(items):
    return np.array([f"{type(item).__name__} of {len(item)}" for item in items], np.dtypes.StringDType())


@opserve.op(shape="(n)->(n)", batch_size=3, batch_wait=50)
def text_in_threes(items):
    return items


@opserve.op(outputs=("scaled", "sums"), shape="(n,k)->(n,k),(n)", batch_size=4, batch_wait=50)
def scaled_in_fours(data, *, by: float = 1):
    return data * by, data.sum(axis=1)


@opserve.op(shape="(n)->(n,?)", dtypes="uint8")
def padded_codes(text):
    """As a tokenizer's, its rows are as long as the longest needs."""
    return np.array([line.encode() for line in text]).view("uint8").reshape(len(text), -1)
