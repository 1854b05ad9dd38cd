"""Recompute the stored vectors with the oracle.

This is for work on shampoo-ref itself: it rewrites files in the package, and needs scikit-learn.
"""

import argparse
import sys


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("families", nargs="*", metavar="FAMILY", help="by default, every family")


def run(arguments: argparse.Namespace) -> int:
    from shampoo_ref.conformance.family import family_names
    from shampoo_ref.conformance.generation.generate import UnfitCase

    if unknown := set(arguments.families) - set(family_names()):
        known = ", ".join(family_names())
        print(f"There is no family {min(unknown)!r}. There are: {known}", file=sys.stderr)
        return 2
    try:
        for name in arguments.families or family_names():
            _regenerate(name)
    except (UnfitCase, ModuleNotFoundError) as error:
        print(error, file=sys.stderr)
        return 1
    return 0


def _regenerate(name: str) -> None:
    from rich.progress import track

    from shampoo_ref.conformance import vectors
    from shampoo_ref.conformance.family import load_family
    from shampoo_ref.conformance.generation.generate import make_vector
    from shampoo_ref.conformance.model import FORMAT_VERSION, VectorFile

    family, path = load_family(name), vectors.path_of(name)
    drafts = track(list(family.cases(0)), name, transient=True)
    made = [make_vector(family, draft) for draft in drafts]
    file = VectorFile(version=FORMAT_VERSION, family=name, credit=family.credit, vectors=made)
    path.write_bytes(vectors.encode(file))
    print(f"{path}: {len(made)} vectors, {path.stat().st_size / 1000:.0f} kB")
