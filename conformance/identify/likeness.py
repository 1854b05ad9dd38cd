"""Cases that hold a port to a description. They keep its settings, and vary the rest."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from shampoo_ref.conformance.identify.boxes import ALWAYS_GIVEN
from shampoo_ref.conformance.identify.confirmation import (
    LONG_RUN,
    correlated,
    died_down,
    param_size,
)
from shampoo_ref.conformance.identify.prediction import Model, norms, sizes, tolerances
from shampoo_ref.conformance.identify.probes import Observation, Probe
from shampoo_ref.conformance.model import PROFILES, Array, Case, Description, Profile, Vector
from shampoo_ref.conformance.ports.plain import Shape

# For a description that was written by hand, and so has no reach.
_SHAPES = [(8, 8), (24, 24), (70, 25), (26, 51), (263, 131)]
_SCALES: tuple[float, ...] = (0.03, 1e-4, 10.0, 1e-7)
_LOOSEST = {"float32": 0.01, "float16": 0.05, "bfloat16": 0.2}
# A port's reply may be at most 16 MiB long, and a zero takes little of that.
_MOST_ENTRIES, _MOST_NONZERO = 1_200_000, 200_000
_LONGEST_DENSE = 80
_NUDGE = 1e-6


def like_vectors(description: Description) -> list[Vector]:
    """A case that rounding would decide is left out."""
    options: dict[str, Any] = description.options
    shapes = description.reach.shapes or _SHAPES
    longest = description.reach.steps or LONG_RUN
    start = options.get("start_step", 1)
    every = options.get("refresh_every", 10 if description.algorithm == "soap" else 1)
    every = every if isinstance(every, int) else every[0][1]
    usual = min(start + 2 * every + 5, longest)
    matrices = [shape for shape in shapes if len(shape) == 2 and min(shape) > 3] or shapes
    jobs = [("shapes", shape, usual, _SCALES) for shape in shapes]
    jobs += [("scales", matrices[0], usual, (scale,)) for scale in (1e-4, 1e3)]
    jobs.append(("long", min(matrices, key=math.prod), longest, _SCALES))
    jobs.append(("fading", min(matrices, key=math.prod), longest, (1e-4,)))
    found = []
    for seed, (kind, shape, steps, scales) in enumerate(jobs):
        steps = min(steps, _MOST_ENTRIES // math.prod(shape))
        name = f"{description.algorithm}/like/{kind}-{'x'.join(map(str, shape))}-{seed}"
        if steps > start:
            probes = _probes(description, shape, steps, scales, np.random.default_rng([seed, 2]))
            if kind == "fading":
                probes = (dataclasses.replace(each, grads=died_down(each.grads)) for each in probes)
            vectors = (_vector(description, name, probe) for probe in probes)
            found.append(next(filter(None, vectors), None))
    if not any(found):
        raise ValueError("the description gives no case: it does not move, or rounding decides it")
    return [vector for vector in found if vector]


def _probes(
    description: Description,
    shape: Shape,
    steps: int,
    scales: Sequence[float],
    random: np.random.Generator,
) -> Iterator[Probe]:
    """The densest come first. A square corner leaves no null space in which rounding can act."""
    entries, algorithm = math.prod(shape), description.algorithm
    longest = entries if algorithm == "full_matrix_adagrad" else max(shape)
    is_cheap = longest <= _LONGEST_DENSE or algorithm == "muon"
    supports = [shape] if is_cheap and entries * steps <= _MOST_NONZERO else []
    if len(shape) == 2:
        sides = (24, 12) if description.precision != "float32" else (6, 3)
        supports += [(min(side, *shape),) * 2 for side in sides]
    for support in dict.fromkeys(supports):
        for scale in scales if math.prod(support) * steps <= _MOST_NONZERO else ():
            grads = scale * correlated(random, steps, support)
            if "step_on_first_gradient" in description.conventions and len(support) == 2:
                # In a dense gradient's own bases, that step would be rounding noise.
                grads[0] = scale * np.eye(*support) * np.linspace(1, 0.4, support[1])
            start = random.standard_normal(support) * param_size(description, scale)
            yield Probe.corner(shape, grads, start)


def _vector(description: Description, name: str, probe: Probe) -> Vector | None:
    seen = _run(description, probe)
    if not seen or not (tolerance := _tolerance(description, seen)):
        return None
    if "coupled_decay" in description.conventions and _drift(description, seen) > tolerance / 8:
        return None
    allowed: dict[Profile, float] = dict.fromkeys(PROFILES, tolerance)
    narrow = msgspec.structs.replace(description, precision="bfloat16")
    if description.algorithm == "muon" and (tolerance := _tolerance(narrow, seen)):
        allowed["bfloat16"] = tolerance
    options = {"lr": 1e-3} | ALWAYS_GIVEN[description.algorithm] | description.options
    options.pop("state_dtype", None)  # The profile says it.
    case = Case(
        id=name,
        tier="trajectory",
        algorithm=description.algorithm,
        options=options,
        param=Array.of(probe.whole(probe.start)),
        gradients=list(map(Array.of, probe.gradients())),
    )
    updates = seen.updates.reshape(probe.grads.shape)
    return Vector(
        case=case,
        about="The steps of a description, at its own settings.",
        rules=[],
        tolerances=allowed,
        expected=[{"update": Array.of(probe.whole(update))} for update in updates],
        like=description,
    )


def _run(description: Description, probe: Probe) -> Observation | None:
    """None if the description does not fit this shape."""
    params = [probe.start.ravel()]
    try:
        with np.errstate(all="ignore"):
            model = Model(description, probe)
            for at, grad in enumerate(probe.grads):
                params.append(params[-1] + model.update(params[-1], grad.ravel(), at))
    except (ArithmeticError, LookupError, ValueError):
        return None
    return Observation(probe, np.array(params[:-1]), np.diff(params, axis=0))


def _drift(description: Description, seen: Observation) -> float:
    """How far a rounding error takes a run whose parameter feeds back into its gradient."""
    noise = np.random.default_rng(0).uniform(-1, 1, seen.probe.grads.shape)
    grads = seen.probe.grads * (1 + _NUDGE * noise)
    nudged = _run(description, dataclasses.replace(seen.probe, grads=grads))
    return float(np.max(norms(nudged.updates - seen.updates) / sizes(seen))) if nudged else math.inf


def _tolerance(description: Description, seen: Observation) -> float | None:
    """One for all the steps, relative to each update's own norm. None if it is too loose."""
    lengths = norms(seen.updates)
    by_step = tolerances(description, seen, seen.updates) * sizes(seen)
    worst = float(np.max(by_step[lengths != 0] / lengths[lengths != 0], initial=0))
    return float(f"{1.05 * worst:.2g}") if 0 < worst <= _LOOSEST[description.precision] else None
