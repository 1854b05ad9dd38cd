"""Where a parameter's state is kept."""

from collections.abc import Iterable, Sequence
from typing import Any

from shampoo_ref.algorithms.method import Method
from shampoo_ref.backend import Array, Backend
from shampoo_ref.runtime.layout import Slot


def state_device(backend: Backend, method: Method, device: Any) -> Any:
    """`device` is the parameter's."""
    wanted, dtype = method.state_device, method.state_dtype
    if wanted is None and backend.has_dtype(dtype, device):
        return device
    try:
        found = backend.find_device(wanted)
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"state_device={wanted!r} cannot be used: {error}") from None
    if not backend.has_dtype(dtype, found):
        raise TypeError(
            f"device {found} has no {dtype}, which exact state needs. Pass another state_device, "
            'or state_dtype="float32" to trade exactness for speed'
        )
    return found


def state_devices(
    backend: Backend, methods: Sequence[Method], slots: Iterable[Slot], params: Iterable[Array]
) -> list[Any]:
    pairs = zip(slots, params, strict=True)
    return [state_device(backend, methods[slot.group], backend.device(x)) for slot, x in pairs]
