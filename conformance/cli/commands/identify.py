"""Say what an optimizer computes, from its outputs alone.

The exit status is 0 if a description matches it, 1 if none does, and 2 if it cannot be run.
"""

import argparse
import contextlib
import sys
from pathlib import Path
from typing import Any

from shampoo_ref.conformance.cli.arguments import add_set, load_optimizer
from shampoo_ref.conformance.port import PortError, Unavailable
from shampoo_ref.conformance.ports.peers.field import LIBRARIES
from shampoo_ref.conformance.ports.protocol import DEFAULT_TIMEOUT, SubprocessPort


def configure(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument(
        "optimizer",
        nargs="?",
        metavar="MODULE:NAME",
        help="a Torch optimizer's class or a function that builds one, an optax transformation or "
        "a function that builds one, or a generator train(param, gradients)",
    )
    what.add_argument("--port", metavar="COMMAND", help="a port in any language")
    what.add_argument(
        "--peer", choices=LIBRARIES, metavar="NAME", help="a library of docs/peers.md, as it comes"
    )
    add_set(parser, "an argument of the optimizer, or a port's algorithm or option")
    parser.add_argument("--save", type=Path, metavar="FILE", help="write a match, for --like")
    parser.add_argument(
        "--timeout",
        type=float,
        default=DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help="the limit for each reply of a --port (default: %(default)g)",
    )


def run(arguments: argparse.Namespace) -> int:
    from shampoo_ref.conformance.identify import identify

    path, settings = arguments.save, dict(arguments.set)
    try:
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise ValueError(f"{path} is a folder, or its folder does not exist")
        # A library may print, and standard output is the report's.
        with contextlib.redirect_stdout(sys.stderr), contextlib.ExitStack() as stack:
            optimizer: Any
            if arguments.port:
                optimizer = stack.enter_context(SubprocessPort(arguments.port, arguments.timeout))
            elif arguments.peer:
                optimizer = LIBRARIES[arguments.peer].load()
            else:
                optimizer, settings = load_optimizer(arguments.optimizer, settings), {}
            found = identify(optimizer, **settings)
        print(found)
        if path and found.matches:
            found.save(path)
        elif path:
            print(f"Without a match, {path} was not written.", file=sys.stderr)
    except (OSError, PortError, TypeError, Unavailable, ValueError) as error:
        print(f"cannot identify it: {error}", file=sys.stderr)
        return 2
    return 0 if found.matches else 1
