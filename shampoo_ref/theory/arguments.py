"""Checks of the theory's arguments, with the rules that the options use."""

from typing import Any

from shampoo_ref.options import Rule, plain


def checked(name: str, value: Any, rule: Rule) -> Any:
    """`value` in Python's own types, or an error that names it."""
    value = plain(value)
    if not rule.accepts(value):
        raise ValueError(f"{name} must be {rule.allowed}; got {value!r}")
    return value
