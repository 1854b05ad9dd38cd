"""A description as a JSON file."""

import math
import os
from pathlib import Path
from typing import Any

import msgspec

from shampoo_ref.conformance.conventions import require_valid
from shampoo_ref.conformance.family import family_for, load_family
from shampoo_ref.conformance.model import Description
from shampoo_ref.conformance.ports.backends.base import METHODS
from shampoo_ref.conformance.ports.peers.field import findings
from shampoo_ref.conformance.vectors import read_text

_SIZE_LIMIT = 2**20
_MOST_ENTRIES, _MOST_STEPS, _LONGEST = 10**6, 10**4, 4096


def write_description(description: Description, path: str | os.PathLike[str]) -> None:
    Path(path).write_bytes(msgspec.json.format(msgspec.json.encode(description)) + b"\n")


def read_description(source: str | os.PathLike[str]) -> Description:
    """From a file, or else that of the library with this name in docs/peers.md."""
    path = Path(source)
    if not path.exists() and str(source) in findings():
        return findings()[str(source)].description
    try:
        text = read_text(path, _SIZE_LIMIT)
        version = msgspec.json.decode(text, type=dict[str, Any]).get("version")
        if version != 1:
            raise ValueError(f"it has format version {version!r}; this release reads 1")
        description = msgspec.json.decode(text, type=Description)
        require_usable(description)
    except (OSError, TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"cannot read a description from {path}: {error}") from None
    return description


def require_usable(description: Description) -> None:
    algorithm, options = description.algorithm, description.options
    if algorithm not in METHODS:
        raise ValueError(f"algorithm must be one of {', '.join(METHODS)}; got {algorithm!r}")
    try:
        require_valid(description.conventions)
    except ValueError as error:
        raise ValueError(f"it has {error}") from None
    fixed = description.conventions.get("fixed")
    METHODS[algorithm].create(**options | (fixed if isinstance(fixed, dict) else {}))
    known = [port.__name__ for port in load_family(family_for(algorithm, options)).mistakes]
    for name in description.mistakes:
        if name not in known:
            raise ValueError(f"it has the unknown mistake {name!r}")
    if description.reach.steps > _MOST_STEPS:
        raise ValueError(f"its reach has more than {_MOST_STEPS} steps")
    for shape in description.reach.shapes:
        if not shape or min(shape) < 1 or max(shape) > _LONGEST or math.prod(shape) > _MOST_ENTRIES:
            raise ValueError(f"its reach has the shape {list(shape)}, which is empty or too large")
