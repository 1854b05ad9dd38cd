"""The legitimate ways in which libraries differ from the specification.

Each is a mixin on the plain ports, as each mistake is, so that they all combine. `check`, `replay`
and `identify` share them. docs/conventions.md defines them.
"""

import difflib
import functools
from collections.abc import Sequence
from typing import Any

from shampoo_ref.conformance.conventions import muon, shampoo, shared, soap
from shampoo_ref.conformance.conventions.shared import Convention
from shampoo_ref.conformance.model import Case, Conventions
from shampoo_ref.conformance.ports.plain import Mixin, PlainPort

# Where two override the same method, the earlier one wraps the later.
CONVENTIONS: dict[str, type[Convention]] = {
    found.name: found
    for module in (shared, shampoo, soap, muon)
    for found in vars(module).values()
    if isinstance(found, type) and issubclass(found, Convention) and "name" in vars(found)
}


def meaning(mixin: type[PlainPort]) -> str:
    """Of a convention or a mistake. It completes "It matches …"."""
    return " ".join((mixin.__doc__ or "").split())


def require_valid(conventions: Conventions) -> None:
    """Raise a ValueError that names an unknown convention, or a value that one cannot have."""
    for name, value in conventions.items():
        if name not in CONVENTIONS:
            near = difflib.get_close_matches(name, CONVENTIONS, n=1)
            hint = f"Did you mean {near[0]!r}?" if near else f"There are: {', '.join(CONVENTIONS)}"
            raise ValueError(f"the unknown convention {name!r}. {hint}")
        takes = CONVENTIONS[name].takes
        if value is not False and not takes.accepts(value):
            raise ValueError(f"the convention {name} as {value!r}, which must be {takes.words}")


def concerning(conventions: Conventions, case: Case) -> Conventions:
    """Those that can change this case's outputs."""
    options = dict(case.options)
    for parameter in case.parameters:
        options |= {name: value for name, value in parameter.options.items() if value}
    return acting(conventions, case.algorithm, options)


def acting(conventions: Conventions, algorithm: str, options: dict[str, Any]) -> Conventions:
    """Those that can change what this algorithm computes with these options."""
    fixed = conventions.get("fixed")
    options = options | fixed if isinstance(fixed, dict) else options
    return {
        name: value
        for name, value in sorted(conventions.items())
        if CONVENTIONS[name].takes.is_on(value) and CONVENTIONS[name].concerns(algorithm, options)
    }


def port_with(
    plain: type[PlainPort],
    conventions: Conventions,
    mistakes: Sequence[type[PlainPort]] = (),
    arithmetic: Sequence[Mixin] = (),
) -> PlainPort:
    """The plain port of a family, with conventions that act on the algorithm that it will run."""
    mixins = [mixin for name, mixin in CONVENTIONS.items() if name in conventions]
    port = _combined((*arithmetic, *mixins, *mistakes, plain))()
    port.conventions = conventions
    return port


@functools.cache
def _combined(bases: tuple[Any, ...]) -> type[PlainPort]:
    return type("Combined", bases, {})
