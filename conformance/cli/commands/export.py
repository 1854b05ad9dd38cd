"""Write the test vectors, and their JSON schema, into a folder.

Each family has a file, FAMILY.json, beside schema.json. Earlier files of those names are replaced.
"""

import argparse
import shutil
import sys
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="made if it does not exist")
    parser.add_argument(
        "--generated", action="store_true", help="also write generated.json, of about 100 MB"
    )


def run(arguments: argparse.Namespace) -> int:
    from shampoo_ref.conformance import vectors

    folder = arguments.folder
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for family in vectors.stored_families():
            written = shutil.copyfile(vectors.path_of(family), folder / f"{family}.json")
            print(f"{written}: {len(vectors.load_vectors(family))} vectors")
        if arguments.generated:
            _write_generated(folder / "generated.json")
        (folder / "schema.json").write_bytes(vectors.schema())
    except OSError as error:
        print(f"Cannot export to {folder}: {error}", file=sys.stderr)
        return 2
    print(folder / "schema.json")
    return 0


def _write_generated(path: Path) -> None:
    from shampoo_ref.conformance.generation.suite import EVERYTHING, generated
    from shampoo_ref.conformance.model import FORMAT_VERSION, VectorFile
    from shampoo_ref.conformance.vectors import encode

    made = list(generated(EVERYTHING))
    path.write_bytes(
        encode(VectorFile(version=FORMAT_VERSION, family="generated", credit="", vectors=made))
    )
    print(f"{path}: {len(made)} vectors")
