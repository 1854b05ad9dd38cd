"""What several commands take."""

import argparse
import ast
import functools
import inspect
import math
import os
import pkgutil
import sys
from typing import Any


def add_set(parser: argparse._ActionsContainer, meaning: str) -> None:
    parser.add_argument(
        "--set", type=_assignment, action="append", default=[], metavar="NAME=VALUE", help=meaning
    )


def add_like(parser: argparse._ActionsContainer, meaning: str) -> None:
    parser.add_argument(
        "--like",
        metavar="FILE",
        help=f"{meaning} a description that identify saved, or a library's name in docs/peers.md",
    )


def load_optimizer(target: str, settings: dict[str, Any]) -> Any:
    """MODULE:NAME, as `identify` takes it. What needs no parameters is called with the settings."""
    sys.path.insert(0, os.getcwd())  # As `python -m` has it.
    try:
        found = pkgutil.resolve_name(target)
        if inspect.ismodule(found):
            raise ValueError("it is a module: add a colon and the optimizer's name")
        if not callable(found) and not settings:
            return found
        if _takes_only(found, settings):
            return found(**settings)
        return functools.partial(found, **settings)
    except Exception as error:  # It is other people's code, and may raise anything.
        raise ValueError(f"cannot load {target}: {type(error).__name__}: {error}") from None


def _takes_only(function: Any, settings: dict[str, Any]) -> bool:
    try:
        inspect.signature(function).bind(**settings)
    except TypeError:
        return False
    return not inspect.isclass(function)


def _assignment(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE; got {text!r}")
    try:
        words = {"inf": math.inf, "true": True, "false": False, "null": None}
        return name, words[value] if value in words else ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value
