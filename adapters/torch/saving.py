"""State dicts and portable checkpoints. Both cover every block, whichever process holds it."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shampoo_ref.adapters.torch import groups
from shampoo_ref.adapters.torch.backend import BACKEND
from shampoo_ref.adapters.torch.distributed import ranks
from shampoo_ref.adapters.torch.groups import packed
from shampoo_ref.adapters.torch.state import Store, flatten, saved_shape, take_entries
from shampoo_ref.algorithms.declarations import as_builtin, without
from shampoo_ref.runtime.checkpoint import Checkpoint, CheckpointError, SavedParameter
from shampoo_ref.runtime.resume import adopt, check_shape, saved_tiling, take_share
from shampoo_ref.runtime.run import Run, Summary, summarize
from shampoo_ref.runtime.state import Logbook, ParameterState


def fill_state_dict(
    store: Store, param_groups: Sequence[groups.Group], state_dict: dict[str, Any], to: str | None
) -> None:
    """Put in every block's state, sharded only if the parameter is. With no `to`, put in none."""
    state_dict["param_groups"] = list(map(packed, store.methods, state_dict["param_groups"]))
    if to is None:
        state_dict["state"] = {}
        return
    flats = store.hand_over()
    for key, param in groups.by_key(param_groups, state_dict["param_groups"]).items():
        if param not in flats:
            continue
        flat, held = flats[param], param in store.members and store.state.held(store.members[param])
        if held and param in store.divisions.by_param:
            gathered = store.divisions.gather_state(param, held, to)
            flat |= flatten(store.slots[param], gathered, _first_device(gathered.regions))
        state_dict["state"][key] = flat


def read_state_dict(
    store: Store, param_groups: Sequence[groups.Group], state_dict: Mapping[str, Any]
) -> tuple[list[groups.Group], dict[Any, Any]]:
    """The groups, and a checked copy of this process's part of the state, on its devices."""
    missing = {"param_groups", "state"} - state_dict.keys()
    if missing:
        raise CheckpointError(f"this is not an optimizer's state dict: it lacks {min(missing)!r}")
    saved_groups = groups.read_saved(store.methods[0], state_dict["param_groups"])
    groups.check_saved(param_groups, store.methods, list(store.slots.values()), saved_groups)
    options = list(map(groups.saved_options, store.methods, saved_groups))
    loaded = dict(state_dict["state"])
    if any(ranks.is_sharded(value) for flat in loaded.values() for value in flat.values()):
        store.divisions.meet("load_state_dict")
    for key, param in groups.by_key(param_groups, saved_groups).items():
        flat = {name: ranks.whole(value) for name, value in loaded.pop(key, {}).items()}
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
            count = len(saved_tiling(method, slot.name, shape, saved.options).regions)
            (steps, regions), others = take_entries(method, slot, flat, count)
            saved = saved._replace(steps=steps, regions=regions)
        whole = adopt(method, slot, saved)
        if whole is not None:
            device = store.device_of(param)
            loaded[param] = others | flatten(slot, take_share(BACKEND, slot, whole, device), device)
    return list(map(groups.loaded_group, store.methods, saved_groups)), loaded


class TorchRun(Run):
    """It covers every block, whichever process holds it."""

    def __init__(self, store: Store) -> None:
        devices = list(map(store.device_of, store.slots))
        super().__init__(BACKEND, store.methods, store.state, devices)
        self.store, self.params, self.divisions = store, list(store.slots), store.divisions

    def summary(self) -> Summary:
        pairs = zip(self.params, self.state.slots, strict=True)
        return summarize(self.methods, [slot for param, slot in pairs if param.requires_grad])

    def checkpoint(self) -> Checkpoint:
        for param in self.params:
            self.store.allocate(param)
        return super().checkpoint()

    def whole(self, member: int, held: ParameterState) -> ParameterState:
        return self.divisions.gather_state(self.params[member], held, "host")

    def logbook(self) -> Logbook:
        if not self.divisions.by_param:
            return self.state.logbook
        mine = {
            name: {key: values.tolist() for key, values in page.items()}
            for name, page in self.state.logbook.items()
        }
        book: Logbook = {}
        for theirs in self.divisions.meeting().share(mine).values():
            for name, page in theirs.items():
                merged = book.setdefault(name, {})
                for key, values in page.items():  # Each rank has NaN for the others' blocks.
                    merged[key] = np.fmax(merged.get(key, np.nan), values)
        return book


def _first_device(regions: Sequence[Mapping[str, Tensor]]) -> Any:
    return next((array.device for region in regions for array in region.values()), "cpu")


# Load a distributed checkpoint whose keys or shapes are not those of the optimizer's state.

ByName = Mapping[str, dict[str, Any]]


def load_by_name(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, saved: Mapping[str, Any]
) -> None:
    """Load the optimizer's part of a distributed checkpoint that has been read whole.

    `saved` may be plain or flattened, as Torch's `dcp_to_torch_save` gives it. Parameters are
    matched by their names in `model`, and every option in the file is checked.
    """
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    states, groups = _from_plain(saved) if "param_groups" in saved else _from_flattened(saved)
    ours: Any = get_optimizer_state_dict(model, optimizer)["param_groups"]
    names = [name for group in ours for name in group["params"]]
    for name in names:
        if name not in groups:
            raise CheckpointError(f"the checkpoint has no optimizer state for parameter {name!r}")
    saved_groups = [part for group in ours for part in _as_saved(group, groups)]
    state = {name: states[name] for name in names if name in states}
    optimizer.load_state_dict({"state": state, "param_groups": saved_groups})


def _as_saved(group: Mapping[str, Any], groups: ByName) -> list[dict[str, Any]]:
    """One of our groups with the saved options. It falls apart if its parameters' differ."""
    names = group["params"]

    def options_at(place: int) -> dict[str, Any]:
        options = without(groups[names[place]], "params", "param_names")
        return {name: as_builtin(value) for name, value in options.items()}

    parts = []
    for _, alike in itertools.groupby(range(len(names)), options_at):
        places = list(alike)
        part = without(groups[names[places[0]]], "param_names")
        for key in group.keys() & {"params", "param_names"}:
            part[key] = [group[key][place] for place in places]
        parts.append(part)
    return parts


def _from_plain(saved: Mapping[str, Any]) -> tuple[ByName, ByName]:
    """Each parameter's state, and its group."""
    groups = {name: group for group in saved["param_groups"] for name in group["params"]}
    return saved.get("state", {}), groups


def _from_flattened(saved: Mapping[str, Any]) -> tuple[ByName, ByName]:
    """The same, from keys such as "state.fc.weight.momentum" and "param_groups.fc.weight.lr"."""
    found: dict[str, dict[str, dict[str, Any]]] = defaultdict(lambda: defaultdict(dict))
    for key, value in saved.items():
        kind, _, rest = key.partition(".")
        name, _, entry = rest.rpartition(".")
        found[kind][name][entry] = value
    return found["state"], found["param_groups"]
