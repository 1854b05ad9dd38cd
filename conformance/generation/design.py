"""What a port's claims allow a generated case to be. Cases use nothing else, so none is wasted."""

import itertools
import random
from collections.abc import Iterator
from typing import Any

from shampoo_ref.conformance.generation.levels import base_options, effective, levels
from shampoo_ref.conformance.generation.recipes import Recipe
from shampoo_ref.conformance.model import ALL_PROFILES, Profile
from shampoo_ref.conformance.port import Capabilities
from shampoo_ref.conformance.ports.backends.base import METHODS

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
