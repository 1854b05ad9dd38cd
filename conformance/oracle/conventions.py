"""The legitimate ways in which libraries differ from the specification. A port declares its own."""

from collections.abc import Callable
from typing import NamedTuple

from shampoo_ref.conformance.model import Case, Conventions

_SHAMPOOS = ("adamw_shampoo", "shampoo", "kl_shampoo")


class Convention(NamedTuple):
    """`meaning` completes "It matches …". `usual` has the values that the diagnosis tries."""

    meaning: str
    usual: tuple[bool | float, ...]
    concerns: Callable[[Case], bool]


def _has(*names: str) -> Callable[[Case], bool]:
    def concerns(case: Case) -> bool:
        given = [case.options, *(track.options for track in case.parameters)]
        return all(any(options.get(name) for options in given) for name in names)

    return concerns


def _is_muon(case: Case) -> bool:
    return case.algorithm == "muon"


CONVENTIONS = {
    "norm_eps_added": Convention("Muon dividing by ‖N‖ + ε", (1e-7, 1e-8), _is_muon),
    "norm_eps_clamped": Convention("Muon dividing by max(‖N‖, ε)", (1e-7, 1e-8), _is_muon),
    "summed_momentum": Convention(
        "Muon's momentum as M ← θM + G, which matters only beside an ε in the norm",
        (True,),
        _is_muon,
    ),
    "split_bias_correction": Convention(
        "optax's bias correction, N = θM/(1−θᵏ⁺¹) + (1−θ)G/(1−θᵏ), or M/(1−θᵏ) without Nesterov",
        (True,),
        lambda case: _is_muon(case) or _has("nesterov")(case),
    ),
    "decay_after_step": Convention(
        "weight decay of the new parameter, (1−λη)(X − ηU)", (True,), _has("weight_decay")
    ),
    "no_decay_on_first_step": Convention(
        "SOAP's first step without weight decay",
        (True,),
        lambda case: case.algorithm == "soap" and _has("weight_decay")(case),
    ),
    "graft_by_tensor": Convention(
        "grafting by the whole parameter's norms, and not each block's",
        (True,),
        _has("graft", "block_size"),
    ),
    "relative_eps": Convention(
        "ε multiplied by the factor's largest eigenvalue",
        (True,),
        lambda case: case.algorithm in (*_SHAMPOOS, "inverse_root"),
    ),
}


def concerning(conventions: Conventions, case: Case) -> Conventions:
    """Those that can change this case's outputs."""
    return {
        name: value
        for name, value in sorted(conventions.items())
        if value and CONVENTIONS[name].concerns(case)
    }
