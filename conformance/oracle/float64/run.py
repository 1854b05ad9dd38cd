"""Run a trajectory through the float64 oracle."""

from typing import Any

import numpy as np

from shampoo_ref.conformance.model import Case, Floats, Outputs, Parameter
from shampoo_ref.conformance.oracle.float64.algorithms import Block
from shampoo_ref.conformance.oracle.float64.arithmetic import Accurate
from shampoo_ref.conformance.oracle.run import block_indices

_DEFAULTS = {
    **{"lr": 1e-3, "weight_decay": 0, "betas": [0.95, 0.95], "eps": 1e-12, "delta": 0},
    **{"max_dim": 4096, "refresh_every": 1, "graft_eps": 1e-8, "iterations": 5, "scale": "rows"},
    **{"relative_ridge": 0, "graft_gain": 1, "coefficients": [3.4445, -4.775, 2.0315]},
    **dict.fromkeys(["p", "q", "exponents", "start_step", "graft", "graft_beta", "factor_beta"]),
    **dict.fromkeys(["batch_axes", "merge", "block_size", "on_nonfinite"]),
    **dict.fromkeys(["nesterov", "bias_correction", "diagonal"], False),
}
_OWN_DEFAULTS: dict[str, dict[str, Any]] = {
    "soap": {"eps": 1e-8, "refresh_every": 10},
    "kl_shampoo": {"exponents": 0.5},
    "muon": {"eps": 1e-8, "nesterov": True},
}


def can_run(case: Case) -> bool:
    """It has no composite step, and takes no given state."""
    return case.tier == "trajectory" and case.options.keys() <= _DEFAULTS.keys()


def run(ar: Accurate, case: Case) -> Outputs:
    if not can_run(case):
        raise ValueError(f"the float64 oracle lacks the tier or an option of {case.id}")
    tracks = [_Track(ar, case, parameter) for parameter in case.tracks()]
    outputs = []
    for step, given in enumerate(zip(*(each.gradients for each in case.tracks()), strict=True)):
        grads = [grad and grad.numpy() for grad in given]
        if not all(grad is None or np.isfinite(grad).all() for grad in grads):
            grads = [None] * len(grads)
        scheduled = _rounded(ar, case.scheduled(step))
        outputs.append({t.name: t.step(g, scheduled) for t, g in zip(tracks, grads, strict=True)})
    return outputs


class _Track:
    def __init__(self, ar: Accurate, case: Case, parameter: Parameter) -> None:
        given = _DEFAULTS | _OWN_DEFAULTS.get(case.algorithm, {}) | case.options | parameter.options
        self.ar, self.name, self.options = ar, parameter.name, _rounded(ar, given)
        self.shape = parameter.param.shape
        self.param = parameter.param.numpy().ravel()
        indices = block_indices(self.shape, given)
        self.blocks = [(index, Block(ar, case.algorithm)) for index in indices]

    def step(self, grad: Floats | None, scheduled: dict[str, Any]) -> Floats:
        if grad is None:
            return np.zeros(self.shape)
        ar, options, grad = self.ar, self.options | scheduled, grad.reshape(self.param.shape)
        direction, target, grafts = np.zeros_like(grad), np.zeros_like(grad), False
        for index, block in self.blocks:
            direction[index], grafted = block.step(grad[index], options)
            if grafted is not None:
                target[index], grafts = grafted, True
        by_tensor = ar.conventions.get("graft_by_tensor")
        for where in ([...] if by_tensor else [index for index, _ in self.blocks]) * grafts:
            direction[where] *= np.linalg.norm(target[where]) / (
                np.linalg.norm(direction[where]) or 1
            )
        lr, decay = options["lr"], options["weight_decay"]
        first = self.blocks[0][1]
        if (first.algorithm, first.k) == ("soap", 1) and not options["diagonal"]:
            decay *= not ar.conventions.get("no_decay_on_first_step")
        decayed = (
            self.param - lr * direction if ar.conventions.get("decay_after_step") else self.param
        )
        moved = ar.added(self.param, ar.stored(-lr * (direction + decay * decayed)))
        self.param = self.param + moved
        return moved.reshape(self.shape)


def _rounded(ar: Accurate, options: dict[str, Any]) -> dict[str, Any]:
    def rounded(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(rounded, value))
        return ar.option(value) if isinstance(value, float) else value

    return {name: rounded(value) for name, value in options.items()}
