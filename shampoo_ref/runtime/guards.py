"""Refuse bad input before anything changes, with an error that names the parameter."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from shampoo_ref.algorithms.method import Method
from shampoo_ref.backend import Backend
from shampoo_ref.backend.aliases import Array
from shampoo_ref.runtime.state import Slot
from shampoo_ref.runtime.summary import format_bytes, summarize

_UNCHANGED = 'Nothing has changed; on_nonfinite="skip" skips such steps'


class NonFiniteError(ValueError):
    """A step met a NaN or an overflow. No parameter and no state has changed."""


def check_array(backend: Backend, array: Any, name: str, role: str = "parameter") -> None:
    if not backend.is_dense(array):
        library = backend.xp.__name__.removeprefix("array_api_compat.")
        layout = getattr(array, "layout", None)
        raise TypeError(
            f"{role} {name!r} must be a dense {library} array; got {type(array).__name__}"
            + (f" with layout {layout}" if layout else "")
        )
    if not _is_real(backend.xp, array.dtype):
        raise TypeError(f"{role} {name!r} must be real floating point; got dtype {array.dtype}")


def check_pair(backend: Backend, slot: Slot, param: Array, grad: Array) -> Any:
    """Check a parameter and its gradient, and return their device."""
    name, shape = slot.name, slot.tiling.shape
    check_array(backend, param, name)
    check_array(backend, grad, name, "the gradient of parameter")
    if param.shape != shape:
        raise ValueError(
            f"parameter {name!r} has shape {tuple(param.shape)}, but had shape {shape} when the "
            "optimizer was built"
        )
    if grad.shape != shape:
        raise ValueError(
            f"the gradient of parameter {name!r} has shape {tuple(grad.shape)}; expected {shape}"
        )
    device = backend.device(param)
    if backend.device(grad) != device:
        raise ValueError(
            f"parameter {name!r} is on device {device}, but its gradient is on "
            f"{backend.device(grad)}"
        )
    return device


def in_order(slots: Sequence[Slot], arrays: Mapping[str, Any], what: str) -> list[Any]:
    """The named arrays in the order of `slots`, which must have just those names."""
    names = [slot.name for slot in slots]
    check_names(names, arrays, what)
    return [arrays[name] for name in names]


def check_names(names: Sequence[str], arrays: Mapping[str, Any], what: str) -> None:
    if (known := set(names)) != arrays.keys():
        missing = [name for name in names if name not in arrays]
        unknown = [name for name in arrays if name not in known]
        problems = [f"there is none for parameter {name!r}" for name in missing[:3]]
        problems += [f"{name!r} is not a parameter" for name in unknown[:3]]
        raise ValueError(
            f"the {what} do not match the optimizer's parameters: {'; '.join(problems)}"
        )


def check_capacity(
    backend: Backend, methods: Sequence[Method], slots: Sequence[Slot], devices: Sequence[Any]
) -> None:
    """Refuse, without allocating it, state that its method or its device cannot hold."""
    for device in {repr(device): device for device in devices}.values():
        here = [slot for slot, other in zip(slots, devices, strict=True) if other == device]
        for dtype in {methods[slot.group].state_dtype for slot in here}:
            if not backend.has_dtype(dtype, device):
                raise TypeError(
                    f"device {device} has no {dtype}, which exact state needs. Pass "
                    'state_dtype="float32" to trade exactness for speed'
                )
        summary, memory = summarize(methods, here), backend.memory(device)
        if summary.state_bytes > memory:
            largest = max(summary.parameters, key=lambda parameter: parameter.state_bytes)
            raise MemoryError(
                f"the state needs {format_bytes(summary.state_bytes)}, of which parameter "
                f"{largest.name!r} takes {format_bytes(largest.state_bytes)}, but the device has "
                f"{format_bytes(memory)}. Lower block_size or max_dim"
            )


def is_finite(backend: Backend, array: Array) -> bool:
    return backend.holds(backend.xp.all(backend.xp.isfinite(array)))


def nonfinite_error(
    backend: Backend, method: Method, name: str, param: Array, grad: Array, entry: str
) -> NonFiniteError:
    """Say why the step made `entry` non-finite for this parameter."""
    if not is_finite(backend, grad):
        return nonfinite_gradient(name)
    if param is not None and method.needs_params and not is_finite(backend, param):
        return NonFiniteError(f"parameter {name!r} contains NaN or inf. {_UNCHANGED}")
    return nonfinite_result(method, name, entry)


def nonfinite_gradient(name: str) -> NonFiniteError:
    return NonFiniteError(f"the gradient of parameter {name!r} contains NaN or inf. {_UNCHANGED}")


def nonfinite_result(method: Method, name: str, entry: str) -> NonFiniteError:
    hint = ' state_dtype="float64" has a wider range.' * (method.state_dtype == "float32")
    return NonFiniteError(
        f"the {entry} of parameter {name!r} is not finite: it overflowed or underflowed "
        f"{method.state_dtype}, or a solver failed to converge.{hint} {_UNCHANGED}"
    )


@functools.cache
def _is_real(xp: Any, dtype: Any) -> bool:
    try:
        return bool(xp.isdtype(dtype, "real floating"))
    except TypeError:  # A dtype that the library does not know as its own.
        return False
