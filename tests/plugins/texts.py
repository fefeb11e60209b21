"""Operators for the tests of text."""

import numpy as np

import opserve


@opserve.op
def echo(data):
    return data


@opserve.op(shape="()->()", dtypes="string")
def repeat_text(text, *, times: int):
    return text.item() * times


@opserve.op(shape="(n),(words)->(n)", dtypes="int64")
def look_up(text, vocabulary):
    return np.array([vocabulary.tolist().index(word) for word in text])


@opserve.op(trace=True)
def words_times(text, weight):
    return opserve.get_op("count_words")(text).astype(weight.dtype) * weight


@opserve.op(trace=True)
def traced_double(data):
    return 2 * data


@opserve.op(shape="(...)->(...)")
def plain_tanh(data):
    return np.tanh(data)


@opserve.op(shape="(n)->()", dtypes="string")
def joined_by(text: opserve.Text, *, separator: str = "-"):
    return separator.join(text.tolist())


@opserve.op(trace=True)
def chatty(data):
    print(end="")
    return data
