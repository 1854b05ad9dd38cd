"""`recommended` in AdamW's place, at AdamW's own learning rate."""

import statistics
from collections.abc import Callable

from benchmarks.training.contenders import BASELINE, CONTENDERS, RECOMMENDED
from benchmarks.training.report import markdown
from benchmarks.training.runs import Run
from benchmarks.training.tasks import SWAPPED

RATES = (3e-4, 1e-3, 3e-3, 1e-2)
SEEDS = (1, 2)


def table(loss: Callable[[Run], float]) -> str:
    """Each cell has our mean loss, then AdamW's. It is bold if every run of ours was worse."""

    def cell(task: str, lr: float) -> str:
        adamw = CONTENDERS[BASELINE].start | {"lr": lr, "diagonal_lr": lr}
        ours, theirs = (
            [loss(Run(task, name, settings, SWAPPED[task].steps, seed, "test")) for seed in SEEDS]
            for name, settings in ((RECOMMENDED, {"lr": lr}), (BASELINE, adamw))
        )
        text = f"{statistics.fmean(ours):.2f} / {statistics.fmean(theirs):.2f}"
        return f"**{text}**" if min(ours) > max(theirs) else text

    rows = [[task, *(cell(task, lr) for lr in RATES)] for task in SWAPPED]
    return markdown(["model", *(f"lr {lr:g}" for lr in RATES)], rows)
