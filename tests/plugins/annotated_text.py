"""Operators with `opserve.Text`, and some that lack it."""

import numpy as np

import opserve


@opserve.op(shape="(n)->(n)", dtypes="string")
def upper_case(items: opserve.Text):
    return [item.upper() for item in items]


@opserve.op(shape="(n)->(n)", dtypes="string")
def upper_case_unmarked(items):
    return [item.upper() for item in items]


@opserve.op(shape="(n)->(n)", dtypes="int64")
def encoded_length_unmarked(items):
    return np.array([len(item.encode()) for item in items])


@opserve.op(dtypes="string")
def joined_texts(glue: opserve.Text | None = None, *parts: opserve.Text):
    return ("" if glue is None else glue.item()).join(part.item() for part in parts)


@opserve.op(shape="(n),(n)->(n)", dtypes="float32")
def letters_times(items: opserve.Text, weight):
    return np.float32([*map(len, items)]) * weight


@letters_times.register_backward
def _(grad, items):
    return None, np.float32([*map(len, items)]) * grad
