"""The example variants, by name."""

import functools
import runpy
from pathlib import Path

FOLDER = Path(__file__).parents[2] / "examples" / "research"
EXAMPLES = {
    "PSGDKron": "psgd_kron",
    "AdaptiveEShampoo": "adaptive_refresh",
    "EightBitShampoo": "eight_bit",
    "SPlus": "splus",
}


@functools.cache
def example(name):
    return runpy.run_path(str(FOLDER / f"{EXAMPLES[name]}.py"))[name]
