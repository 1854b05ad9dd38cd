"""Parameter groups: their options as methods, and their parameters as slots."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from shampoo_ref.adapters.torch import group_format
from shampoo_ref.algorithms.declarations import as_builtin, without
from shampoo_ref.algorithms.method import Method
from shampoo_ref.runtime import foreign
from shampoo_ref.runtime.checkpoint import CheckpointError
from shampoo_ref.runtime.layout import Slot, narrow_name, unwrapped
from shampoo_ref.runtime.resume import check_algorithm, check_grouping

Group = dict[str, Any]

_UNSEEN = object()


def defaults(method: Method) -> Group:
    """A group also carries what a checkpoint needs, as some savers keep no other top-level key."""
    return method.values() | {
        "algorithm": type(method).__name__,
        "format_version": group_format.FORMAT_VERSION,
        "skipped_steps": 0,
    }


def read_method(method_class: type[Method], group: Mapping[str, Any]) -> Method:
    known = method_class.declarations()
    return method_class.create(**{name: value for name, value in group.items() if name in known})


def refuse_ignored(method_class: type[Method], settings: Mapping[str, Any]) -> None:
    """Other optimizers' options, and Dion's "algorithm", which is also a key of our own."""
    foreign.refuse_ignored(method_class, settings)
    name = method_class.__name__
    if settings.get("algorithm", name) != name:
        has_adamw = "diagonal" in method_class.declarations()
        hint = " For AdamW's step, pass diagonal=True" if has_adamw else ""
        raise TypeError(
            f"{name} has no option 'algorithm', so {settings['algorithm']!r} would be ignored. "
            f"Every group runs {name}.{hint}"
        )


def refresh_method(method: Method, group: Group, seen: Group) -> Method:
    """Follow what a scheduler has written into the group since it was `seen`, which is updated."""
    written = {name: x for name, x in group.items() if seen.get(name, _UNSEEN) is not x}
    refuse_ignored(type(method), written)
    changed = {
        n: x for n, x in written.items() if n in vars(method) and as_builtin(x) != vars(method)[n]
    }
    method = method.updated(changed) if changed else method
    # A tensor or a list can change in place, so it is looked at every time.
    for name, value in written.items():
        seen[name] = value if name in ("params", "param_names") or _is_fixed(value) else _UNSEEN
    return method


def _is_fixed(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_fixed, value))
    return isinstance(value, int | float | str | None)


def name_parameters(groups: Sequence[Group]) -> dict[torch.Tensor, tuple[int, str]]:
    """Each distinct parameter's group and name. A name that is taken gets "#2", "#3" and so on."""
    named: dict[torch.Tensor, tuple[int, str]] = {}
    taken: dict[str, int] = {}
    for number, group in enumerate(groups):
        for position, param in enumerate(group["params"]):
            if param not in named:
                name = str(group["param_names"][position] if "param_names" in group else len(named))
                while name in taken:
                    taken[name] += 1
                    name = f"{name}#{taken[name]}"
                named[param], taken[name] = (number, name), 1
    return named


def place(
    groups: Sequence[Group], methods: Sequence[Method], known: Mapping[torch.Tensor, Slot]
) -> dict[torch.Tensor, Slot]:
    """A slot for each parameter that has a shape. One that is `known` keeps the one that it had."""
    return {
        param: (known.get(param) or Slot.create(name, param, methods[number]))._replace(
            name=name,
            group=number,
            narrow=narrow_name(param.dtype),
            role=str(groups[number].get("role", "")),
        )
        for param, (number, name) in name_parameters(groups).items()
        if not is_lazy(param)
    }


def successors(
    before: Sequence[Sequence[torch.Tensor]],
    after: Sequence[Sequence[torch.Tensor]],
    slots: Mapping[torch.Tensor, Slot],
) -> dict[torch.Tensor, torch.Tensor]:
    """The parameters that a wrapper has replaced in their groups, each with its replacement."""
    remaining = {param for params in after for param in params}
    found: dict[torch.Tensor, torch.Tensor] = {}
    for old, new in zip(before, after, strict=False):
        gone = list(dict.fromkeys(param for param in old if param not in remaining))
        come = list(dict.fromkeys(param for param in new if param not in slots))
        if gone and come:
            if [slots[param].tiling.shape for param in gone] != [param.shape for param in come]:
                raise TypeError(
                    f"{len(gone)} of a group's parameters, from {slots[gone[0]].name!r} on, were "
                    f"replaced by {len(come)} of other shapes, such as {tuple(come[0].shape)}. If "
                    "those are flat shards, as DeepSpeed ZeRO-1 and 2 make, preconditioning them "
                    "would be another algorithm: use DDP with distribute(), or FSDP2. If they are "
                    "new parameters, use add_param_group"
                )
            found.update(zip(gone, come, strict=True))
    return found


def by_key(groups: Sequence[Group], saved_groups: Sequence[Group]) -> dict[Any, torch.Tensor]:
    """Our parameters, by their keys in a state dict."""
    return {
        key: param
        for group, saved in zip(groups, saved_groups, strict=True)
        for key, param in zip(saved["params"], group["params"], strict=True)
    }


def read_saved(method: Method, saved_groups: Sequence[Group]) -> list[Group]:
    """A state dict's groups, which must be from `method`'s algorithm, with all their options."""
    for number, saved in enumerate(saved_groups):
        algorithm = saved.get("algorithm") if "format_version" in saved else "another optimizer"
        # The first two releases let a name such as "adamw" overwrite that of the class.
        if "format_version" not in saved or not str(algorithm).islower():
            check_algorithm(method, algorithm, f"group {number}")
    return [group_format.unpacked(type(method), saved) for saved in saved_groups]


def loaded_group(method: Method, saved: Group) -> Group:
    """The live group that a checked, saved one gives. Its fixed options have the effect of ours."""
    group = defaults(method) | saved | method.fixed_options()
    group["algorithm"] = type(method).__name__
    group |= {"state_device": method.state_device, "log_metrics": method.log_metrics}
    # The run that was saved took no notice of other optimizers' options.
    return without(group, *foreign.ignored(type(method), group))


def check_saved(
    groups: Sequence[Group],
    methods: Sequence[Method],
    slots: Sequence[Slot],
    saved_groups: Sequence[Group],
) -> None:
    """Check a state dict's groups against ours."""
    check_grouping(
        methods,
        slots,
        {name: saved for saved in saved_groups for name in saved.get("param_names", ())},
    )
    sizes, saved_sizes = ([len(group["params"]) for group in of] for of in (groups, saved_groups))
    if sizes != saved_sizes:
        raise CheckpointError(
            f"the checkpoint's groups have {saved_sizes} parameters, but ours have {sizes}"
        )
    for key in ("name", "param_names"):
        names, saved_names = _names(groups, key), _names(saved_groups, key)
        shared = set(names) & set(saved_names)
        for name, saved_name in zip(names, saved_names, strict=False):
            if name != saved_name and shared & {name, saved_name}:
                raise CheckpointError(
                    f"the parameters are listed in another order than was saved: {name!r} would "
                    f"get the state of {saved_name!r}"
                )


def saved_options(method: Method, saved: Group) -> dict[str, Any]:
    """The options that may change between steps are not compared, but loaded."""
    fixed = method.fixed_options()
    changeable = {name: value for name, value in method.values().items() if name not in fixed}
    return read_method(
        type(method), changeable | {n: saved[n] for n in fixed if n in saved}
    ).settings()


def _names(groups: Sequence[Group], key: str) -> list[str]:
    """Of the groups, or of their parameters."""
    if key == "name":
        return [str(group.get(key)) for group in groups if all(key in each for each in groups)]
    return [unwrapped(name) for group in groups for name in group.get(key, ())]
