"""How the theory takes its arguments: numbers by the options' rules, arrays from any backend."""

from typing import Any

import array_api_compat
import numpy as np

from shampoo_ref.algorithms.declarations import Rule, as_builtin
from shampoo_ref.backend import Array, Backend

HOST = Backend(array_api_compat.array_namespace(np.empty(0)))


def checked(name: str, value: Any, rule: Rule) -> Any:
    """`value` in Python's own types, or an error that names it."""
    value = as_builtin(value)
    if not rule.accepts(value):
        raise ValueError(f"{name} must be {rule.allowed}; got {value!r}")
    return value


def on_host(name: str, array: Array) -> Array:
    """Any backend's dense, real array, in NumPy's float64."""
    if not array_api_compat.is_array_api_obj(array) or getattr(array, "is_sparse", False):
        raise TypeError(f"{name} must be a dense array; got {type(array).__name__}")
    xp = array_api_compat.array_namespace(array)
    if not xp.isdtype(array.dtype, "real floating"):
        raise TypeError(f"{name} must be real floating point; got dtype {array.dtype}")
    if hasattr(array, "detach"):  # An array that records gradients refuses to be exported.
        array = array.detach()
    if xp.finfo(array.dtype).bits < 32:  # NumPy has no bfloat16.
        array = xp.astype(array, xp.float32)
    try:
        exported = np.asarray(array)
    except TypeError:  # A GPU's arrays refuse an implicit copy.
        exported = np.asarray(array_api_compat.to_device(array, "cpu"))
    return exported.astype(np.float64, copy=False)
