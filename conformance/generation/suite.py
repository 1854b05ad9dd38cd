"""All the vectors for one port: the stored ones under its conventions, and the generated ones."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from shampoo_ref.conformance.conventions import concerning
from shampoo_ref.conformance.generation import features, kinds
from shampoo_ref.conformance.generation.design import Designer, designers
from shampoo_ref.conformance.generation.recipes import THOROUGH_KINDS, Recipe, vector_of
from shampoo_ref.conformance.generation.tolerances import ceiling, float64_tolerance
from shampoo_ref.conformance.model import ALL_PROFILES, FEATURES, RULES, Array, Profile, Vector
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
    features=list(FEATURES),
)


# The kinds of case that every check has, and those that a thorough one adds.
_USUAL = (
    *(Designer.pairwise, kinds.shapes, kinds.structure, kinds.tensors, kinds.large, kinds.long),
    *(
        kinds.faint,
        kinds.iterations,
        features.models,
        features.resume,
        features.intervals,
        features.narrow,
    ),
)
_THOROUGH = (kinds.real, kinds.longest, features.crowd)
KINDS = (
    *("pairwise", "shapes", "structure", "tensors", "large", "long", "faint", "iterations"),
    *("model", "resume", "intervals", "narrow", *THOROUGH_KINDS),
)


class Entry(NamedTuple):
    """A case in one profile. A generated vector is made when asked for, and may turn out unfit.

    One that `is_given` may come from an earlier release.
    """

    id: str
    profile: Profile
    vector: Callable[[], Vector | None]
    is_given: bool = False


def entries(
    claims: Capabilities, vectors: Sequence[Vector] | None = None, thorough: bool = False
) -> list[Entry]:
    """Of these vectors, or else of the stored ones and those generated for these claims."""
    found = [
        Entry(vector.case.id, profile, functools.partial(_given, vector), vectors is not None)
        for vector in (load_vectors() if vectors is None else vectors)
        for profile in ALL_PROFILES
        if profile in vector.tolerances
    ]
    if vectors is None:
        # Ports share the vectors that they have in common, which depend on no other claim.
        judged_by = msgspec.json.encode([claims.conventions, claims.has_rule("rank_rule")])
        for recipe in recipes(claims, thorough=thorough):
            make = functools.partial(vector_of, recipe, claims)
            if recipe.kind not in THOROUGH_KINDS:  # Those would fill the memory.
                make = _shared(judged_by).setdefault(recipe.id, functools.cache(make))
            found.append(Entry(recipe.id, recipe.profile, make))
    return found


def recipes(claims: Capabilities, seed: int = 0, thorough: bool = False) -> list[Recipe]:
    """Claims that leave out an option can make two recipes the same."""
    found = {
        recipe.id: recipe
        for designer in designers(claims, seed)
        for kind in (*_USUAL, *(_THOROUGH if thorough else ()))
        for recipe in kind(designer)
    }
    return list(found.values())


def generated(claims: Capabilities, seed: int = 0) -> Iterator[Vector]:
    return filter(None, (vector_of(recipe, claims) for recipe in recipes(claims, seed)))


def under_conventions(vector: Vector, profile: Profile, claims: Capabilities) -> Vector:
    """With the outputs and the tolerance that the port's conventions give it."""
    conventions = concerning(claims.conventions, vector.case)
    if vector.like or conventions == vector.conventions:
        return vector
    if not can_run(vector.case):
        raise NotCovered(f"convention {min(conventions | vector.conventions)} in this kind of case")
    oracle = Float64Oracle(profile, conventions)
    if (tolerance := float64_tolerance(oracle, vector.case)) > ceiling(profile):
        raise NotCovered("a case that its conventions make ill-conditioned")
    if lacking := [rule for rule in sorted(oracle.rules) if not claims.has_rule(rule)]:
        raise NotCovered(lacking[0])
    expected = Array.of_outputs(oracle.expected(vector.case))
    return msgspec.structs.replace(
        vector, expected=expected, tolerances={profile: tolerance}, conventions=conventions
    )


def _given(vector: Vector) -> Vector:
    return vector


@functools.lru_cache(maxsize=4)
def _shared(judged_by: bytes) -> dict[str, Any]:
    return {}
