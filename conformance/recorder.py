"""Record a Torch run for `shampoo-ref replay`."""

import contextlib
import json
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.parameter import is_lazy

from shampoo_ref.adapters.torch import Optimizer
from shampoo_ref.adapters.torch.groups import name_parameters
from shampoo_ref.algorithms.declarations import as_builtin
from shampoo_ref.conformance.replay.recording import BFLOAT16, BOUNDS, FORMAT_VERSION
from shampoo_ref.methods import SOAP

# Say in our options what another library's optimizer does. docs/replay.md has the table.

Settings = dict[str, Any]

# What schedulers and optimizers note in a group, and switches that change only the speed.
_NO_EFFECT = {"step", "initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"}
_NO_EFFECT |= {"foreach", "fused", "capturable", "differentiable"}
# pytorch_optimizer keeps these settings on the optimizer, and not in its groups.
ATTRIBUTES = ("maximize", "preconditioning_compute_steps")


class Translation(NamedTuple):
    options: list[Settings]  # For each step.
    unused: list[str]  # Each as name=value.


class _Reader:
    """One step's settings. Those that are never taken are the ones that we could not use."""

    def __init__(self, now: Mapping[str, Any], first: Mapping[str, Any], dtype: str) -> None:
        self.left = {name: value for name, value in now.items() if name not in _NO_EFFECT}
        self.first, self.dtype = first, dtype

    def take(self, name: str) -> Any:
        return self.left.pop(name, None)

    def take_fixed(self, name: str) -> Any:
        """A setting that we can follow only while it keeps its first value."""
        self.assume(**{name: self.first.get(name)})
        return self.first.get(name)

    def assume(self, **values: Any) -> None:
        """Settings that the reference has at these values alone."""
        for name, value in values.items():
            if name in self.left and self.left[name] == value:
                del self.left[name]

    def shared(self, algorithm: str) -> Settings:
        """What the known optimizers have in common. Their state has the parameter's dtype."""
        return {
            "algorithm": algorithm,
            "lr": self.take("lr"),
            "weight_decay": self.take("weight_decay"),
            "maximize": bool(self.take_fixed("maximize")),
            "state_dtype": "float64" if self.dtype == "float64" else "float32",
            "compute_dtype": self.dtype,
        }


def translate(optimizer: type, steps: Sequence[Mapping[str, Any]], dtype: str) -> Translation:
    """`steps` has one parameter's settings at each step, and `dtype` is that parameter's."""
    names = ((base.__module__.partition(".")[0], base.__name__) for base in optimizer.__mro__)
    rule = next((_RULES[name] for name in names if name in _RULES), _unknown)
    readers = [_Reader(settings, steps[0], dtype) for settings in steps]
    options = [rule(reader) for reader in readers]
    unused: dict[str, str] = {}
    for reader in readers:
        for name, value in reader.left.items():
            unused.setdefault(name, f"{name}={value!r}")
    return Translation(options, list(unused.values()))


def _unknown(settings: _Reader) -> Settings:
    """Any other name, such as eps or momentum, means different things in different optimizers."""
    names = ("lr", "betas", "weight_decay")
    return {name: settings.take(name) for name in names if _is_numeric(settings.left.get(name))}


def _torch_muon(settings: _Reader) -> Settings:
    settings.assume(eps=1e-7)
    return settings.shared("muon") | {
        "betas": (settings.take("momentum"), 0.95),
        "nesterov": bool(settings.take("nesterov")),
        "coefficients": settings.take_fixed("ns_coefficients"),
        "iterations": settings.take("ns_steps"),
        "scale": "adamw" if settings.take("adjust_lr_fn") == "match_rms_adamw" else "rows",
        "compute_dtype": "bfloat16",
    }


def _torch_adam(settings: _Reader) -> Settings:
    settings.assume(amsgrad=False)
    return settings.shared("adamw_shampoo") | {
        "diagonal": True,
        "betas": settings.take("betas"),
        "graft_eps": settings.take("eps"),
        "decay": "before" if settings.take_fixed("decoupled_weight_decay") else "coupled",
    }


def _torch_adamw(settings: _Reader) -> Settings:
    """Older releases of Torch have no decoupled_weight_decay."""
    return _torch_adam(settings) | {"decay": "before"}


def _soap(settings: _Reader) -> Settings:
    settings.assume(
        merge_dims=False, precondition_1d=False, correct_bias=True, normalize_gradient=False
    )
    factor_beta = settings.take_fixed("shampoo_beta")
    return settings.shared("soap") | {
        "betas": settings.take("betas"),
        "eps": settings.take("eps"),
        # It reads the factors' decay once, so a schedule of β does not reach them.
        "factor_beta": settings.first["betas"][1] if factor_beta is None else factor_beta,
        "refresh_every": settings.take_fixed("precondition_frequency"),
        "max_dim": settings.take_fixed("max_precondition_dim"),
        "decay": "after",
        "compute_dtype": "float32" if settings.dtype == "float64" else settings.dtype,  # Its QR.
    }


def _shampoo(settings: _Reader) -> Settings:
    # Its momentum and its schedule of refreshes are not those of any option of ours.
    settings.assume(momentum=0, fixed_decay=False, preconditioning_compute_steps=1)
    return settings.shared("shampoo") | {
        "eps": settings.take_fixed("matrix_eps"),
        "decay": "before" if settings.take_fixed("weight_decouple") else "coupled",
    }


def _is_numeric(value: Any) -> bool:
    return all(isinstance(x, int | float) for x in (value if type(value) is tuple else [value]))


_RULES: dict[tuple[str, str], Callable[[_Reader], Settings]] = {
    ("torch", "Muon"): _torch_muon,
    ("torch", "AdamW"): _torch_adamw,
    ("torch", "Adam"): _torch_adam,
    ("pytorch_optimizer", "SOAP"): _soap,
    ("pytorch_optimizer", "Shampoo"): _shampoo,
}


@contextlib.contextmanager
def record(
    optimizer: torch.optim.Optimizer,
    path: str | os.PathLike[str],
    *,
    steps: int = 50,
    only: Callable[[str], object] = lambda name: True,
) -> Iterator[None]:
    """Record an optimizer's first `steps` steps, and write them on leaving, even by an error.

    Each step holds three copies of every parameter in host memory. `only` picks parameters by
    name, or by position as a string if the optimizer has no names. Of an optimizer from another
    library, it keeps every setting, translates those that it knows, and warns of the rest.
    """
    if any(_has_stepped(param, state) for param, state in optimizer.state.items()):
        raise ValueError("this optimizer has already stepped, but a replay starts from zero state")
    recorder = _Recorder(optimizer, steps, only)
    # Opened first, so that a bad path fails before the run. Appending keeps an older file so far.
    with (
        open(path, "ab"),
        optimizer.register_step_pre_hook(recorder.before_step),
        optimizer.register_step_post_hook(recorder.after_step),
    ):
        try:
            yield
        finally:
            with open(path, "wb") as file:
                np.savez(file, version=FORMAT_VERSION, **recorder.arrays())
    if recorder.unused:
        warnings.warn(
            f"replay cannot use these settings of {type(optimizer).__name__}: "
            f"{', '.join(recorder.unused)}. If one changes the step, give replay its equivalent "
            "with --set",
            stacklevel=3,
        )


def _has_stepped(param: torch.Tensor, state: dict[str, Any]) -> bool:
    """A constructor may fill the state with flags, constants, identities or the parameter."""
    if "step" in state:
        return bool(state["step"])
    return any(
        value.unique().numel() > min(2, value.numel() - 1)
        and not torch.equal(value.to(param), param)
        for value in state.values()
        if torch.is_tensor(value) and value.shape == param.shape and value.any()
    )


class _Recorder:
    def __init__(
        self, optimizer: torch.optim.Optimizer, steps: int, only: Callable[[str], object]
    ) -> None:
        self.unused: dict[str, None] = {}
        self._optimizer, self._steps_left, self._only = optimizer, steps, only
        self._taken: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
        self._pending: dict[str, dict[str, Any]] = {}
        self._skipped = self._count_skipped()

    def before_step(
        self, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """An optimizer may overwrite the gradient, so read it now, and again after any closure."""

        def watched(closure: Any) -> Any:
            def call() -> Any:
                loss = closure()
                self._read()
                return loss

            return call if callable(closure) else closure

        self._read()
        # The first argument is the optimizer itself.
        return (*args[:1], *map(watched, args[1:])), {k: watched(v) for k, v in kwargs.items()}

    def after_step(self, *_: Any) -> None:
        skipped, self._skipped = self._skipped, self._count_skipped()
        if skipped != self._skipped:
            return
        for name, param, _group in self._parameters():
            if self._pending[name]["grads"] is not None:
                for kind, value in (self._pending[name] | {"after": _copy(param)}).items():
                    self._taken[name][kind].append(value)
        self._steps_left -= 1

    def arrays(self) -> dict[str, Any]:
        """What the file holds."""
        arrays: dict[str, Any] = {}
        for name, taken in self._taken.items():
            entries: dict[str, Any] = dict(taken)
            options, sample = entries.pop("settings"), taken["params"][0]
            if not isinstance(self._optimizer, Optimizer):
                entries["settings"] = [json.dumps(s, default=repr, skipkeys=True) for s in options]
                dtype = "bfloat16" if sample.dtype == BFLOAT16 else sample.dtype.name
                options, unused = translate(type(self._optimizer), options, dtype)
                entries |= {"unused": unused} if unused else {}
                self.unused |= dict.fromkeys(unused)
            for key in options[0]:
                values = [step.get(key) for step in options]
                if any(value is not None for value in values):
                    entries[key] = _by_step(key, values, sample.ndim)
            arrays |= {f"{key}/{name}": value for key, value in entries.items()}
        return arrays

    def _read(self) -> None:
        self._pending = {
            name: {"params": _copy(param), "grads": _copy(param.grad), "settings": self._of(group)}
            for name, param, group in self._parameters()
        }

    def _parameters(self) -> Iterator[tuple[str, torch.Tensor, dict[str, Any]]]:
        groups = self._optimizer.param_groups
        for param, (number, name) in (
            name_parameters(groups).items() if self._steps_left > 0 else ()
        ):
            if param.requires_grad and not is_lazy(param) and self._only(name):
                yield name, param, groups[number]

    def _of(self, group: dict[str, Any]) -> Settings:
        """The group's settings now. Of one of our optimizers, they are the options themselves."""
        optimizer = self._optimizer
        if not isinstance(optimizer, Optimizer):
            settings = {key: vars(optimizer)[key] for key in ATTRIBUTES if key in vars(optimizer)}
            settings |= {key: group[key] for key in group if key not in ("params", "param_names")}
            return {str(key): as_builtin(value) for key, value in settings.items()}
        method_class = optimizer.method_class
        options = {key: as_builtin(group[key]) for key in method_class.declarations()}
        options["algorithm"] = method_class.function_name()
        return options | ({"basis": "pinned"} if issubclass(method_class, SOAP) else {})

    def _count_skipped(self) -> int:
        return getattr(self._optimizer, "skipped_steps", 0)


def _by_step(option: str, values: Sequence[Any], ndim: int) -> Any:
    """One value if it never changed, or else one for each step, with NaN for None."""
    if all(value == values[0] for value in values):
        is_ragged = option == "block_size" and isinstance(values[0], tuple)
        return json.dumps(values[0]) if is_ragged else values[0]
    filled = [np.nan if value is None else value for value in values]
    if option in BOUNDS:  # Only an axis more than the parameter has can tell steps from entries.
        return np.broadcast_arrays(np.zeros((1,) * max(ndim, 1)), *filled)[1:]
    return filled


def _copy(tensor: torch.Tensor | None) -> NDArray[Any] | None:
    if tensor is None:
        return None
    on_host = tensor.detach().to("cpu", copy=True)
    if on_host.dtype == torch.bfloat16:
        return on_host.view(torch.int16).numpy().view(BFLOAT16)
    return on_host.numpy()
