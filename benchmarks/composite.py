"""The composite step against CVXPY: python -m benchmarks.composite [--sizes 8 64 512]

Each contender gets H's eigendecomposition, which all of them need, and is timed from there to the
answer. Ours runs the `update` stage on each adapter's backend. CVXPY builds its problem and solves
it, with the fastest solver that reaches a KKT residual of 1e-9, or else the most accurate one.
"cached" compiles the problem once with H as a parameter, and times only the solve from cold.
"""

import argparse
import contextlib
import io
import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import array_api_compat.numpy
import cvxpy as cp
import jax
import numpy as np
import torch

import shampoo_ref as sr
from benchmarks import composite_problems as problems
from benchmarks.timing import interleave, table
from shampoo_ref.adapters.jax.backend import JaxBackend
from shampoo_ref.adapters.torch.backend import TorchBackend
from shampoo_ref.algorithms.method import Step
from shampoo_ref.backend import Backend

ACCURACY = 1e-9
LEARNING_RATE = 0.5
LARGEST_CACHED = 64  # Above this, the solver's own time dwarfs the compiler's.
OURS = ("NumPy", "Torch", "JAX")
NUMPY = Backend(array_api_compat.numpy)
Solver = Callable[[], Any]


def prepare(
    size: int, conditioning: str, cell: tuple[str, str], steps: int
) -> tuple[problems.Instance, dict[str, np.ndarray]]:
    """The last of `steps` composite steps from a random point, and the stages' entries for it."""
    random = np.random.default_rng(size)
    history = problems.gradients(conditioning, size, random)
    options = {"lr": LEARNING_RATE} | problems.cell_options(*cell, history)
    method = sr.methods.FullMatrixAdaGrad(**options)
    earlier, param = history[:-steps], random.standard_normal((1, size))
    entries = {"factor": (earlier.T @ earlier)[None], "update": 0}
    for grad in history[-steps:]:
        param = param + entries["update"]
        step = Step(NUMPY, 1, (size,), np.float64, "cpu", 1, grad[None], param)
        for stage in method.order:
            with NUMPY.scope():
                entries |= getattr(method, stage)(step, entries)
    return problems.Instance.after(history, param[0], options), entries | {"param": param}


def our_solvers(instance: problems.Instance, entries: dict[str, Any]) -> dict[str, Solver]:
    method = sr.methods.FullMatrixAdaGrad(**instance.options)

    def solve(backend: Backend, entries: dict[str, Any]) -> Any:
        param = entries["param"]
        step = Step(
            backend, 1, param.shape[1:], param.dtype, backend.device(param), 1, param, param
        )
        with backend.scope():
            return param + method.update(step, entries)["update"]

    compiled, on_jax = jax.jit(partial(solve, JaxBackend())), jax.device_put(entries)
    return {
        "NumPy": partial(solve, NUMPY, entries),
        "Torch": partial(solve, TorchBackend(), jax.tree.map(torch.tensor, entries)),
        "JAX": lambda: compiled(on_jax).block_until_ready(),
    }


def cached_solver(instance: problems.Instance, name: str) -> Solver:
    y = cp.Variable(len(instance.param))
    half, pull = cp.Parameter(instance.half.shape), cp.Parameter(y.shape)
    model = instance.model(cp.sum_squares(half.T @ y), pull, y)

    def solve() -> Any:
        half.value, pull.value = instance.half, instance.pull
        model.solve(solver=name, warm_start=False, **problems.SOLVER_SETTINGS[name])
        return y.value

    solve()
    return solve


def best_of(instance: problems.Instance, make: Callable[[str], Solver]) -> tuple[str, Solver]:
    """The fastest of CVXPY's solvers that is accurate enough, or else the most accurate."""
    ranked = []
    for name in problems.SOLVER_SETTINGS:
        with contextlib.suppress(cp.SolverError, ValueError):  # It does not take this cell.
            solver, seconds = make(name), []
            while len(seconds) < 5 and sum(seconds) < 0.05:
                start, answer = time.perf_counter(), solver()
                seconds.append(time.perf_counter() - start)
            if answer is not None:
                ranked.append(
                    (max(instance.residual(answer), ACCURACY), min(seconds), name, solver)
                )
    return min(ranked)[2:]


def measure(instance: problems.Instance, entries: dict[str, Any], rounds: int) -> dict[str, Any]:
    solvers = our_solvers(instance, entries)
    name, solvers["CVXPY"] = best_of(
        instance, lambda name: partial(instance.solve_with_cvxpy, name)
    )
    if len(instance.param) <= LARGEST_CACHED:
        solvers["cached"] = best_of(instance, partial(cached_solver, instance))[1]
    residuals = {key: instance.residual(np.ravel(solve())) for key, solve in solvers.items()}
    worst = np.max([residuals[key] for key in OURS])
    if not worst <= ACCURACY:
        raise RuntimeError(f"the residuals are {residuals} with {instance.options}")
    times = {key: timing.median for key, timing in interleave(solvers, rounds=rounds).items()}
    return times | {"solver": name, "ours": worst, "theirs": residuals["CVXPY"]}


def speedups(rows: list[dict[str, Any]], rival: str) -> list[str]:
    """For each backend, the geometric mean over the cells, and the worst cell."""
    ratios = [[row[rival] / row[key] for row in rows if rival in row] for key in OURS]
    return [f"{statistics.geometric_mean(r):.1f}× ({min(r):.1f}×)" if r else "" for r in ratios]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[8, 64, 512])
    parser.add_argument("--kinds", nargs="+", choices=problems.CONDITIONINGS)
    parser.add_argument("--steps", type=int, default=2, help="time this step of a run; 1 is cold")
    parser.add_argument("--rounds", type=int, default=1, help="samples of each time")
    arguments = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore", UserWarning)  # The residual shows when CVXPY is inaccurate.

    summary = []
    print(table(["d", "H", "cell", *OURS, "CVXPY", "cached", "our residual", "CVXPY's"], []))
    for size in arguments.sizes:
        for kind in arguments.kinds or problems.CONDITIONINGS:
            rows = []
            for cell in problems.CELLS[1:]:  # The first is plain AdaGrad.
                with contextlib.redirect_stdout(io.StringIO()):  # OSQP chatters.
                    row = measure(*prepare(size, kind, cell, arguments.steps), arguments.rounds)
                times = [
                    f"{row[key]:.3g}" if key in row else "" for key in (*OURS, "CVXPY", "cached")
                ]
                residuals = f"{row['ours']:.0e}", f"{row['theirs']:.0e} {row['solver']}"
                print("|", " | ".join([str(size), kind, ", ".join(cell), *times, *residuals]), "|")
                rows.append(row)
            summary.append([size, kind, *speedups(rows, "CVXPY"), *speedups(rows, "cached")])
    print("\nTimes are in ms. Speed-ups: the geometric mean of 11 cells (and the worst cell).\n")
    print(table(["d", "H", *OURS, *(f"{key} / cached" for key in OURS)], summary))


if __name__ == "__main__":
    main()
