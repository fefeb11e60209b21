"""msgpack with arrays in it. Both sides of the oracle use this, under different versions of NumPy."""

import msgpack
import numpy as np


def pack(value):
    return msgpack.packb(value, default=lambda x: {"array": [x.dtype.name, x.shape, x.tobytes()]})


def _restore(mapping):
    if "array" not in mapping:
        return mapping
    dtype, shape, data = mapping["array"]
    return np.frombuffer(data, dtype).reshape(shape)


def unpack(data):
    return msgpack.unpackb(data, object_hook=_restore)
