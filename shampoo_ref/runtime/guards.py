"""Refuse bad input before anything changes, with an error that names the parameter."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from shampoo_ref.algorithms.method import Method
from shampoo_ref.backend import Array, Backend
from shampoo_ref.runtime.layout import Slot

_UNCHANGED = 'Nothing has changed; on_nonfinite="skip" skips such steps'


class BadStepError(ValueError):
    """A step that `on_nonfinite="skip"` skips."""


class NonFiniteError(BadStepError):
    """A step met a NaN or an overflow. No parameter and no state has changed."""


def check_array(backend: Backend, array: Any, name: str, role: str = "parameter") -> None:
    if not backend.is_dense(array):
        library = backend.xp.__name__.removeprefix("array_api_compat.")
        layout = getattr(array, "layout", None)
        raise TypeError(
            f"{role} {name!r} must be a dense {library} array; got {type(array).__name__}"
            + (f" with layout {layout}" if layout else "")
        )
    if not is_real(backend.xp, array.dtype):
        raise TypeError(f"{role} {name!r} must be real floating point; got dtype {array.dtype}")


def check_pair(
    backend: Backend, slot: Slot, param: Array, grad: Array, role: str = "gradient"
) -> Any:
    """Check a parameter and its gradient, or another array like it, and return their device."""
    name, shape = slot.name, slot.tiling.shape
    check_array(backend, param, name)
    check_array(backend, grad, name, f"the {role} of parameter")
    if param.shape != shape:
        raise ValueError(
            f"parameter {name!r} has shape {tuple(param.shape)}, but had shape {shape} when the "
            "optimizer was built"
        )
    if grad.shape != shape:
        raise ValueError(
            f"the {role} of parameter {name!r} has shape {tuple(grad.shape)}; expected {shape}"
        )
    device = backend.device(param)
    if backend.device(grad) != device:
        raise ValueError(
            f"parameter {name!r} is on device {device}, but its {role} is on {backend.device(grad)}"
        )
    return device


def check_extras(method: Method, given: Mapping[str, Any]) -> None:
    algorithm = type(method).__name__
    if not isinstance(given, Mapping):
        raise TypeError(f"extras must be a dict from names to inputs; got {type(given).__name__}")
    for name in sorted(given.keys() - method.extras.keys()):
        raise TypeError(f"{algorithm} takes no extra {name!r}. It takes {list(method.extras)}")
    for name, kind in method.extras.items():
        if given.get(name) is None:
            form = "a number" if kind == "number" else "an array like each parameter"
            raise TypeError(f"each step of {algorithm} needs the extra {name!r}, which is {form}")


def check_number(value: Any, name: str) -> None:
    is_complex = "complex" in str(getattr(value, "dtype", ""))
    if is_complex:
        raise TypeError(f"the extra {name!r} must be real; got dtype {value.dtype}")
    if not (isinstance(value, int | float) or getattr(value, "shape", None) == ()):
        found = f"shape {tuple(value.shape)}" if hasattr(value, "shape") else type(value).__name__
        raise TypeError(f"the extra {name!r} must be one number; got {found}")


def in_order(slots: Sequence[Slot], arrays: Mapping[str, Any], what: str) -> list[Any]:
    """The named arrays in the order of `slots`, which must have just those names."""
    names = [slot.name for slot in slots]
    check_names(names, arrays, what)
    return [arrays[name] for name in names]


def check_names(names: Sequence[str], arrays: Mapping[str, Any], what: str) -> None:
    known = set(names)
    if known != arrays.keys():
        missing = [name for name in names if name not in arrays]
        unknown = [name for name in arrays if name not in known]
        problems = [f"there is none for parameter {name!r}" for name in missing[:3]]
        problems += [f"{name!r} is not a parameter" for name in unknown[:3]]
        raise ValueError(
            f"the {what} do not match the optimizer's parameters: {'; '.join(problems)}"
        )


def check_writable(backend: Backend, param: Array, name: str) -> None:
    if not getattr(getattr(param, "flags", None), "writeable", True):
        raise ValueError(f"parameter {name!r} is read-only, so it cannot change in place")
    strides = backend.strides(param)
    if 0 in strides and 0 not in param.shape:
        for axis, stride in enumerate(strides):
            if stride == 0 and param.shape[axis] > 1:
                raise ValueError(
                    f"parameter {name!r} repeats the same memory along axis {axis}, as after "
                    "expand or broadcast_to, so it cannot change in place. Make it a copy"
                )


def is_finite(backend: Backend, array: Array) -> bool:
    xp = backend.xp
    return not is_real(xp, array.dtype) or backend.holds(xp.all(xp.isfinite(array)))


def require_finite(backend: Backend, array: Array, extra: str, parameter: str = "") -> None:
    """For a step that is not finite, of which this extra input may be the cause."""
    if not is_finite(backend, array):
        owner = f" of parameter {parameter!r}" if parameter else ""
        raise nonfinite_input(f"the extra {extra!r}{owner}")


def nonfinite_error(
    backend: Backend, method: Method, name: str, param: Array, grad: Array, entry: str
) -> NonFiniteError:
    """Say why the step made `entry` non-finite for this parameter."""
    if not is_finite(backend, grad):
        return nonfinite_gradient(name)
    if param is not None and method.needs_params and not is_finite(backend, param):
        return nonfinite_input(f"parameter {name!r}")
    return nonfinite_result(method, name, entry, backend.solver_message)


def nonfinite_gradient(name: str) -> NonFiniteError:
    return nonfinite_input(f"the gradient of parameter {name!r}")


def nonfinite_input(what: str) -> NonFiniteError:
    return NonFiniteError(f"{what} contains NaN or inf. {_UNCHANGED}")


def nonfinite_result(method: Method, name: str, entry: str, said: str) -> NonFiniteError:
    hint = f" A solver said: {said.rstrip('.')}." if said else ""
    if method.state_dtype == "float32":
        hint += ' state_dtype="float64" has a wider range.'
    return NonFiniteError(
        f"the {entry} of parameter {name!r} is not finite: it overflowed or underflowed "
        f"{method.state_dtype}, or a solver failed to converge.{hint} {_UNCHANGED}"
    )


def overflow_error(name: str, dtype: Any) -> NonFiniteError:
    return NonFiniteError(
        f"the update would overflow parameter {name!r}, whose dtype is {dtype}. Lower lr, or keep "
        f"the parameter in a wider dtype. {_UNCHANGED}"
    )


@functools.cache
def is_real(xp: Any, dtype: Any) -> bool:
    try:
        return bool(xp.isdtype(dtype, "real floating"))
    except TypeError:  # A dtype that the library does not know as its own.
        return False
