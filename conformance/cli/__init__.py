"""The `shampoo-ref` command."""

import argparse
import importlib
import io
import pkgutil
import sys
from collections.abc import Sequence

import shampoo_ref
from shampoo_ref.conformance.cli import commands


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # As Python has it for standard error.
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser(prog="shampoo-ref", description=shampoo_ref.__doc__)
    parser.add_argument("--version", action="version", version=shampoo_ref.__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for found in pkgutil.iter_modules(commands.__path__):
        command = importlib.import_module(f"{commands.__name__}.{found.name}")
        summary = (command.__doc__ or "").partition("\n")[0]
        subparser = subparsers.add_parser(found.name, help=summary, description=command.__doc__)
        subparser.set_defaults(run=command.run)
        command.configure(subparser)
    arguments = parser.parse_args(argv)
    return int(arguments.run(arguments))
