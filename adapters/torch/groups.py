"""Parameter groups: their options as methods, their parameters as slots, and their saved form."""

import warnings
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from shampoo_ref.algorithms.declarations import as_builtin, is_sequence, without
from shampoo_ref.algorithms.method import Method
from shampoo_ref.runtime import foreign
from shampoo_ref.runtime.checkpoint import CheckpointError, check_version
from shampoo_ref.runtime.layout import Slot, narrow_name, unwrapped
from shampoo_ref.runtime.resume import check_algorithm, check_grouping

Group = dict[str, Any]

_UNSEEN = object()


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


def name_parameters(groups: Sequence[Group], first: int = 0) -> dict[torch.Tensor, tuple[int, str]]:
    """Each distinct parameter's group and name. A name that is taken gets "#2", "#3" and so on."""
    named: dict[torch.Tensor, tuple[int, str]] = {}
    taken: dict[str, int] = {}
    for number, group in enumerate(groups):
        for position, param in enumerate(group["params"]):
            if param not in named:
                has_names = "param_names" in group
                name = str(group["param_names"][position] if has_names else first + len(named))
                while name in taken:
                    taken[name] += 1
                    name = f"{name}#{taken[name]}"
                named[param], taken[name] = (number, name), 1
    return named


def place(
    groups: Sequence[Group],
    methods: Sequence[Method],
    known: Mapping[torch.Tensor, Slot],
    first: int = 0,
) -> dict[torch.Tensor, Slot]:
    """A slot for each parameter that has a shape. One that is `known` keeps the one that it had.

    Parameters with no names are numbered from `first`.
    """
    return {
        param: (known.get(param) or Slot.create(name, param, methods[number]))._replace(
            name=name,
            group=number,
            narrow=narrow_name(param.dtype),
            role=str(groups[number].get("role", "")),
        )
        for param, (number, name) in name_parameters(groups, first).items()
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
    return [unpacked(type(method), saved) for saved in saved_groups]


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


# A parameter group as a state dict holds it, in keys that no new option can change.
#
# `torch.distributed.checkpoint` asks a file for every key of the optimizer's own state dict, and
# its flattened form for every key of the live groups. A new key would lock out all older files. So
# only the first release's options always have keys, and later ones travel inside "format_version".

FORMAT_VERSION = 2  # Version 1 has a key for every option of the release that wrote it.

# The options that each class had in the first release. Never add to these.
_EVERY_CLASS = "lr weight_decay block_size merge state_dtype on_nonfinite betas eps diagonal"
_KRONECKER = "exponents max_dim refresh_every graft graft_beta graft_eps start_step solver"
_FIRST_OPTIONS = {
    "AdamWShampoo": f"{_KRONECKER} bias_correction nesterov p q",
    "AveragedShampoo": f"{_KRONECKER} bias_correction nesterov",
    "Shampoo": _KRONECKER,
    "FullMatrixAdaGrad": "l1 l2_norm squared_l2 radius lower upper max_iterations delta max_dim",
    "SOAP": "refresh_every factor_beta max_dim",
    "Muon": "nesterov iterations scale",
}


def later_defaults(method_class: type[Method]) -> dict[str, Any]:
    """The defaults of the options that the first release lacked, such as a variant's own."""
    first = _EVERY_CLASS.split()
    for base in method_class.__mro__:
        first += _FIRST_OPTIONS.get(base.__name__, "").split()
    later = without(method_class.declarations(), *first)
    return {name: as_builtin(declared.default) for name, declared in later.items()}


def _changed(method_class: type[Method], group: Mapping[str, Any]) -> list[str]:
    """The later options that are not at their defaults."""
    defaults = later_defaults(method_class)
    return [name for name in defaults if as_builtin(group[name]) != defaults[name]]


def _keyless(method_class: type[Method], group: Mapping[str, Any]) -> set[str]:
    """The later options that get no key of their own.

    One that is fixed, and not at its default, keeps its key. A file without that key is from a run
    with another value, and in a file of version 1 the key is all that there is to check.
    """
    declarations = method_class.declarations()
    kept = [name for name in _changed(method_class, group) if declarations[name].is_fixed]
    return later_defaults(method_class).keys() - kept


def packed(method: Method, group: Mapping[str, Any]) -> dict[str, Any]:
    """What `torch.load` and `unpacked` accept, whatever has been written into the group."""
    written = {name: _without_numpy(value) for name, value in group.items()}
    whole = method.values() | written | method.fixed_options()
    for name in method.declarations():
        if is_sequence(whole[name]) and type(whole[name]) not in (list, tuple):
            whole[name] = as_builtin(whole[name])
    whole["algorithm"] = type(method).__name__
    changed = {name: whole[name] for name in _changed(type(method), whole)}
    # A tuple is one value to a distributed checkpoint, which would look inside a dict.
    whole["format_version"] = (FORMAT_VERSION, changed)
    return without(whole, *_keyless(type(method), whole))


def unpacked(method_class: type[Method], saved: Mapping[str, Any]) -> dict[str, Any]:
    """A saved group of any version, with a key for each option that it records."""
    declarations = method_class.declarations()
    version, later = saved.get("format_version"), {}
    if isinstance(version, tuple | list):
        version, changed = version[:2]
        check_version(version, FORMAT_VERSION)
        for name in changed.keys() - declarations.keys():
            raise CheckpointError(f"the checkpoint has an option {name!r}, which is unknown here")
        later = later_defaults(method_class) | changed
    check_version(version, FORMAT_VERSION)
    if version == 1:
        _warn_of_unread_options(method_class, saved)
    # A partial load leaves our own value under a key that the file lacks.
    fixed = {name: x for name, x in later.items() if declarations[name].is_fixed}
    return later | dict(saved) | fixed | {"format_version": FORMAT_VERSION}


def _warn_of_unread_options(method_class: type[Method], saved: Mapping[str, Any]) -> None:
    """`dcp.load` reads only the keys that it is asked for. Its groups list parameters by name."""
    unread = sorted(later_defaults(method_class).keys() - saved.keys())
    if unread and any(isinstance(key, str) for key in saved["params"]):
        warnings.warn(
            f"this distributed checkpoint is at version 1, so any {', '.join(unread)} in it was "
            "not read. If the run set one of those, load the checkpoint with load_by_name",
            stacklevel=2,
        )


def unpack_copy(method_class: type[Method], group: dict[str, Any]) -> None:
    """Give keys to the options that travel inside a copy of a live group, such as `dict(group)`."""
    version = group.get("format_version")
    if isinstance(version, tuple):
        for name, value in (later_defaults(method_class) | version[1]).items():
            group.setdefault(name, value)
        group["format_version"] = FORMAT_VERSION


def _without_numpy(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_without_numpy, value))
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


class LiveGroup(dict[str, Any]):
    """One of `param_groups`. It holds every option, but its keys are only those of `packed`.

    Torch lets the dict that was given go on as the group, so writes to either reach the other.
    """

    def __init__(self, method_class: type[Method], given: dict[str, Any]) -> None:
        super().__init__(given.items())
        self._method_class = method_class
        self._given = given
        self._last_given = dict(given.items())

    def follow_given(self) -> None:
        for name, value in self._given.items():
            if self._last_given.get(name, _UNSEEN) is not value:
                self[name] = value

    def __getitem__(self, name: str) -> Any:
        """`dict(group)` copies only the listed keys, so the other options ride as in `packed`."""
        if name != "format_version":
            return super().__getitem__(name)
        whole = later_defaults(self._method_class) | self.copy()
        return FORMAT_VERSION, {name: whole[name] for name in _changed(self._method_class, whole)}

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, value)
        self._given[name] = self._last_given[name] = value

    def __iter__(self) -> Iterator[str]:
        return iter(self._listed())

    def keys(self) -> Any:
        return self._listed().keys()

    def values(self) -> Any:
        return self._listed().values()

    def copy(self) -> dict[str, Any]:
        return dict(self.items())

    def __reduce__(self) -> Any:
        """A copy is an ordinary mapping of everything, of a type that `torch.load` accepts."""
        return OrderedDict, (), None, None, iter(self.items())

    def _listed(self) -> dict[str, Any]:
        whole = later_defaults(self._method_class) | self.copy()
        return without(self, *_keyless(self._method_class, whole))
