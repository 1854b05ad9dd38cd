"""Write the test vectors, and their JSON schema, into a folder.

Each family has a file, FAMILY.json, beside schema.json. Earlier files of those names are replaced.
"""

import argparse
import shutil
import sys
from pathlib import Path
from typing import Literal

from shampoo_ref.conformance.cli.arguments import add_like
from shampoo_ref.conformance.model import Vector


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="made if it does not exist")
    what = parser.add_mutually_exclusive_group()
    what.add_argument(
        "--generated", action="store_true", help="also write generated.json and features.json"
    )
    add_like(what, "write only like.json, with the cases of")


def run(arguments: argparse.Namespace) -> int:
    from shampoo_ref.conformance import vectors
    from shampoo_ref.conformance.generation.suite import EVERYTHING, generated
    from shampoo_ref.conformance.identify.confirmation import like_vectors
    from shampoo_ref.conformance.identify.storing import read_description

    folder = arguments.folder
    try:
        description = read_description(arguments.like) if arguments.like else None
        folder.mkdir(parents=True, exist_ok=True)
        if description:
            _write(folder, "like", 3, like_vectors(description))
        for family in () if description else vectors.stored_families():
            written = shutil.copyfile(vectors.path_of(family), folder / f"{family}.json")
            print(f"{written}: {len(vectors.load_vectors(family))} vectors")
        if arguments.generated:
            made = list(generated(EVERYTHING))
            needs = vectors.needs_named_feature
            _write(folder, "generated", 2, [vector for vector in made if not needs(vector)])
            _write(folder, "features", 2, list(filter(needs, made)))
        (folder / "schema.json").write_bytes(vectors.schema())
    except (OSError, ValueError) as error:
        print(f"Cannot export to {folder}: {error}", file=sys.stderr)
        return 2
    print(folder / "schema.json")
    return 0


def _write(folder: Path, family: str, version: Literal[2, 3], made: list[Vector]) -> None:
    from shampoo_ref.conformance.vectors import encode, file_of

    path = folder / f"{family}.json"
    path.write_bytes(encode(file_of(family, made, version)))
    print(f"{path}: {len(made)} vectors")
