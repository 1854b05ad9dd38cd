"""All the vectors for one port: the stored ones under its conventions, and the generated ones."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import msgspec

from shampoo_ref.conformance.conventions import concerning
from shampoo_ref.conformance.generation.design import recipes
from shampoo_ref.conformance.generation.recipes import Recipe, vector_of
from shampoo_ref.conformance.generation.tolerances import ceiling, float64_tolerance
from shampoo_ref.conformance.model import ALL_PROFILES, RULES, Array, Profile, Vector
from shampoo_ref.conformance.oracle.float64 import Float64Oracle, can_run
from shampoo_ref.conformance.port import Capabilities, NotCovered
from shampoo_ref.conformance.ports.backends.base import METHODS
from shampoo_ref.conformance.vectors import load_vectors

EVERYTHING = Capabilities(
    name="everything",
    algorithms=dict.fromkeys(METHODS),
    profiles=list(ALL_PROFILES),
    rules=list(RULES),
    protocol=2,
)


class Entry(NamedTuple):
    """A case in one profile. A generated vector is made when asked for, and may turn out unfit."""

    id: str
    profile: Profile
    vector: Callable[[], Vector | None]


def entries(claims: Capabilities, vectors: Sequence[Vector] | None = None) -> list[Entry]:
    """Of these vectors, or else of the stored ones and those generated for these claims."""
    found = [
        Entry(vector.case.id, profile, functools.partial(_given, vector))
        for vector in (load_vectors() if vectors is None else vectors)
        for profile in ALL_PROFILES
        if profile in vector.tolerances
    ]
    if vectors is None:
        found += _generated(
            msgspec.json.encode(msgspec.structs.replace(claims, name="", version=""))
        )
    return found


def generated(claims: Capabilities, seed: int = 0) -> Iterator[Vector]:
    return filter(None, (vector_of(recipe, claims) for recipe in recipes(claims, seed)))


def under_conventions(vector: Vector, profile: Profile, claims: Capabilities) -> Vector:
    """With the outputs and the tolerance that the port's conventions give it."""
    conventions = concerning(claims.conventions, vector.case)
    if vector.like or conventions == vector.conventions:
        return vector
    if not can_run(vector.case):
        raise NotCovered(f"convention {min(conventions | vector.conventions)} in this kind of case")
    oracle = Float64Oracle(profile, conventions, claims.rules)
    if (tolerance := float64_tolerance(oracle, vector.case)) > ceiling(profile):
        raise NotCovered("a case that its conventions make ill-conditioned")
    if lacking := [rule for rule in sorted(oracle.rules) if not claims.has_rule(rule)]:
        raise NotCovered(lacking[0])
    outputs = oracle.expected(vector.case)
    expected = [{name: Array.of(x) for name, x in step.items()} for step in outputs]
    return msgspec.structs.replace(
        vector, expected=expected, tolerances={profile: tolerance}, conventions=conventions
    )


def _given(vector: Vector) -> Vector:
    return vector


@functools.lru_cache(maxsize=4)
def _generated(encoded: bytes) -> list[Entry]:
    """Ports with the same claims share their vectors."""
    claims = msgspec.json.decode(encoded, type=Capabilities)
    distinct: dict[str, Recipe] = {recipe.id: recipe for recipe in recipes(claims)}
    return [
        Entry(name, recipe.profile, functools.cache(functools.partial(vector_of, recipe, claims)))
        for name, recipe in distinct.items()
    ]
