"""Our Torch optimizer against DASH, with each one's error: python -m benchmarks.dash

DASH always grafts from Adam, so ours does too. Only a model's matrices are timed.
"""

import argparse
import functools
import importlib.util
import json
from pathlib import Path
from typing import Any

import torch

from benchmarks import runners
from benchmarks.contenders import DTYPES, EPS, LR, Cell
from benchmarks.timing import interleave, table
from benchmarks.workloads import NAMES, USUAL, by_name
from shampoo_ref.adapters.torch import AdamWShampoo

_BETA = 0.95
# DASH's solvers: an eigendecomposition, the coupled Newton iteration, and Denman and Beavers's.
_SOLVERS = ("EVD", "CN", "NDB")


def _dash(cell: Cell, solver: str, params: list[torch.Tensor]) -> Any:
    from ista_daslab_optimizers import dash

    # It leaves its factors biased, and EVD adds ε twice. So this is our ε on the compared step.
    eps = EPS * (1 - _BETA ** (cell.warm_up + 1)) / (2 if solver == "EVD" else 1)
    config = dash.DashConfig(
        beta_G=_BETA,
        beta_LR=_BETA,
        beta_graft=_BETA,
        eps_inv_root=eps,
        inv_root_method=dash.DashInverseRootMethodType[solver],
        inv_root_freq=cell.every,
        block_size=cell.workload.block_size,
    )
    return dash.DashGpu([{"params": params}], LR, 0.0, config)


def _copy_gradients(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """DASH overwrites them. Every contender pays for the copy."""
    for param in optimizer.param_groups[0]["params"]:
        param.grad = param.grad.clone()


def measure(cell: Cell, rounds: int) -> list[dict[str, Any]]:
    def ours(dtype: str, **more: Any) -> Any:
        grafted = {"graft": "adam", "bias_correction": True, "betas": (_BETA, _BETA)}
        options = grafted | cell.options(dtype) | more
        return functools.partial(AdamWShampoo, lr=LR, start_step=cell.every, **options)

    matrices = [[grad for grad in grads if grad.ndim == 2] for grads in cell.gradients]

    def start(build: Any) -> runners.Runner:
        runner = runners.on_torch(build, matrices, cell.device)
        runner.optimizer.register_step_pre_hook(_copy_gradients)
        return cell.warmed(runner)

    exact = runners.next_update(start(ours("float64", solver="eigh")))
    builds = {f"Torch {dtype}": ours(dtype) for dtype in DTYPES}
    builds |= {f"DASH {solver}": functools.partial(_dash, cell, solver) for solver in _SOLVERS}
    started = {name: start(build) for name, build in builds.items()}
    errors = {name: runners.distance(runners.next_update(x), exact) for name, x in started.items()}
    times = interleave({name: x.step for name, x in started.items()}, cell.every, rounds)
    where = {"workload": cell.workload.name, "refresh_every": cell.every}
    return [where | {"of": name, "ms": times[name].median, "error": errors[name]} for name in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", help=NAMES)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--device", choices=list(USUAL), default="cpu")
    parser.add_argument("--json", type=Path, help="written after each cell")
    args, rows = parser.parse_args(), []
    if not importlib.util.find_spec("ista_daslab_optimizers"):
        print("DASH's ista_daslab_optimizers is not importable, so it is left out.")
        return
    for workload in map(by_name, args.workloads or USUAL[args.device]):
        for every in (1, 20):
            rows += measure(Cell(workload, every, args.device), args.rounds)
            if args.json:
                args.json.write_text(json.dumps(rows, indent=1))
    cells = [[f"{x:.3g}" if isinstance(x, float) else x for x in row.values()] for row in rows]
    print(table(list(rows[0]), cells))


if __name__ == "__main__":
    main()
