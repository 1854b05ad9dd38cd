"""Make the table of docs/peers.md: python -m benchmarks.field [NAME ...]

It runs `identify` on each library that can be imported, and stores the descriptions in field.json.
A library that cannot be imported keeps its row.
"""

import argparse
import importlib
import re
import subprocess
import sys
import time
from pathlib import Path

import msgspec

from shampoo_ref.conformance.identify import identify, wording
from shampoo_ref.conformance.port import Unavailable
from shampoo_ref.conformance.ports.peers.field import (
    FINDINGS,
    LIBRARIES,
    Finding,
    Library,
    findings,
)

PAGE = Path(__file__).parents[1] / "docs/peers.md"
HEADER = "| `NAME` | library | version | what it computes | differences | faults |\n"


def table(found: dict[str, Finding]) -> str:
    rows = [HEADER, "|---|---|---|---|---|---|\n"]
    for name, library in LIBRARIES.items():
        if name in found:
            description = found[name].description
            conventions = [
                f"`{wording.convention_text(*pair)}`" for pair in description.conventions.items()
            ]
            if description.precision != "float32":
                conventions.append(f"iterates in {description.precision}")
            cells = [
                f"`{name}`",
                library.title,
                found[name].version,
                f"`{wording.call(description)}`",
                ", ".join(conventions),
                ", ".join(f"`{mistake}`" for mistake in description.mistakes),
            ]
            rows.append(f"| {' | '.join(cells)} |\n")
    # A published list of coefficients would fill a cell with numbers.
    return re.sub(r"coefficients=\(\((.*?),.*?\)\)", r"coefficients=((\1, …), …)", "".join(rows))


def version_of(library: Library) -> str:
    if release := library.version():
        return release
    folder = Path(importlib.import_module(library.module).__file__ or "").parent
    command = ["git", "-C", str(folder), "rev-parse", "--short=7", "HEAD"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def main(names: list[str]) -> int:
    found, unmatched = dict(findings()), []
    for name in names or LIBRARIES:
        try:
            optimizer = LIBRARIES[name].load()
        except Unavailable as reason:
            print(f"{name} is not run: {reason}\n")
            continue
        began = time.perf_counter()
        result = identify(optimizer, progress=False)
        print(f"{name}, in {time.perf_counter() - began:.0f} s: {result}\n", flush=True)
        if result.matches:
            found[name] = Finding(version_of(LIBRARIES[name]), result.description)
        else:
            unmatched.append(name)
            found.pop(name, None)
    lines = [
        b"%b: %b" % (msgspec.json.encode(n), msgspec.json.encode(found[n])) for n in sorted(found)
    ]
    FINDINGS.write_bytes(b"{\n" + b",\n".join(lines) + b"\n}\n")
    page = PAGE.read_text(encoding="utf-8")
    old_table = re.escape(HEADER) + r"(\|.*\n)*"
    PAGE.write_text(re.sub(old_table, lambda _: table(found), page), encoding="utf-8")
    print(f"No description matches: {', '.join(unmatched)}" if unmatched else "All match.")
    return 1 if unmatched else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(LIBRARIES))
    sys.exit(main(parser.parse_args().names))
