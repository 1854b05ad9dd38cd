"""The stored vectors: one JSON file for each family."""

import functools
from pathlib import Path
from typing import Literal

import msgspec

from shampoo_ref.conformance.model import DEFAULT_FEATURES, Vector, VectorFile

FOLDER = Path(__file__).parent
SIZE_LIMIT = 256 * 2**20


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
        file = msgspec.json.decode(read_text(path, SIZE_LIMIT), type=VectorFile)
        for vector in file.vectors:
            if fault := _fault(vector):
                raise ValueError(f"{vector.case.id} {fault}")
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read vectors from {path}: {error}") from None
    return file


def read_text(path: Path, limit: int) -> str:
    """It reads no more than the limit, since a pipe does not tell its size."""
    with path.open("rb") as file:
        content = file.read(limit + 1)
    if len(content) > limit:
        raise ValueError(f"it is larger than the limit of {limit >> 20} MiB")
    return content.decode("utf-8-sig")


def _fault(vector: Vector) -> str | None:
    """What would otherwise be blamed on the port."""
    if not vector.tolerances or min(vector.tolerances.values()) <= 0:
        return "needs tolerances above zero"
    if not vector.expected or not all(vector.expected):
        return "lacks its expected arrays"
    if vector.case.tier != "primitive" and not vector.case.tracks():
        return "has no parameter"
    resumes = vector.case.resume_after
    if resumes != sorted(set(resumes) & set(range(1, len(vector.expected)))):
        return "needs rising steps in resume_after, each before the last step"
    for track in vector.case.tracks():
        if len(track.gradients) != len(vector.expected):
            return f"has {len(track.gradients)} gradients for {len(vector.expected)} expected steps"
        updates = [step.get(track.name) for step in vector.expected]
        arrays = [*filter(None, track.gradients), *updates]
        if any(array is None or array.shape != track.param.shape for array in arrays):
            return f"needs gradients and updates of shape {list(track.param.shape)}"
    return None


def load_vectors(*families: str) -> list[Vector]:
    """These families' vectors, or all."""
    return [vector for name in families or stored_families() for vector in load_file(name).vectors]


def needs_named_feature(vector: Vector) -> bool:
    return not set(vector.case.features()) <= set(DEFAULT_FEATURES)


def file_of(family: str, vectors: list[Vector], least_version: Literal[2, 3]) -> VectorFile:
    version: Literal[2, 3, 4] = 4 if any(map(needs_named_feature, vectors)) else least_version
    return VectorFile(version=version, family=family, credit="", vectors=vectors)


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
