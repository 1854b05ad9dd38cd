"""Short studies on the text task: python -m benchmarks.training.studies STUDY ..."""

import argparse
import functools
import runpy
import time
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import nn

from benchmarks.timing import table
from benchmarks.training.runs import Run, evaluate, train
from benchmarks.training.tasks import TASKS
from shampoo_ref.adapters import torch as ours

_ROOT = Path(__file__).parents[2]
_RUN = Run("text", "", {}, 300, 1, "test")
_EXAMPLES = [
    ("psgd_kron", "PSGDKron", {"lr": 0.003}),
    ("adaptive_refresh", "AdaptiveEShampoo", {"lr": 0.01, "tolerance": 0.0, "check_every": 1}),
    ("adaptive_refresh", "AdaptiveEShampoo", {"lr": 0.01, "tolerance": 0.0}),
    ("adaptive_refresh", "AdaptiveEShampoo", {"lr": 0.01}),
    ("eight_bit", "EightBitShampoo", {"lr": 0.01, "graft": "adam", "bias_correction": True}),
    ("splus", "SPlus", {"lr": 0.3}),
]


class Watched:
    """Builds an optimizer for `train`, and keeps each step's seconds and metrics."""

    def __init__(self, build: Any) -> None:
        self.build, self.seconds, self.metrics = build, 0.0, []

    def __call__(self, model: nn.Module) -> torch.optim.Optimizer:
        self.optimizer = self.build(model)
        self.optimizer.register_step_pre_hook(self._before)
        self.optimizer.register_step_post_hook(self._after)
        return self.optimizer

    def _before(self, *_: Any) -> None:
        self.seconds -= time.perf_counter()

    def _after(self, optimizer: Any, *_: Any) -> None:
        if optimizer.defaults.get("log_metrics"):
            self.metrics.append(optimizer.metrics())
        self.seconds += time.perf_counter()

    def __str__(self) -> str:
        return f"{1e3 * self.seconds / _RUN.steps:.1f}"


def examples() -> str:
    def build(variant: type, options: dict[str, Any], model: nn.Module) -> Any:
        groups = ours.mixed_groups(model, lr=0.01)
        return ours.from_method(variant)(groups, betas=(0.8, 0.95), **options)

    rows = []
    for file, name, options in _EXAMPLES:
        variant = runpy.run_path(str(_ROOT / f"examples/research/{file}.py"))[name]
        watched = Watched(functools.partial(build, variant, options))
        model, _ = train(_RUN, watched)
        if name == "SPlus":
            for key in watched.optimizer.param_groups[0]["param_names"]:
                model.get_parameter(key).data.copy_(watched.optimizer.read(key, "average"))
        settings = ", ".join(f"{key}={value}" for key, value in options.items())
        rows.append([name, settings, watched, f"{evaluate(_RUN, model):.3f}"])
    return table(["example", "options", "ms in `step`", "test loss"], rows)


def metrics() -> str:
    """Draws the plot in docs/variants.md."""
    on = Watched(functools.partial(ours.recommended, lr=0.005, log_metrics=True))
    train(_RUN, on)
    figure = Figure((11, 2.6), layout="constrained")
    shown = ["update_rms"], ["graft_angle"], ["graft_ratio"], ["condition0", "condition1"]
    for axes, names in zip(figure.subplots(1, len(shown)), shown, strict=True):
        for name in names:
            key = f"{name}/blocks.1.mlp.1.weight"
            axes.plot([step.get(key, float("nan")) for step in on.metrics], label=name)
        axes.set_xlabel("step")
        axes.legend(frameon=False)
    figure.savefig(path := _ROOT / "docs/plots/metrics.png", dpi=100)
    return str(path)


def bfloat16() -> str:
    """Fine-tune a half-trained model, with weights, gradients and activations in one dtype."""
    first = _RUN._replace(optimizer="recommended", settings={"lr": 0.002}, steps=100, seed=0)
    weights = train(first)[0].state_dict()

    def load(dtype: torch.dtype, model: nn.Module) -> nn.Module:
        model.load_state_dict(weights)
        return model.to(dtype)

    rows = []
    for dtype in (torch.float32, torch.bfloat16):
        before = evaluate(_RUN, load(dtype, TASKS["text"].model()))
        tuned, _ = train(_RUN, lambda x, dtype=dtype: ours.recommended(load(dtype, x), lr=1e-4))
        after = evaluate(_RUN, tuned)
        rows.append([dtype, *(f"{x:.4f}" for x in (before, after, before - after))])
    return table(["dtype", "loss before", "after", "fall"], rows)


def main() -> None:
    studies = {study.__name__: study for study in (examples, metrics, bfloat16)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=list(studies), nargs="+")
    torch.set_num_threads(1)
    for name in parser.parse_args().study:
        print(studies[name](), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
