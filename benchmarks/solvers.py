"""Check both root solvers at real sizes, and time them: python -m benchmarks.solvers

The factors have known eigenvalues, so the exact root is a closed form.
"""

import argparse
import functools
import importlib
import itertools
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.gpu import backends
from benchmarks.timing import interleave, table
from shampoo_ref.linalg.roots import inverse_root, ridge_floor

SOLVERS = ("eigh", "newton_schulz", "auto")
_ENTRIES = {"cuda": 2**23, "cpu": 2**18}  # Of one stack.
_EXPONENT, _EPS = 0.25, 1e-12


@functools.cache
def problem(size: int, dtype: str) -> tuple[np.ndarray, np.ndarray, float]:
    """A factor with eigenvalues 1, 1/2, 1/3, …, its root, and the error that rounding explains."""
    basis = np.linalg.qr(np.random.default_rng(0).standard_normal((size, size))).Q
    values, ulp = 1 / np.arange(1, size + 1), float(np.finfo(dtype).eps)
    ridge = max(_EPS, ridge_floor(ulp) * np.linalg.norm(values))
    root = basis * (values + ridge) ** -_EXPONENT @ basis.T
    return (basis * values @ basis.T).astype(dtype), root, 100 * ulp * size


def measure(name: str, device: str, size: int, dtype: str) -> dict[str, Any]:
    port = importlib.import_module(f"shampoo_ref.conformance.ports.backends.{name}").PORT(device)
    (factor, exact, tolerance), backend = problem(size, dtype), port.backend
    count, steps, errors = min(max(_ENTRIES[device] // size**2, 1), 1024), {}, {}
    with port.scope("float64"):
        stack = backend.move(np.repeat(factor[None], count, 0), port.device)
        for solver in SOLVERS:

            def last_root(stack: Any, solver: str = solver) -> Any:
                return inverse_root(backend, stack, _EXPONENT, _EPS, solver)[-1, ...]

            def step(call: Any = last_root) -> np.ndarray:  # Reading it back waits for the device.
                return backend.to_numpy(port.call(call, {"stack": stack}))

            steps[solver] = step
            errors[solver] = float(np.linalg.norm(step() - exact) / np.linalg.norm(exact))
        times = {solver: timing.median for solver, timing in interleave(steps, rounds=1).items()}
    row = {"backend": name, "dtype": dtype, "size": size, "count": count}
    return row | {
        "ms": times,
        "error": errors,
        "passed": all(x < tolerance for x in errors.values()),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=list(_ENTRIES), default="cpu")
    parser.add_argument("--sizes", nargs="+", type=int, default=[1024, 128, 32, 2048])
    parser.add_argument("--json", type=Path, help="written after each measurement")
    args, rows = parser.parse_args(), []
    for size, dtype, name in itertools.product(
        args.sizes, ("float64", "float32"), backends(args.device)
    ):
        rows.append(measure(name, args.device, size, dtype))
        if args.json:
            args.json.write_text(json.dumps(rows, indent=1))
    header = ["backend", "dtype", "size", "count", *(f"{solver}: ms, error" for solver in SOLVERS)]
    cells = [
        [
            *(row[key] for key in header[:4]),
            *(f"{row['ms'][x]:.3g}, {row['error'][x]:.0e}" for x in SOLVERS),
        ]
        for row in rows
    ]
    print(table(header, cells))
    return 0 if all(row["passed"] for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
