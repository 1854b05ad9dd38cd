"""One complete training run, and the file that remembers each run's loss."""

import json
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

import shampoo_ref as sr
from benchmarks.training.contenders import Settings, build
from benchmarks.training.tasks import TASKS

FORMAT_VERSION = 1


class Run(NamedTuple):
    task: str
    optimizer: str
    settings: Settings
    steps: int
    seed: int
    split: str


def lr_factor(step: int, steps: int, warmup: float) -> float:
    """Rise in a line for `warmup` of the run, then fall in a line to zero at its end."""
    peak = math.ceil(warmup * steps)
    return min((step + 1) / peak, (steps - step) / (steps - peak + 1))


def train(
    run: Run, start: Callable[[nn.Module], torch.optim.Optimizer] | None = None
) -> tuple[nn.Module, float]:
    """The trained model, and the loop's seconds. A seed fixes the weights and the batches.

    `start` may change the model, and gives an optimizer in place of the run's.
    """
    task = TASKS[run.task]
    inputs, labels = task.splits()["train"]
    torch.manual_seed(run.seed)
    model = task.model()
    epochs = math.ceil(run.steps * task.batch_size / len(inputs))
    order = torch.cat([torch.randperm(len(inputs)) for _ in range(epochs)])
    optimizer = start(model) if start else build(run.optimizer, model, run.settings, task.output)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: lr_factor(step, run.steps, run.settings.get("warmup", 0.1))
    )
    begun = time.perf_counter()
    for batch in order.split(task.batch_size)[: run.steps]:
        optimizer.zero_grad()
        _cross_entropy(model, inputs[batch], labels[batch]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        schedule.step()
    return model, time.perf_counter() - begun


@torch.no_grad()
def evaluate(run: Run, model: nn.Module) -> float:
    inputs, labels = TASKS[run.task].splits()[run.split]
    batches = zip(inputs.split(250), labels.split(250), strict=True)
    return sum(len(x) * _cross_entropy(model, x, y).item() for x, y in batches) / len(inputs)


def final_loss(run: Run) -> float:
    """Infinite if the run diverges."""
    try:
        loss = evaluate(run, train(run)[0])
    except sr.NonFiniteError:
        return math.inf
    return loss if math.isfinite(loss) else math.inf


def _cross_entropy(model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(model(inputs).flatten(0, -2).float(), labels.flatten())


class Results:
    """A JSON line for each finished run, so that an interrupted comparison resumes."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._losses: dict[str, float] = {}
        for number, line in enumerate(path.read_bytes().splitlines() if path.exists() else [], 1):
            try:
                self._remember(**json.loads(line))
            except (TypeError, ValueError) as error:
                raise SystemExit(f"{path}, line {number}, is not a result: {error}") from None

    def loss(self, run: Run) -> float:
        """The run's final loss. It trains only if the file lacks the run."""
        if _key(run) not in self._losses:
            loss = final_loss(run)
            record = run._asdict() | {"loss": loss if loss < math.inf else None}
            with self._path.open("a") as file:
                print(json.dumps({"version": FORMAT_VERSION} | record), file=file)
            self._losses[_key(run)] = loss
        return self._losses[_key(run)]

    def _remember(self, version: int, loss: float | None, **run: object) -> None:
        if version != FORMAT_VERSION:
            raise ValueError(f"its version is {version}, not {FORMAT_VERSION}")
        self._losses[_key(Run(**run))] = math.inf if loss is None else loss


def _key(run: Run) -> str:
    return json.dumps(run, sort_keys=True)
