"""Load a distributed checkpoint whose keys or shapes are not those of the optimizer's state."""

import itertools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from shampoo_ref.algorithms.declarations import as_builtin, without
from shampoo_ref.runtime.checkpoint import CheckpointError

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
