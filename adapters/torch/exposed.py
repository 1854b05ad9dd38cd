"""The state as Torch expects to see it: a flat dict of tensors for each parameter."""

from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch

from shampoo_ref.algorithms.method import Method
from shampoo_ref.runtime.checkpoint import CheckpointError, check_entries, check_shape
from shampoo_ref.runtime.layout import Slot
from shampoo_ref.runtime.state import ParameterState, templates


class StateView(MutableMapping[Any, Any]):
    """`optimizer.state`. The stacks come apart when it is used, and reform at the next step."""

    def __init__(self, expose: Callable[[], dict[Any, Any]]) -> None:
        self._expose = expose

    def __getitem__(self, param: Any) -> Any:
        return self._expose()[param]

    def __setitem__(self, param: Any, value: Any) -> None:
        self._expose()[param] = value

    def __delitem__(self, param: Any) -> None:
        del self._expose()[param]

    def __contains__(self, param: object) -> bool:
        return param in self._expose()

    def __iter__(self) -> Iterator[Any]:
        return iter(self._expose())

    def __len__(self) -> int:
        return len(self._expose())

    def __repr__(self) -> str:
        return repr(self._expose())

    def get(self, param: Any, default: Any = None) -> Any:
        return self._expose().get(param, default)


def flatten(slot: Slot, state: ParameterState, device: Any) -> dict[str, Any]:
    shape = torch.tensor(slot.tiling.shape, dtype=torch.int64, device=device)
    return {"step": torch.tensor(state.steps), "shape": shape} | {
        _key(name, number): array
        for number, region in enumerate(state.regions)
        for name, array in region.items()
    }


def unflatten(
    method: Method, slot: Slot, flat: dict[str, Any]
) -> tuple[ParameterState, dict[str, Any]]:
    """The checked state in `flat`, and whatever else a wrapping optimizer has put there."""
    rest = dict(flat)
    try:
        shape = rest.pop("shape")
        check_shape(slot, slot.tiling.shape if shape.is_meta else shape.tolist())
        regions = tuple(
            {name: rest.pop(_key(name, number)) for name in entries}
            for number, entries in enumerate(templates(method, slot))
        )
        state = ParameterState(int(rest.pop("step")), regions)
    except KeyError as error:
        raise CheckpointError(f"the state of parameter {slot.name!r} lacks {error}") from None
    check_entries(method, slot, state)
    return state, rest


def _key(name: str, region: int) -> str:
    return f"{name}:{region}" if region else name
