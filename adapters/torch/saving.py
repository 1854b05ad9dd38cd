"""State dicts and portable checkpoints. Both cover every block, whichever process holds it."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from shampoo_ref.adapters.torch import group_format, groups
from shampoo_ref.adapters.torch.backend import BACKEND
from shampoo_ref.adapters.torch.distributed import tensors
from shampoo_ref.adapters.torch.exposed import flatten, saved_shape, take_entries, unflatten
from shampoo_ref.adapters.torch.store import Store
from shampoo_ref.runtime.checkpoint import Checkpoint, CheckpointError, SavedParameter, capture
from shampoo_ref.runtime.resume import adopt, check_shape, saved_tiling, take_share
from shampoo_ref.runtime.state import State


def gather_state_dict(
    store: Store, param_groups: Sequence[groups.Group], state_dict: dict[str, Any], to: str
) -> None:
    """Put every block's state in place of this process's, sharded only if the parameter is."""
    state = state_dict["state"]
    state_dict["param_groups"] = list(
        map(group_format.packed, store.methods, state_dict["param_groups"])
    )
    for key, param in groups.by_key(param_groups, state_dict["param_groups"]).items():
        if param in store.divisions.by_param and "step" in state.get(key, {}):
            slot = store.slots[param]
            method = store.methods[slot.group]
            held, others = unflatten(method, slot, state[key])
            gathered = store.divisions.gather_state(param, held, to)
            state[key] = others | flatten(slot, gathered, _first_device(gathered.regions))


def read_state_dict(
    store: Store, param_groups: Sequence[groups.Group], state_dict: Mapping[str, Any]
) -> tuple[list[groups.Group], dict[Any, Any]]:
    """The groups, and a checked copy of this process's part of the state, on its devices."""
    if missing := {"param_groups", "state"} - state_dict.keys():
        raise CheckpointError(f"this is not an optimizer's state dict: it lacks {min(missing)!r}")
    saved_groups = groups.read_saved(store.methods[0], state_dict["param_groups"])
    groups.check_saved(param_groups, store.methods, list(store.slots.values()), saved_groups)
    options = list(map(groups.saved_options, store.methods, saved_groups))
    loaded = dict(state_dict["state"])
    if any(tensors.is_sharded(value) for flat in loaded.values() for value in flat.values()):
        store.divisions.meet("load_state_dict")
    for key, param in groups.by_key(param_groups, saved_groups).items():
        flat = {name: tensors.whole(value) for name, value in loaded.pop(key, {}).items()}
        if param not in store.slots:
            if flat:
                raise CheckpointError("a lazy parameter has no shape yet: load the model first")
            continue
        slot = store.slots[param]
        method, shape = store.methods[slot.group], slot.tiling.shape
        others: dict[str, Any] = {}
        saved = SavedParameter(type(method).__name__, options[slot.group], shape, 0, ())
        if flat:
            check_shape(slot, saved_shape(slot, flat))
            count = len(saved_tiling(slot.name, shape, saved.options).regions)
            (steps, regions), others = take_entries(method, slot, flat, count)
            saved = saved._replace(steps=steps, regions=regions)
        if (whole := adopt(method, slot, saved)) is not None:
            device = store.device_of(param)
            loaded[param] = others | flatten(slot, take_share(BACKEND, slot, whole, device), device)
    return list(map(groups.loaded_group, store.methods, saved_groups)), loaded


def checkpoint(store: Store, skipped_steps: int) -> Checkpoint:
    store.require_whole()
    store.divisions.meet("checkpoint or save")
    exposed, state = store.expose(), State(tuple(slot.whole() for slot in store.slots.values()))
    for member, (param, slot) in enumerate(store.slots.items()):
        if "step" in exposed.get(param, ()):
            method = store.methods[slot.group]
            held, _ = unflatten(method, slot, exposed[param])
            state.put(member, store.divisions.gather_state(param, held, "host"))
    state.skipped_steps = skipped_steps
    return capture(BACKEND, store.methods, state)


def _first_device(regions: Sequence[Mapping[str, Tensor]]) -> Any:
    return next((array.device for region in regions for array in region.values()), "cpu")
