"""Measure the theory's terms in a real run. It reads a checkpoint, so the step pays nothing."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from shampoo_ref.algorithms.declarations import DECAY, NON_NEGATIVE, NONE, as_builtin, sequence_of
from shampoo_ref.algorithms.shampoo import AdamWShampoo, Shampoo
from shampoo_ref.backend import Array, Shape, Tree
from shampoo_ref.runtime.blocks import arrange
from shampoo_ref.runtime.checkpoint import Checkpoint, SavedParameter
from shampoo_ref.runtime.layout import Slot
from shampoo_ref.runtime.pure import named_leaves
from shampoo_ref.runtime.resume import check_entries, follow_dtype
from shampoo_ref.runtime.state import ParameterState
from shampoo_ref.runtime.tiling import tile
from shampoo_ref.theory.arguments import HOST, checked, on_host
from shampoo_ref.theory.geometry import Block, angle, read_blocks

_SHAMPOOS: dict[str, type[Shampoo | AdamWShampoo]] = {
    method.__name__: method for method in (Shampoo, AdamWShampoo)
}


@dataclasses.dataclass(frozen=True)
class ParameterDiagnostics:
    """One parameter's scalars, and its blocks, which hold the spectra and the STR matrices."""

    scalars: dict[str, float]
    blocks: tuple[Block, ...]


class Diagnostics(dict[str, ParameterDiagnostics]):
    """Diagnostics by parameter name."""

    def scalars(self) -> dict[str, float]:
        """Every scalar, as "quantity/parameter": TensorBoard then groups them by quantity."""
        return {
            f"{quantity}/{name}": value
            for name, parameter in self.items()
            for quantity, value in parameter.scalars.items()
        }


def diagnose(
    checkpoint: Checkpoint,
    params: Tree,
    grads: Tree,
    *,
    betas: tuple[float, float] | None = None,
    weight_decay: float | None = None,
) -> Diagnostics:
    """Diagnose the step that was just taken with `grads`, for any backend.

    `params` and `grads` are named as in the checkpoint, and may be only some of its parameters.
    A checkpoint holds no `betas` or `weight_decay`, so pass the optimizer's. Only the two Shampoos
    have blocks; any other algorithm gets the norms of its gradients and parameters.

    >>> import numpy as np, shampoo_ref as sr
    >>> opt, params, grads = sr.shampoo(), {"w": np.zeros((2, 2))}, {"w": np.diag([3.0, 4.0])}
    >>> params, state = opt.step(params, grads, opt.init(params))
    >>> scalars = diagnose(opt.checkpoint(state, params), params, grads).scalars()
    >>> scalars["grad_nuclear_norm/w"], scalars["eps_hat/w"], scalars["ridge_active/w"]
    (7.0, 9.000000000001, 0.0)
    """
    if not isinstance(checkpoint, Checkpoint):
        found = type(checkpoint).__name__
        raise TypeError(f"checkpoint must be what the optimizer's checkpoint() gives; got {found}")
    betas = checked("betas", betas, sequence_of(DECAY, 2) | NONE)
    weight_decay = checked("weight_decay", weight_decay, NON_NEGATIVE | NONE)
    params, grads = named_leaves(params), named_leaves(grads)
    unpaired = params.keys() ^ grads.keys()
    if unpaired:
        raise ValueError(f"params and grads must have the same names; one lacks {min(unpaired)!r}")
    unknown = params.keys() - checkpoint.parameters.keys()
    if unknown:
        known = ", ".join(map(repr, list(checkpoint.parameters)[:3]))
        raise ValueError(f"the checkpoint has no parameter {min(unknown)!r}; its first are {known}")
    with HOST.scope():
        return Diagnostics(
            (name, _diagnose(name, saved, params[name], grads[name], betas, weight_decay))
            for name, saved in checkpoint.parameters.items()
            if name in params
        )


def _diagnose(
    name: str, saved: SavedParameter, param: Array, grad: Array, betas: Any, decay: float | None
) -> ParameterDiagnostics:
    param = _fitting(f"parameter {name!r}", param, saved.shape)
    if grad is not None:
        grad = _fitting(f"the gradient of parameter {name!r}", grad, saved.shape)
    if not param.size:
        return ParameterDiagnostics({}, ())
    scalars = _norms(
        _matrices(saved, param), None if grad is None else _matrices(saved, grad), decay
    )
    if saved.algorithm not in _SHAMPOOS or not saved.steps:
        return ParameterDiagnostics(scalars, ())
    method = _method(name, saved, betas)
    slot = Slot.create(name, param, method)._replace(narrow="")
    state = ParameterState(saved.steps, follow_dtype(slot, saved.regions))
    check_entries(method, slot, state)
    stepped = grad is not None and np.isfinite(grad).all()
    blocks = tuple(read_blocks(method, slot, state, grad if stepped else None))
    return ParameterDiagnostics(scalars | _of_factors(blocks) | _of_directions(blocks), blocks)


def _fitting(what: str, array: Array, shape: Shape) -> Array:
    array = on_host(what, array)
    if array.shape != shape:
        raise ValueError(f"{what} has shape {array.shape}, but the checkpoint's is {shape}")
    return array


def _method(name: str, saved: SavedParameter, betas: Any) -> Shampoo | AdamWShampoo:
    """The method that wrote `saved`."""
    options = dict(saved.options)
    if saved.algorithm == AdamWShampoo.__name__:
        options["p"] = None if options.get("exponents") else float(options.get("p", 2))
        readers = [key for key in ("bias_correction", "nesterov", "diagonal") if options.get(key)]
        readers += ['graft="adam"'] if options.get("graft") == "adam" else []
        if betas is not None:
            options["betas"] = betas
        elif readers:
            raise ValueError(f"parameter {name!r} has {readers[0]}, so pass its optimizer's betas")
    return _SHAMPOOS[saved.algorithm].create(**options)


def _matrices(saved: SavedParameter, array: Array) -> Array:
    """A stack of the matrices that `merge` makes, or else of first axes against the rest."""
    batch_axes, merge = map(as_builtin, map(saved.options.get, ("batch_axes", "merge")))
    if saved.options.get("diagonal"):
        batch_axes = None
    tiling = tile(saved.shape, batch_axes, merge, None)
    if len(tiling.regions[0].block) != 2:
        tiling = tile(saved.shape, batch_axes, "first", None)
    (region,) = tiling.regions
    return arrange(np, tiling, array).reshape(region.blocks, region.block[0], -1)


def _norms(param: Array, grad: Array, decay: float | None) -> dict[str, float]:
    """A stack counts as one block-diagonal matrix."""
    scalars = {"param_op_norm": float(max(_singular_values(each)[0] for each in param))}
    if decay is not None:
        scalars["decay_times_op_norm"] = decay * scalars["param_op_norm"]
    if grad is not None:
        values = np.concatenate(list(map(_singular_values, grad)))
        scalars["grad_nuclear_norm"] = float(values.sum())
        scalars["grad_nuclear_ratio"] = float(values.sum() / np.hypot.reduce(values))
    return scalars


def _of_factors(blocks: Sequence[Block]) -> dict[str, float]:
    factors = [
        (block.spectra[axis], block.ridges[axis]) for block in blocks for axis in block.ridges
    ]
    if not factors:
        return {}
    return {
        "eps_hat": min(float(values[-1]) + ridge for values, ridge in factors),
        "factor_max_eigenvalue": max(float(values[0]) for values, _ in factors),
        "ridge_active": float(np.mean([block.ridge_active for block in blocks])),
    }


def _of_directions(blocks: Sequence[Block]) -> dict[str, float]:
    directions = [block.direction for block in blocks if block.direction is not None]
    if not directions:
        return {}
    return {
        "direction_op_norm": max(float(_singular_values(each)[0]) for each in directions),
        "muon_angle": angle(directions, [block.muon for block in blocks]),
    }


def _singular_values(array: Array) -> Array:
    """Of the first axis against the rest. A diverged run logs NaN, and does not crash."""
    if not np.isfinite(array).all():
        return np.array([math.nan])
    return np.linalg.svdvals(array.reshape(len(array), -1))
