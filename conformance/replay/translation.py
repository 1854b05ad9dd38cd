"""Say in our options what another library's optimizer does. docs/replay.md has the table."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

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
