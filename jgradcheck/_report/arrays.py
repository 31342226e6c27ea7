"""A witness's arguments in JSON: lists, tuples and dictionaries, around arrays and plain values."""

import base64
import json
import math
from typing import Any

import numpy as np


def encode(value: Any) -> Any:
    """Convert a value to data that JSON can hold.

    Lists, tuples and dictionaries keep their type. Any other pytree becomes a dictionary from paths
    to leaves, and any other object becomes None.
    """
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is float:
        return {"float": value if math.isfinite(value) else json.dumps(value)}
    if type(value) is complex:
        return {"complex": [encode(value.real), encode(value.imag)]}
    if type(value) in (list, tuple):
        return {type(value).__name__: list(map(encode, value))}
    if type(value) is dict:
        return {"dict": [[encode(key), encode(item)] for key, item in value.items()]}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OUS":
        data = base64.b64encode(value.tobytes()).decode()
        return {"array": {"dtype": value.dtype.name, "shape": list(value.shape), "base64": data}}
    return _encode_with_jax(value)


def _encode_with_jax(value: Any) -> Any:
    import jax

    from jgradcheck._runtime.host import to_host

    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return {"key": [str(jax.random.key_impl(value)), encode(jax.random.key_data(value))]}
    if isinstance(value, jax.Array | jax.Ref):
        return encode(to_host(value[...]))
    if jax.tree_util.all_leaves([value]):
        return None
    return encode({jax.tree_util.keystr(keys): x for keys, x in jax.tree.leaves_with_path(value)})


def decode(data: Any) -> Any:
    """The inverse of `encode`, except that arrays come back as NumPy arrays.

    Damaged data raises one of several built-in errors, which the caller turns into a `ValueError`.
    """
    if data is None or type(data) in (bool, int, str):
        return data
    ((kind, content),) = data.items()
    if kind == "float":
        return float(content)
    if kind == "complex":
        return complex(*map(decode, content))
    if kind in ("list", "tuple"):
        return (list if kind == "list" else tuple)(map(decode, content))
    if kind == "dict":
        return {decode(key): decode(item) for key, item in content}
    if kind == "key":
        import jax

        return jax.random.wrap_key_data(decode(content[1]), impl=content[0])
    import ml_dtypes  # noqa: F401 (It tells NumPy the names of bfloat16 and its relatives.)

    values = np.frombuffer(base64.b64decode(data["array"]["base64"]), np.dtype(content["dtype"]))
    return values.reshape(content["shape"]).copy()
