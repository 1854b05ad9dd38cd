"""The state as Torch expects to see it: a flat dict of tensors for each parameter."""

from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch

from shampoo_ref.algorithms.method import Method
from shampoo_ref.backend import Shape
from shampoo_ref.runtime.carry import CARRY
from shampoo_ref.runtime.checkpoint import CheckpointError
from shampoo_ref.runtime.layout import Slot
from shampoo_ref.runtime.resume import check_entries, check_shape, follow_dtype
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
    check_shape(slot, saved_shape(slot, flat))
    state, rest = take_entries(method, slot, flat, len(slot.share))
    state = state._replace(regions=follow_dtype(slot, state.regions))
    check_entries(method, slot, state)
    return state, rest


def saved_shape(slot: Slot, flat: dict[str, Any]) -> Shape:
    if missing := {"shape", "step"} - flat.keys():
        raise CheckpointError(f"the state of parameter {slot.name!r} lacks {min(missing)!r}")
    return slot.tiling.shape if flat["shape"].is_meta else tuple(flat["shape"].tolist())


def take_entries(
    method: Method, slot: Slot, flat: dict[str, Any], count: int
) -> tuple[ParameterState, dict[str, Any]]:
    """Whatever `flat` has of our entries, for this many regions, and the rest of it."""
    rest = {key: value for key, value in flat.items() if key not in ("shape", "step")}
    names = dict.fromkeys(name for entries in templates(method, slot) for name in (*entries, CARRY))
    regions = tuple(
        {name: rest.pop(_key(name, number)) for name in names if _key(name, number) in rest}
        for number in range(count)
    )
    return ParameterState(int(flat["step"]), regions), rest


def _key(name: str, region: int) -> str:
    return f"{name}:{region}" if region else name
