"""Parameter groups: their options as methods, and their parameters as slots."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from shampoo_ref.algorithms.declarations import as_builtin
from shampoo_ref.algorithms.method import Method
from shampoo_ref.runtime.checkpoint import (
    FORMAT_VERSION,
    CheckpointError,
    check_options,
    check_version,
)
from shampoo_ref.runtime.layout import Slot

Group = dict[str, Any]

_TYPO_SIMILARITY = 0.85


def defaults(method: Method) -> Group:
    """A group also carries what a checkpoint needs, as some savers keep no other top-level key."""
    return method.values() | {
        "algorithm": type(method).__name__,
        "format_version": FORMAT_VERSION,
        "skipped_steps": 0,
    }


def read_method(method_class: type[Method], group: Mapping[str, Any]) -> Method:
    known = method_class.declarations()
    return method_class.create(**{name: value for name, value in group.items() if name in known})


def refresh_method(method: Method, group: Group) -> Method:
    """Follow what a scheduler has written into the group."""
    changed = {
        name: group[name]
        for name, value in vars(method).items()
        if group[name] is not value and as_builtin(group[name]) != value
    }
    return method.updated(changed) if changed else method


def check_for_typos(method_class: type[Method], group: Group) -> None:
    """Torch lets a group hold any key, so only one that nearly spells an option is refused."""
    known = method_class.declarations()
    for key in group.keys() - known.keys():
        if near := difflib.get_close_matches(str(key), known, n=1, cutoff=_TYPO_SIMILARITY):
            raise TypeError(f"a parameter group has no option {key!r}. Did you mean {near[0]!r}?")


def place(
    groups: Sequence[Group], methods: Sequence[Method], known: Mapping[torch.Tensor, Slot]
) -> dict[torch.Tensor, Slot]:
    """A slot for each distinct parameter. One that is `known` keeps the shape that it had."""
    slots: dict[torch.Tensor, Slot] = {}
    for number, (group, method) in enumerate(zip(groups, methods, strict=True)):
        for position, param in enumerate(group["params"]):
            if param in known:
                slots[param] = known[param]._replace(group=number)
            elif param not in slots:
                name = group["param_names"][position] if "param_names" in group else len(slots)
                slots[param] = Slot.create(str(name), param.shape, method, number)
    return slots


def by_key(groups: Sequence[Group], saved_groups: Sequence[Group]) -> dict[Any, torch.Tensor]:
    """Our parameters, by their keys in a state dict."""
    return {
        key: param
        for group, saved in zip(groups, saved_groups, strict=True)
        for key, param in zip(saved["params"], group["params"], strict=True)
    }


def check_saved(
    groups: Sequence[Group], methods: Sequence[Method], saved_groups: Sequence[Group]
) -> None:
    """Check a state dict's groups against ours."""
    sizes, saved_sizes = ([len(group["params"]) for group in of] for of in (groups, saved_groups))
    if sizes != saved_sizes:
        raise CheckpointError(
            f"the checkpoint's groups have {saved_sizes} parameters, but ours have {sizes}"
        )
    for number, (group, method, saved) in enumerate(
        zip(groups, methods, saved_groups, strict=True)
    ):
        where, algorithm = f"group {number}", saved.get("algorithm", "another optimizer")
        if algorithm != type(method).__name__:
            check_options(method, algorithm, {}, where)
        check_version(saved.get("format_version"))
        check_options(method, algorithm, read_method(type(method), saved).settings(), where)
        names, saved_names = group.get("param_names", []), saved.get("param_names", [])
        if names != saved_names and sorted(names) == sorted(saved_names):
            raise CheckpointError(f"{where} lists its parameters in another order than was saved")
