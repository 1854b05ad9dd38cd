"""The stored vectors: one JSON file for each family."""

import functools
from pathlib import Path

import msgspec

from shampoo_ref.conformance.model import Vector, VectorFile

FOLDER = Path(__file__).parent


def stored_families() -> list[str]:
    """The main family comes first."""
    return sorted((path.stem for path in FOLDER.glob("*.json")), key=lambda n: (n != "shampoo", n))


def path_of(family: str) -> Path:
    return FOLDER / f"{family}.json"


@functools.cache
def load_file(family: str) -> VectorFile:
    return read_file(path_of(family))


def read_file(path: Path) -> VectorFile:
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=VectorFile)
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read vectors from {path}: {error}") from None


def load_vectors(*families: str) -> list[Vector]:
    """These families' vectors, or all."""
    return [vector for name in families or stored_families() for vector in load_file(name).vectors]


def encode(file: VectorFile) -> bytes:
    """One vector to a line, so that a diff shows which have changed."""
    head = msgspec.json.encode(msgspec.structs.replace(file, vectors=[])).removesuffix(b"]}")
    return head + b"\n" + b",\n".join(map(msgspec.json.encode, file.vectors)) + b"\n]}\n"


def schema() -> bytes:
    """The JSON Schema of a family's file."""
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return (
        msgspec.json.format(msgspec.json.encode(dialect | msgspec.json.schema(VectorFile))) + b"\n"
    )
