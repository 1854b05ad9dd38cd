"""A parameter group as a state dict holds it, in keys that no new option can change.

`torch.distributed.checkpoint` asks a file for every key of the optimizer's own state dict, and its
flattened form for every key of the live groups. A new key would lock out all older files. So only
the first release's options always have keys, and later ones travel inside "format_version".
"""

import warnings
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from shampoo_ref.algorithms.declarations import as_builtin, is_sequence, without
from shampoo_ref.algorithms.method import Method
from shampoo_ref.runtime.checkpoint import CheckpointError, check_version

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

_UNSEEN = object()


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
