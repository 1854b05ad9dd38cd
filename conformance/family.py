"""A family: some algorithms, with their oracle, cases, plain port and wrong ports.

Each package in `families/` is one. It sets `FAMILY`, and its name is that of its vector file.
"""

import dataclasses
import functools
import importlib
import pkgutil
from collections.abc import Callable, Collection, Iterable, Sequence
from types import ModuleType

from shampoo_ref.conformance import families
from shampoo_ref.conformance.generation.drafts import Draft
from shampoo_ref.conformance.model import Case
from shampoo_ref.conformance.oracle.exact import Oracle
from shampoo_ref.conformance.ports.plain import PlainPort

_COMPOSITE = {"l1", "l2_norm", "squared_l2", "radius", "lower", "upper"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """`cases` takes a seed: 0 for the stored vectors, and any other for fresh ones.

    `plain` is a right port. Each of `mistakes` is a subclass that overrides one small method, and
    whose docstring completes the sentence "It matches …". State entries whose names start with
    one of `uncompared`, such as eigenvectors, are given to a port but never compared.
    """

    cases: Callable[[int], Iterable[Draft]]
    oracle: Oracle
    plain: type[PlainPort]
    mistakes: Sequence[type[PlainPort]]
    uncompared: tuple[str, ...] = ()
    credit: str = ""


def family_names() -> list[str]:
    return [found.name for found in pkgutil.iter_modules(families.__path__)]


def family_of(case: Case) -> str:
    return family_for(case.algorithm, case.options)


def family_for(algorithm: str, options: Collection[str]) -> str:
    """The family whose plain port has this algorithm with these options."""
    if _COMPOSITE.intersection(options):
        return "composite"
    return _by_algorithm()[algorithm]


@functools.cache
def _by_algorithm() -> dict[str, str]:
    """The main family comes last, and so keeps the algorithms that another extends."""
    names = sorted(family_names(), key=lambda name: name == "shampoo")
    return {algorithm: name for name in names for algorithm in load_family(name).plain.algorithms}


@functools.cache
def load_family(name: str) -> Family:
    family: Family = importlib.import_module(f"{families.__name__}.{name}").FAMILY
    return family


def ports_in(*modules: ModuleType) -> list[type[PlainPort]]:
    """The public ports that the modules define."""
    return [
        found
        for module in modules
        for name, found in vars(module).items()
        if isinstance(found, type) and issubclass(found, PlainPort)
        if found.__module__ == module.__name__ and not name.startswith("_")
    ]
