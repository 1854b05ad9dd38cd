"""Shampoo with Adam grafting on a GPU, side by side: python -m benchmarks.gpu_speed CONTEST ...

In `meta`, Torch and CuPy meet Meta's Shampoo on whole models. In `dash`, Torch meets DASH on those
matrices that DASH accepts. In `jax`, JAX meets Torch. Each time has its error and memory beside it.
"""

import argparse
import dataclasses
import functools
import gc
import importlib
import importlib.util
import json
import math
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks import runners
from benchmarks.contenders import DTYPES, EPS, LR, Cell, meta_optimizer
from benchmarks.runners import Gradients, Runner
from benchmarks.timing import interleave, table
from benchmarks.workloads import NAMES, Workload, by_name
from shampoo_ref.adapters import jax as our_jax
from shampoo_ref.adapters import torch as our_torch

Starts = dict[str, Callable[[], Runner]]

_BETA = 0.95
_PACKAGES = {"meta": "distributed_shampoo", "dash": "ista_daslab_optimizers", "jax": "jax"}
# DASH's solvers: an eigendecomposition, the coupled Newton iteration, and Denman and Beavers's.
# Each iteration runs its default 10 rounds, and also enough of them to converge.
_DASH_SOLVERS = (("EVD", 10), ("CN", 10), ("CN", 30), ("NDB", 10), ("NDB", 20))


@dataclasses.dataclass
class Contest:
    """Every contender takes Adam's step until the first refresh, whose update is compared."""

    cell: Cell
    device: str
    gradients: Gradients

    @property
    def first_refresh(self) -> int:
        return self.cell.warm_up + 1

    def options(self, dtype: str) -> dict[str, Any]:
        grafted = {"graft": "adam", "bias_correction": True, "start_step": self.first_refresh}
        return self.cell.options(dtype) | grafted

    def on_torch(self, build: Callable[..., Any]) -> Runner:
        return runners.on_torch(build, self.gradients, self.device)

    def torch(self, dtype: str, **more: Any) -> Runner:
        options = self.options(dtype) | {"lr": LR, "betas": (_BETA, _BETA)} | more
        return self.on_torch(functools.partial(our_torch.AdamWShampoo, **options))

    def cupy(self, dtype: str) -> Runner:
        adapter = importlib.import_module("shampoo_ref.adapters.cupy")
        options = self.options(dtype) | {"lr": LR, "betas": (_BETA, _BETA)}
        return runners.on_cupy(functools.partial(adapter.AdamWShampoo, **options), self.gradients)

    def jax(self, dtype: str) -> Runner:
        transformation = our_jax.adamw_shampoo(LR, b1=_BETA, b2=_BETA, **self.options(dtype))
        return runners.on_jax(transformation, self.gradients)

    def meta(self, dtype: str) -> Runner:
        import distributed_shampoo as meta

        more = {
            "use_bias_correction": True,
            "start_preconditioning_step": self.first_refresh,
            "grafting_config": meta.AdamPreconditionerConfig(beta2=_BETA, epsilon=1e-8),
        }
        return self.on_torch(functools.partial(meta_optimizer, self.cell, "roots", dtype, **more))

    def dash(self, solver: str, rounds: int) -> Runner:
        from ista_daslab_optimizers import dash

        # It leaves its factors biased, and EVD adds ε twice. So this is our ε on the compared step.
        eps = EPS * (1 - _BETA**self.first_refresh) / (2 if solver == "EVD" else 1)
        config = dash.DashConfig(
            beta_G=_BETA,
            beta_LR=_BETA,
            beta_graft=_BETA,
            eps_inv_root=eps,
            inv_root_method=dash.DashInverseRootMethodType[solver],
            inv_root_freq=self.cell.every,
            start_prec_step=self.first_refresh,
            newton_steps=rounds,
            block_size=self.cell.workload.block_size,
        )
        return self.on_torch(lambda params: dash.DashGpu([{"params": params}], LR, 0.0, config))

    def starts(self, name: str) -> Starts:
        kinds = {"Torch": self.torch}
        if name == "meta":
            kinds |= {"CuPy": self.cupy} if self.device == "cuda" else {}
            kinds |= {"Meta": self.meta}
        starts: Starts = {
            f"{kind} {dtype}": functools.partial(start, dtype)
            for kind, start in kinds.items()
            for dtype in DTYPES
        }
        if name == "dash":
            for solver, rounds in _DASH_SOLVERS:
                starts[f"DASH {solver} {rounds}"] = functools.partial(self.dash, solver, rounds)
            starts = {of: functools.partial(_with_fresh_gradients, x) for of, x in starts.items()}
        return starts


def _with_fresh_gradients(start: Callable[[], Runner]) -> Runner:
    """DASH overwrites them. Every contender pays for the copy."""

    def copy_gradients(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for param in optimizer.param_groups[0]["params"]:
            param.grad = param.grad.clone()

    runner = start()
    runner.optimizer.register_step_pre_hook(copy_gradients)
    return runner


def _that_dash_accepts(workload: Workload) -> Gradients:
    """It refuses a matrix unless the block size divides one of its sides."""

    def accepts(shape: tuple[int, ...]) -> bool:
        return len(shape) == 2 and any(side % workload.block_size == 0 for side in shape)

    return [[grad for grad in grads if accepts(grad.shape)] for grads in _gradients(workload.name)]


@functools.cache
def _gradients(name: str) -> Gradients:
    return by_name(name).gradients()


def first_update(contest: Contest, name: str, runner: Runner) -> tuple[torch.Tensor, float]:
    """The first refresh's update, and the bytes that this step needed beyond what was held."""

    def flat() -> torch.Tensor:
        arrays = [x if torch.is_tensor(x) else torch.from_dlpack(x) for x in runner.arrays()]
        joined = torch.cat([array.detach().ravel() for array in arrays])
        joined[0].item()  # The contender's next step may run on another stream.
        return joined

    contest.cell.warmed(runner)
    before = flat()
    scratch = _scratch_of_a_step(name, runner, contest.device)
    return flat() - before, scratch


def _scratch_of_a_step(name: str, runner: Runner, device: str) -> float:
    if device == "cpu" or name.startswith("JAX"):
        runner.step()
        return runner.scratch_bytes
    if name.startswith("CuPy"):  # Its pool keeps all that the step has asked for.
        pool = importlib.import_module("cupy").get_default_memory_pool()
        pool.free_all_blocks()
        runner.step()
        return pool.total_bytes() - pool.used_bytes()
    torch.cuda.reset_peak_memory_stats()
    runner.step()
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


def measure(contest: Contest, starts: Starts, rounds: int) -> list[dict[str, Any]]:
    exact, _ = first_update(contest, "Torch", contest.torch("float64", solver="eigh"))
    rows, steps = {}, {}
    for name, start in starts.items():
        runner = start()
        update, scratch = first_update(contest, name, runner)
        ours = hasattr(runner.optimizer, "summary")
        steps[name] = runner.step
        rows[name] = {
            "error": float((update - exact).norm() / exact.norm()),
            "state_mb": runner.optimizer.summary().state_bytes / 1e6 if ours else math.nan,
            "scratch_mb": scratch / 1e6,
            "compile_s": runner.compile_seconds,
        }
    times = interleave(steps, contest.cell.every, rounds)
    where = {"workload": contest.cell.workload.name, "refresh_every": contest.cell.every}
    return [where | {"of": name, "ms": times[name].median} | rows[name] for name in rows]


def run(name: str, arguments: argparse.Namespace) -> Iterator[list[dict[str, Any]]]:
    """The rows of each cell of one contest."""
    contests = []
    for workload in map(by_name, arguments.workloads):
        gradients = _that_dash_accepts(workload) if name == "dash" else _gradients(workload.name)
        for every in arguments.refresh_every:
            contests.append(Contest(Cell(workload, every), arguments.device, gradients))
    starts = [contest.starts(name) for contest in contests]
    if name == "jax":  # The programs compile side by side, and all before anything is timed.
        with ThreadPoolExecutor() as pool:
            for contest, its_starts in zip(contests, starts, strict=True):
                for dtype in DTYPES:
                    its_starts[f"JAX {dtype}"] = pool.submit(contest.jax, dtype).result
    for contest in contests:
        yield measure(contest, starts.pop(0), arguments.rounds)
        gc.collect()
        torch.cuda.empty_cache()  # Each library has a pool of its own.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contests", nargs="+", choices=list(_PACKAGES))
    parser.add_argument("--workloads", nargs="+", default=["resnet50", "gpt2"], help=NAMES)
    parser.add_argument("--refresh-every", nargs="+", type=int, default=[20, 1])
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--json", type=Path, help="written after each cell")
    arguments = parser.parse_args()
    results: dict[str, list[dict[str, Any]]] = {}
    for name in arguments.contests:
        if not importlib.util.find_spec(_PACKAGES[name]):
            print(f"{_PACKAGES[name]} is not importable, so `{name}` is left out.", file=sys.stderr)
            continue
        for rows in run(name, arguments):
            results.setdefault(name, []).extend(rows)
            if arguments.json:
                arguments.json.write_text(json.dumps(results, indent=1))
            cells = [[_shown(value) for value in row.values()] for row in rows]
            print(table(list(rows[0]), cells), end="\n\n", flush=True)


def _shown(value: object) -> object:
    return f"{value:.4g}".replace("nan", "") if isinstance(value, float) else value


if __name__ == "__main__":
    main()
