"""Operators on text. A "string" tensor is NumPy's StringDType, and a "bytes" one holds `bytes` objects."""

import zlib

import numpy as np

import opserve


@opserve.op(shape="(n)->(n)", dtypes="int64")
def count_words(text: opserve.Text):
    """The number of words in each line.

    Args:
        text: Lines of text. White space parts their words.
    """
    return np.array([len(line.split()) for line in text])


@opserve.op(shape="(n)->(n,?)", dtypes="int64")
def hash_words(text: opserve.Text, *, buckets: int):
    """Each word as a number from 1 to `buckets` - 1. Lines are padded with 0 to the longest.

    Args:
        text: Lines of text.
        buckets: How many numbers there are. Two words may get the same one.

    Example:
        hash_words(["to be or not to be", "that is"], buckets=100)
    """
    rows = [[1 + zlib.crc32(word.encode()) % (buckets - 1) for word in line.split()] for line in text]
    width = max(map(len, rows), default=0)
    return np.array([row + [0] * (width - len(row)) for row in rows], "int64").reshape(len(rows), width)


@opserve.op(shape="(n)->(n)", dtypes="string")
def unzip_text(data):
    r"""Decompress each item of bytes with zlib, and read it as UTF-8.

    Args:
        data: Compressed items, of the dtype bytes.

    Example:
        unzip_text([b"x\x9c\xcb\xc8\x04\x00\x01;\x00\xd2"])
    """
    try:
        return [zlib.decompress(item).decode() for item in data]
    except (zlib.error, UnicodeError) as error:
        raise opserve.InvalidInput(f"an item isn't compressed text: {error}") from None
