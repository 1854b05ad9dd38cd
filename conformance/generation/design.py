"""What a port's claims allow a generated case to be. Cases use nothing else, so none is wasted."""

import itertools
import random
import re
from collections.abc import Iterator
from typing import Any

from shampoo_ref.algorithms.declarations import Declaration
from shampoo_ref.conformance.generation.recipes import Recipe
from shampoo_ref.conformance.model import ALL_PROFILES, Option, Profile
from shampoo_ref.conformance.oracle.exact import array_shape
from shampoo_ref.conformance.port import Capabilities
from shampoo_ref.conformance.ports.backends.base import METHODS

# The values that generated cases give each option, read from the options' declarations.

# They change no update, or else they belong to the composite step, whose combinations are stored.
UNGENERATED = {
    "state_dtype",
    "state_device",
    "solver",
    "on_nonfinite",
    "max_iterations",
    "seed",
    "log_metrics",
}
_COMPOSITE = {"l1", "l2_norm", "squared_l2", "radius", "lower", "upper"}
EACH_AXIS = "one for each axis"
_LEAST_IN_BFLOAT16 = 15  # A matrix with a shorter side is too noisy.

# Numbers that matter at the cases' sizes. They are dyadic, so that float32 holds them.
_NUMBERS: dict[str, list[Any]] = {
    "lr": [0.5, 0.125],
    "betas": [[0.75, 0.875], [0.5, 0.9375]],
    "eps": [2.0**-6, 2.0**-10],
    "delta": [0.25, 1.0],
    "weight_decay": [0.25],
    "batch_axes": [[0]],
    "block_size": [4, EACH_AXIS],
    "relative_ridge": [0.125],
    "graft_gain": [2.5],
    "coefficients": [[3.0, -3.25, 1.25]],
    "merge": [6],
    "max_dim": [3],
    "start_step": [4],
    "exponents": [0.375, EACH_AXIS],
    "p": [1.0, 3.0],
    "q": [1.0, 4.0],
    "graft_eps": [2.0**-4],
}
_FOR_ANY_OTHER = (0.5, 3, [0.5, 0.75])  # An option gets the first of these that it accepts.
ALWAYS_GIVEN = ("lr", "betas", "eps", "delta")
_OF_GRAFTING = {"graft_beta", "graft_eps", "graft_gain"}
_WITH_DIAGONAL = {"diagonal", "weight_decay", "nesterov", "block_size", *_OF_GRAFTING}


def levels(claims: Capabilities, algorithm: str) -> dict[str, list[Any]]:
    """Each claimed option's values. None stands for leaving it out."""
    found = {}
    for name, declared in METHODS[algorithm].declarations().items():
        if name in UNGENERATED | _COMPOSITE or only_refuses(algorithm, name):
            continue

        def accepts(value: Any, rule: Any = declared.rule) -> bool:
            return bool(rule.accepts(tuple(value) if isinstance(value, list) else value))

        numbers = _NUMBERS.get(name) or [*filter(accepts, _FOR_ANY_OTHER)][:1]
        if name == "eps" and algorithm == "muon":  # It serves only `diagonal`.
            numbers = [None, 2.0**-6]
        values = [v for v in (*numbers, *words_of(declared)) if v is None or v != declared.default]
        values = [v for v in values if v is None or _is_claimed(claims, algorithm, name, v)]
        if any(value is not None for value in values):
            found[name] = values if name in ALWAYS_GIVEN else [None, *values]
    return found


def words_of(declared: Declaration) -> list[Any]:
    """The strings and the flags that an option accepts."""
    return [
        *re.findall(r"'(\w+)'", declared.rule.allowed),
        *filter(declared.rule.accepts, (True, False)),
    ]


def base_options(claims: Capabilities, algorithm: str) -> dict[str, Option]:
    """Those that every case gives."""
    first = {name: values[0] for name, values in levels(claims, algorithm).items()}
    return {name: value for name, value in first.items() if value is not None}


def only_refuses(algorithm: str, name: str) -> bool:
    return (algorithm, name) == ("full_matrix_adagrad", "max_dim")


def effective(
    algorithm: str, options: dict[str, Any], shape: tuple[int, ...], profile: str
) -> dict[str, Option]:
    """Without what is refused or changes nothing. Of p, q and exponents, the first stays."""
    kept = {name: value for name, value in options.items() if value is not None}
    if len(shape) < 2 or kept.get("diagonal"):
        kept.pop("batch_axes", None)
    if profile == "bfloat16" and "batch_axes" in kept:
        lengths = array_shape(shape, {"batch_axes": kept["batch_axes"]})
        if len(lengths) != 2 or min(lengths) < _LEAST_IN_BFLOAT16:
            del kept["batch_axes"]
    if algorithm == "muon" and len(array_shape(shape, kept)) > 2:  # It is folded whole.
        kept = {name: value for name, value in kept.items() if name not in ("merge", "block_size")}
    merged = array_shape(shape, kept)
    powers = [name for name in kept if name in ("p", "q", "exponents")]
    idle = set(powers[1:]) | ({"p", "q"} if len(merged) != 2 else set())
    if merged == shape["batch_axes" in kept :]:
        idle.add("merge")
    if kept.get("diagonal"):
        idle |= kept.keys() - _WITH_DIAGONAL - set(ALWAYS_GIVEN)
    elif kept.get("graft") in (None, "sgd"):
        idle |= {"graft_beta", "graft_eps"}
    if "graft" not in kept:
        idle |= {"start_step"} if kept.get("diagonal") else {"start_step", "graft_gain"}
    if kept.get("graft") == "adagrad":
        idle.add("graft_beta")
    if profile == "bfloat16" and kept.get("iterations") == "exact":
        idle.add("iterations")
    if kept.get("iterations") == "exact":
        idle.add("coefficients")
    if kept.get("exponents") == EACH_AXIS:
        kept["exponents"] = [(3 - axis % 3) / 8 for axis in range(len(merged))]
    if kept.get("block_size") == EACH_AXIS:  # The last axis is cut unevenly, the short piece first.
        *others, last = merged
        kept["block_size"] = [
            *[None] * len(others),
            [n for n in (last // 2, last - last // 2) if n],
        ]
        idle |= {"block_size"} if kept.get("diagonal") else set()
    return {name: value for name, value in kept.items() if name not in idle}


def _is_claimed(claims: Capabilities, algorithm: str, name: str, value: Any) -> bool:
    return claims.has_option(algorithm, name, [0.0] if value == EACH_AXIS else value)


Shape = tuple[int, ...]
ANY_GRAFT = "the first graft that the port claims"
_CANDIDATES = 80

# By order. SOAP's have no null space for a solver to choose in, and bfloat16's average out errors.
_SMALL: dict[str, dict[int, Shape]] = {
    "": {1: (7,), 2: (7, 4), 3: (2, 3, 5), 4: (2, 5, 2, 2)},
    "soap": {1: (7,), 2: (5, 5), 3: (2, 3, 5), 4: (2, 5, 2, 2)},
    "bfloat16": {1: (37,), 2: (98, 46), 3: (45, 2, 47), 4: (45, 5, 2, 9)},
}
# Without one of these, a case that has it would only repeat another.
_LAYOUT = {"batch_axes", "merge", "block_size", "max_dim", "diagonal", "p", "q", "iterations"}
# ε is compared with this power of the gradients. KL-Shampoo's factors always start at I.
_POWER_OF_EPS = {"adamw_shampoo": 2, "shampoo": 2, "kl_shampoo": 0}


def designers(claims: Capabilities, seed: int) -> list["Designer"]:
    found = [Designer(claims, name, seed) for name in METHODS if name in claims.algorithms]
    return [designer for designer in found if designer.usable and "trajectory" in claims.tiers]


class Designer:
    def __init__(self, claims: Capabilities, algorithm: str, seed: int) -> None:
        self.claims, self.algorithm, self.seed = claims, algorithm, seed
        self.levels, self.base = levels(claims, algorithm), base_options(claims, algorithm)
        self.orders = [order for order in (2, 1, 3, 4) if order in (claims.orders or [order])]
        self.profiles = [
            profile
            for profile in ALL_PROFILES
            if profile in claims.profiles and (profile != "bfloat16" or algorithm == "muon")
        ]
        needed = METHODS[algorithm].declarations().keys() & {"lr", "betas", "eps", "delta"}
        needed -= {"eps"} if algorithm in ("soap", "muon") else set()
        self.usable = bool(self.orders and self.profiles) and needed <= self.base.keys()

    def recipe(
        self, kind: str, profile: Profile, shape: Shape, steps: int, options: Any, **more: Any
    ) -> Recipe:
        if options.get("graft") == ANY_GRAFT:
            # float32 would round classic Shampoo's default of 0.999 too far.
            graft = next(filter(None, self.levels.get("graft", [])), None)
            options = {"graft_beta": 0.9375} | options | {"graft": graft}
        claimed = {
            name: value
            for name, value in options.items()
            if name in self.levels and (value in self.levels[name] or self.has(name, value))
        }
        if profile == "bfloat16" and claimed.get("block_size") == 4:
            claimed["block_size"] = 49
        given = effective(
            self.algorithm,
            claimed | {n: v for n, v in self.base.items() if n not in claimed},
            shape,
            profile,
        )
        return Recipe(
            algorithm=self.algorithm,
            kind=kind,
            profile=profile,
            options=given,
            shape=shape,
            steps=steps,
            seed=self.seed,
            **more,
        )

    def if_claimed(
        self, kind: str, profile: Profile, shape: Shape, steps: int, options: Any, **more: Any
    ) -> Iterator[Recipe]:
        """The recipe, unless the port lacks its order or one of its layout's options."""
        made = self.recipe(kind, profile, shape, steps, options, **more)
        if self.takes(shape) and options.keys() & _LAYOUT <= made.options.keys():
            yield made

    def takes(self, shape: Shape) -> bool:
        return self.claims.orders is None or len(shape) in self.claims.orders

    def small_shape(self, profile: Profile, order: int) -> Shape:
        return (_SMALL.get(profile) or _SMALL.get(self.algorithm) or _SMALL[""])[order]

    def pairwise(self) -> Iterator[Recipe]:
        """Any two values, of the options, the order or the profile, meet where both can matter."""
        factors: dict[str, list[Any]] = self.levels | {
            "order": self.orders,
            "profile": self.profiles,
        }
        settings = [(name, at) for name, values in factors.items() for at in range(len(values))]
        pairs = [(a, b) for a, b in itertools.combinations(settings, 2) if a[0] != b[0]]
        rng, unmet = random.Random(self.seed), set(pairs)

        def candidate(forced: dict[str, int]) -> tuple[Recipe, set[Any]]:
            # `diagonal` overrides most options, so it comes only where it is asked for.
            picks = {n: int(rng.random() * len(v)) * (n != "diagonal") for n, v in factors.items()}
            picks = forced | picks | forced
            row = {name: factors[name][at] for name, at in picks.items()}
            profile, order = row.pop("profile"), row.pop("order")
            made = self.recipe("pairwise", profile, self.small_shape(profile, order), 8, row)
            met = [(n, picks[n] if n in made.options or n not in row else 0) for n in factors]
            return made, unmet.intersection(itertools.combinations(met, 2))

        # Those that set two options are the hardest to meet.
        for pair in sorted(pairs, key=lambda pair: -min(pair[0][1], pair[1][1])):
            if pair in unmet:
                drawn = [candidate(dict(pair)) for _ in range(_CANDIDATES)]
                if fitting := [each for each in drawn if pair in each[1]]:
                    made, met = max(fitting, key=lambda each: len(each[1]))
                    unmet -= met
                    yield made
                unmet.discard(pair)

    def has(self, name: str, value: Any) -> bool:
        return name in self.levels and self.claims.has_option(self.algorithm, name, value)

    def distinct_profiles(self) -> list[Profile]:
        """`mixed` has float64's arithmetic."""
        return [p for p in self.profiles if p != "mixed" or "float64" not in self.profiles]

    def in_turn(self, at: int) -> Profile:
        profiles = self.distinct_profiles()
        return profiles[at % len(profiles)]

    def at_scale(self, scale: float) -> dict[str, float]:
        """The options that keep a case as well-conditioned when its gradients are scaled."""
        powers = {"eps": _POWER_OF_EPS.get(self.algorithm, 1), "delta": 1}
        base: dict[str, Any] = self.base
        return {name: base[name] * scale**power for name, power in powers.items() if name in base}
