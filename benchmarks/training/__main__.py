"""Compare the optimizers with a tuned AdamW. docs/training.md gives the method."""

import argparse
from pathlib import Path

import torch

from benchmarks.training import report, swap
from benchmarks.training.contenders import CONTENDERS, RECOMMENDED
from benchmarks.training.protocol import compare
from benchmarks.training.runs import Results
from benchmarks.training.tasks import TUNED

_HERE = Path(__file__).parent


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.training", description=__doc__)
    parser.add_argument(
        "measure",
        choices=("steps", "time", "swap"),
        help="steps: tune, and find the shortest runs that match AdamW. time: rerun those. "
        "swap: recommended against AdamW, at the same rates",
    )
    parser.add_argument(
        "--results",
        type=Path,
        default=_HERE / "results.jsonl",
        help="the finished runs. Any that it lacks are trained and added",
    )
    parser.add_argument("--plot", type=Path, help="draw the comparison into this image file")
    args = parser.parse_args(argv)

    results = Results(args.results)
    if args.measure == "swap":
        print(swap.table(results.loss))
        return
    names = {task: list(CONTENDERS) for task in TUNED} | {"wide text": [RECOMMENDED]}
    outcomes = {task: compare(results.loss, task, names[task]) for task in TUNED}
    if args.measure == "time":
        print(report.time_table(outcomes))
    else:
        print(report.steps_table(outcomes), report.settings_table(outcomes), sep="\n\n")
    if args.plot:
        report.plot(outcomes, args.plot)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
