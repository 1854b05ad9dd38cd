"""Recompute the stored vectors with the oracle.

This is for work on shampoo-ref itself: it rewrites files in the package, and needs scikit-learn.
"""

import argparse
import sys
from collections.abc import Sequence
from typing import Any


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "families", nargs="*", metavar="FAMILY", help="by default, every family, and 'generated'"
    )


def run(arguments: argparse.Namespace) -> int:
    from shampoo_ref.conformance.family import family_names
    from shampoo_ref.conformance.generation.tolerances import UnfitCase

    if unknown := set(arguments.families) - set(names := [*family_names(), "generated"]):
        known = ", ".join(names)
        print(f"There is no family {min(unknown)!r}. There are: {known}", file=sys.stderr)
        return 2
    try:
        for name in arguments.families or names:
            _refit() if name == "generated" else _regenerate(name)
    except (UnfitCase, ModuleNotFoundError) as error:
        print(error, file=sys.stderr)
        return 1
    return 0


def _regenerate(name: str) -> None:
    from rich.progress import track

    from shampoo_ref.conformance import vectors
    from shampoo_ref.conformance.family import load_family
    from shampoo_ref.conformance.generation.tolerances import make_vector
    from shampoo_ref.conformance.model import VectorFile

    family, path = load_family(name), vectors.path_of(name)
    drafts = track(list(family.cases(0)), name, transient=True)
    made = [make_vector(family, draft) for draft in drafts]
    file = VectorFile(version=1, family=name, credit=family.credit, vectors=made)
    path.write_bytes(vectors.encode(file))
    print(f"{path}: {len(made)} vectors, {path.stat().st_size / 1000:.0f} kB")


def _refit() -> None:
    """Store the tolerances of every case of a full port, and the slow ones of some others."""
    import itertools
    from concurrent.futures import ProcessPoolExecutor

    import msgspec
    from rich.progress import track

    from shampoo_ref.conformance.generation.design import ALWAYS_GIVEN
    from shampoo_ref.conformance.generation.recipes import FITS, fit
    from shampoo_ref.conformance.generation.suite import EVERYTHING, recipes
    from shampoo_ref.conformance.model import PROFILES

    def claiming(options: list[str] | None, profiles: Sequence[str]) -> Any:
        algorithms = dict.fromkeys(EVERYTHING.algorithms, options)
        return msgspec.structs.replace(EVERYTHING, algorithms=algorithms, profiles=list(profiles))

    chosen = {recipe.id: recipe for recipe in recipes(claiming(None, PROFILES))}
    lists = [None, [*ALWAYS_GIVEN], [*ALWAYS_GIVEN, "weight_decay"]]
    for options, profiles in itertools.product(lists, [PROFILES, ["float64"], ["float32"]]):
        for recipe in recipes(claiming(options, profiles)):
            if recipe.kind in ("large", "long"):
                chosen[recipe.id] = recipe
    names = sorted(chosen)
    with ProcessPoolExecutor() as pool:
        found = pool.map(fit, [chosen[name] for name in names])
        fits = dict(zip(names, track(found, total=len(names), transient=True), strict=True))
    FITS.write_bytes(msgspec.json.encode(fits).replace(b',"', b',\n"') + b"\n")
    print(f"{FITS}: {len(fits)} tolerances")
