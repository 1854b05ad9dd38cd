"""Fresh probes for a description: those that confirm it, and the cases of `--like`."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from shampoo_ref.conformance.identify.boxes import ALWAYS_GIVEN, Observation, Probe, mixed
from shampoo_ref.conformance.identify.prediction import Model, norms, sizes, tolerances
from shampoo_ref.conformance.identify.structure import LATEST, NEVER, Structure
from shampoo_ref.conformance.model import (
    PROFILES,
    Array,
    Case,
    Description,
    Floats,
    Profile,
    Vector,
)
from shampoo_ref.conformance.ports.plain import Shape

LONG_RUN = 1100
SCALES = (1e-4, 1e3)
# A larger dense probe would make the model slow.
_DENSE_ENTRIES = 3000
_SUPPORT = 6
_MOST_BLOCKS = 70


class Designer:
    def __init__(self, description: Description, structure: Structure, seed: int) -> None:
        self.description, self.structure = description, structure
        self.algorithm, self.random = description.algorithm, np.random.default_rng([seed, 1])
        self.is_soap = self.algorithm == "soap"
        self.is_narrow = description.precision != "float32"
        self.side = max(structure.side + 1, 24 if self.is_narrow else 7)
        if self.algorithm == "full_matrix_adagrad":
            self.side = 3
        pieces = [structure.piece(axis) for axis in (0, 1)]
        self.longest = min(structure.longest, _MOST_BLOCKS * min(pieces) + 3)

    def matrices(self) -> Iterator[Probe]:
        """A match needs all of these. The cheapest come first."""
        side, structure = self.side, self.structure
        square = (side, side)
        yield self.probe(square, 24, has_jumps=True)
        yield self.probe((3 * side - 2, side + 1), 12)
        yield self.probe((side + 2, 2 * side + 3), 12)
        for scale in SCALES:
            yield self.probe(square, 8, scale)
        if (merge := structure.layout.get("merge", 0)) >= 16 and not self.is_narrow:
            if self.is_soap:  # Two entries of a vector leave no null space to choose a basis in.
                grads = correlated(self.random, structure.start + 20, (1, 2))
                # Both get a square before any basis turns, or a step may divide by rounding noise.
                grads[:2, 0] = (1, 0), (0, 0.6)
                yield Probe.corner((4, 4), grads)
            yield self.probe((4, 4), 20)
            yield self.probe((4, min(merge, 128) // 4), 8)
        longest = self.longest
        if self.algorithm == "full_matrix_adagrad":
            yield self.probe((longest, 1), 3)
            yield self.probe((17, 15), 3)
        else:
            medium = min(longest, 131)
            yield self.probe((medium, structure.width(medium) + 5), 4)
            yield self.probe((min(longest, 263, 2 * medium), medium), 3)
            yield self.probe((longest, structure.width(longest)), 2)
            yield self.probe((structure.width(longest), longest), 2)
        every = structure.every if structure.every < NEVER else 0
        steps = max(LONG_RUN, structure.start + every + 10) if every else LATEST
        side = max(structure.side, 12) if self.is_narrow else structure.side
        yield self.probe((side, side), steps, is_long=True)
        yield self.dying_down((side + 13, side + 2))

    def dying_down(self, shape: Shape) -> Probe:
        """A long run on small gradients after large ones, in which every average forgets."""
        probe = self.probe(shape, LONG_RUN, SCALES[0], is_long=True)
        return Probe.scattered(shape, probe.support, died_down(probe.grads), probe.start)

    def other_shapes(self) -> dict[str, list[Shape]]:
        """Libraries treat these in many ways of their own, so a match may leave them out."""
        thin = min(self.longest, 601)
        kinds: dict[str, list[Shape]] = {
            "some matrices with a side below 4": [(3, 2), (2, 5), (1, 9), (9, 1)],
            "very thin matrices": [(thin, 4)],
            "vectors": [(2,), (37,)],
            "arrays with three axes": [(6, 2, 3), (3, 4, 12), (2, 3, 2)],
            "arrays with four axes": [(12, 2, 3, 2), (12, 6, 3, 3)],
        }
        merge = self.structure.layout.get("merge", 0)
        if 16 <= merge < 1100:
            kinds["arrays with three axes"].append((5, merge // 6, 3))
        is_merged = max(merge, *self.structure.unprobed or [0]) >= 4 * thin
        if is_merged or self.algorithm == "full_matrix_adagrad":  # Its factor would be huge.
            del kinds["very thin matrices"]
        return kinds

    def short(self, shape: Shape) -> Probe:
        return self.probe(shape, 10 if math.prod(shape) < 200 else 3)

    def probe(
        self,
        shape: Shape,
        steps: int,
        scale: float = 0.03,
        *,
        has_jumps: bool = False,
        is_long: bool = False,
    ) -> Probe:
        """`steps` counts from the start of preconditioning, except in the long run."""
        start = self.structure.start
        quiet = start - 4 if start > 30 and not is_long else 0
        steps += 0 if is_long else start - 1 - quiet
        support = self.support(shape, is_long)
        sides = tuple(map(len, support))
        grads = scale * correlated(self.random, steps, sides)
        if has_jumps:
            grads[-14] = 0
            grads[-9:] *= 30
        size = 0 if quiet else param_size(self.description, scale)
        param = size * self.random.standard_normal(sides)
        return Probe.scattered(shape, support, grads, param, quiet)

    def support(self, shape: Shape, is_long: bool) -> list[Floats]:
        """Every entry, unless that is too slow, or leaves SOAP a null space to choose in."""
        if is_long:
            most = 12 if self.is_narrow else 2 if self.algorithm == "full_matrix_adagrad" else 4
            return [np.arange(min(most, *shape, *map(self.structure.piece, (0, 1))))] * 2
        is_small = math.prod(shape) <= (_DENSE_ENTRIES if self.algorithm != "muon" else 10**4)
        if self.algorithm == "full_matrix_adagrad":
            is_small = math.prod(shape) <= 64
        is_whole = shape[0] == shape[-1] <= min(map(self.structure.piece, (0, 1)))
        if len(shape) != 2 or (is_small and (not self.is_soap or is_whole)):
            return [np.arange(length) for length in shape]
        # As many indices in the first block as in the last, so that each block's part is square.
        ends = [self.ends(axis, length) for axis, length in enumerate(shape)]
        count = min(24 if self.is_narrow else _SUPPORT, *(len(r) for pair in ends for r in pair))
        return [np.concatenate([self.indices(piece, count) for piece in pair]) for pair in ends]

    def ends(self, axis: int, length: int) -> list[range]:
        """The first block of an axis, and the last that has more than one index."""
        size = self.structure.piece(axis)
        last = max(length - 2, 0) // size * size
        first = range(min(size, length))
        return [first, range(last, min(last + size, length))] if last else [first]

    def indices(self, piece: range, count: int) -> Floats:
        """They include its two ends, where a kernel's tiles are likeliest to be wrong."""
        if self.is_soap or count < 2:
            return np.array(piece[:count])
        inner = self.random.choice(piece[1:-1], count - 2, replace=False)
        return np.sort([piece[0], *inner, piece[-1]]).astype(int)


def died_down(grads: Floats) -> Floats:
    """The first few become much larger."""
    return np.concatenate([2.0**10 * grads[:12], grads[12:]])


def param_size(description: Description, scale: float) -> float:
    """Large enough for its decay to show, and small enough not to round the update away."""
    options: dict[str, Any] = description.options
    follows_gradient = options.get("graft") == "sgd"
    return float(3 * options.get("lr", 1e-3) * (scale if follows_gradient else 1))


def correlated(random: np.random.Generator, steps: int, sides: Shape) -> Floats:
    """Noise about a mean that swings, with a dense covariance along each axis."""
    swings = np.cos(np.arange(steps) / 3).reshape(-1, *[1] * len(sides))
    grads = random.standard_normal((steps, *sides))
    grads += swings * random.standard_normal(sides)
    for axis, length in enumerate(sides, 1):
        rotation = np.linalg.qr(random.standard_normal((length, length))).Q
        mixing = rotation * np.geomspace(1, 0.3, length)
        grads = np.moveaxis(np.moveaxis(grads, axis, -1) @ mixing.T, -1, axis)
    grads[0] = mixed(random, 1, sides)[0] / 2  # It may give the only root for long.
    return grads


# Cases that hold a port to a description. They keep its settings, and vary the rest.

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
