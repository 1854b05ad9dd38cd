"""Which cases to generate for a port. They use only what it claims, so that none is wasted."""

import itertools
import random
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from shampoo_ref.conformance.generation.levels import base_options, effective, levels
from shampoo_ref.conformance.generation.recipes import Recipe
from shampoo_ref.conformance.model import ALL_PROFILES, Profile
from shampoo_ref.conformance.port import Capabilities
from shampoo_ref.conformance.ports.backends.base import METHODS

Shape = tuple[int, ...]
KINDS = ("pairwise", "shapes", "large", "long", "faint", "model")
_CANDIDATES = 80
_LONG_STEPS = 640

# By order. SOAP's have no null space for a solver to choose in, and bfloat16's average out errors.
_SMALL: dict[str, dict[int, Shape]] = {
    "": {1: (7,), 2: (7, 4), 3: (2, 3, 5), 4: (2, 5, 2, 2)},
    "soap": {1: (7,), 2: (5, 5), 3: (2, 3, 5), 4: (2, 5, 2, 2)},
    "bfloat16": {1: (37,), 2: (98, 46), 3: (45, 2, 47), 4: (45, 5, 2, 9)},
}
# Those that the pairwise design lacks: square, wide and thin. The second list is for bfloat16.
_OTHER_SHAPES = [(6, 6), (3, 8), (9, 1)], [(61, 61), (46, 98), (150, 15)]
_STALE = {"refresh_every": 2, "bias_correction": True, "nesterov": True}
# No length is a multiple of any tile. The last has enough state to be written in place.
_LARGE: list[tuple[Shape, dict[str, Any]]] = [
    ((293, 37), {}),
    ((43, 271), {"weight_decay": 0.25, **_STALE}),
    ((19, 67, 7), {}),
    ((151, 139), {"graft": "adam", **_STALE}),
    ((67 * 3, 7), {"block_size": 3}),
    ((13 * 293,), {"block_size": 293}),
]
_OWN_LARGE: dict[str, list[tuple[Shape, dict[str, Any]]]] = {
    "full_matrix_adagrad": [((293,), {}), ((19, 13), {}), *_LARGE[-2:]],
    "soap": [((37, 37), {"refresh_every": 2}), ((293, 37), {"max_dim": 200}), _LARGE[2]],
}
_LONG: list[dict[str, Any]] = [
    {
        "refresh_every": 7,
        "bias_correction": True,
        "betas": [0.875, 255 / 256],
        "weight_decay": 0.25,
    },
    {"refresh_every": 7, "graft": "adam", "start_step": 300, "betas": [0.875, 255 / 256]},
]


def recipes(claims: Capabilities, seed: int = 0) -> Iterator[Recipe]:
    for designer in designers(claims, seed):
        yield from designer.pairwise()
        yield from designer.shapes()
        yield from designer.large()
        yield from designer.long()
        yield from designer.models()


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
        claimed = {
            name: value
            for name, value in options.items()
            if name in self.levels and (value in self.levels[name] or self._has(name, value))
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

    def shapes(self) -> Iterator[Recipe]:
        """Muon's scale depends on the shape, so each of its values meets each shape."""
        if 2 not in self.orders or self.algorithm in ("soap", "full_matrix_adagrad"):
            return
        for profile in (p for p in self.profiles if p in (self.profiles[0], "bfloat16")):
            for shape in _OTHER_SHAPES[profile == "bfloat16"]:
                for scale in self.levels.get("scale", [None]):
                    yield self.recipe("shapes", profile, shape, 3, {"scale": scale})

    def large(self) -> Iterator[Recipe]:
        """The first runs in every profile, and the others take turns."""
        for at, (shape, options) in enumerate(_OWN_LARGE.get(self.algorithm, _LARGE)):
            steps = 5 if self.algorithm == "soap" or "refresh_every" in options else 2
            profiles = self._for_costly_cases()
            needs = options.keys() & {"block_size", "max_dim"}
            if len(shape) in self.orders and needs <= self.levels.keys():
                for profile in [profiles[(at + 1) % len(profiles)]] if at else profiles:
                    exact = {"eps": 2.0**-24} if profile == "float64" and "eps" in self.base else {}
                    yield self.recipe("large", profile, shape, steps, options | exact)

    def long(self) -> Iterator[Recipe]:
        profiles = self._for_costly_cases()
        for at, options in enumerate(_LONG if self._has("graft", "adam") else _LONG[:1]):
            for profile in profiles[: 1 if at else None]:
                shape = self.small_shape(profile, self.orders[0])
                if profile != "bfloat16":
                    yield self.recipe("long", profile, shape, _LONG_STEPS, options)
                elif len(shape) == 2:  # A smaller array is too noisy, and a longer run too large.
                    yield self.recipe("long", profile, (29, 67), 280, {"betas": options["betas"]})
        if self.algorithm == "muon":  # An ε in the norm shows only where the gradients are faint.
            for profile in profiles:
                shape = self.small_shape(profile, self.orders[0])[::-1]
                yield self.recipe("faint", profile, shape, 8, {}, scale=2.0**-32)
                yield self.recipe("faint", profile, shape, 8, {"nesterov": False}, scale=2.0**-24)

    def models(self) -> Iterator[Recipe]:
        """The cases of protocol 2. Their three parameters have the same shape."""
        claims, profile = self.claims, self.profiles[0]
        if claims.protocol == 1 or "several_parameters" not in claims.features:
            return
        shape = self.small_shape(profile, self.orders[0])
        options = {"weight_decay": 0.25, "refresh_every": 3, "bias_correction": True}
        own = {
            **{"lr": 0.25, "weight_decay": 0.5, "betas": [0.25, 0.75], "eps": 0.125, "delta": 0.5},
            **{"refresh_every": 2, "bias_correction": False, "iterations": 3},
            "block_size": 4,
            "nesterov": self.algorithm != "muon",
        }
        own = {name: value for name, value in own.items() if self._has(name, value)}
        if profile == "bfloat16" or (self.algorithm == "muon" and len(shape) > 2):
            own.pop("block_size", None)
        for extra in claims.features:
            more = {"own_options": own} if extra == "own_options" else {}
            yield self.recipe("model", profile, shape, 8, options, extra=extra, **more)
        if claims.has_option(self.algorithm, "on_nonfinite", "skip"):
            made = self.recipe("model", profile, shape, 8, options, extra="nonfinite")
            made.options["on_nonfinite"] = "skip"
            yield made

    def fresh(self, rng: random.Random) -> Recipe:
        """Any options, shape and length. Large cases are short, and long ones small."""
        profile, order = rng.choice(self.profiles), rng.choice(self.orders)
        entries, steps = rng.choice([(40, 300), (100, 40), (100, 12), (2000, 6), (30000, 3)])
        if self.algorithm == "full_matrix_adagrad":
            entries = min(entries, 300)
        longest = min(round(2 * entries ** (1 / order)), 300 if order > 1 else entries, 300)
        shape = tuple(rng.randint(1 + (order == 1), longest) for _ in range(order))
        if self.algorithm == "full_matrix_adagrad" and order > 1:
            shape = tuple(max(1, length // 2) for length in shape)
        if self.algorithm == "soap" and order == 2:
            shape = (min(shape),) * 2
        names = rng.sample(sorted(self.levels), len(self.levels))
        options = {name: rng.choice(self.levels[name]) for name in names if rng.random() < 0.6}
        for name in sorted(
            options.keys() & {"block_size", "max_dim", "refresh_every", "start_step"}
        ):
            is_length = name in ("block_size", "max_dim")
            span = (max(shape) // 3 + 1, max(shape)) if is_length else (2, max(2, steps // 2))
            options[name] = options[name] and rng.randint(*span)
        made = self.recipe("fresh", profile, shape, rng.randint(2, steps), options)
        extras = [*self.claims.features] * ("several_parameters" in self.claims.features)
        has_extra = self.claims.protocol > 1 and extras and entries <= 100 and rng.random() < 0.5
        extra = rng.choice(extras) if has_extra else ""
        own: dict[str, Any] = {"lr": 0.25} if extra == "own_options" else {}
        return replace(made, seed=rng.randrange(2**31), extra=extra, own_options=own)

    def _has(self, name: str, value: Any) -> bool:
        return name in self.levels and self.claims.has_option(self.algorithm, name, value)

    def _for_costly_cases(self) -> list[Profile]:
        """`mixed` has float64's arithmetic."""
        return [p for p in self.profiles if p != "mixed" or "float64" not in self.profiles]
