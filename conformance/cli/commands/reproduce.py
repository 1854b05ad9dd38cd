"""Test the papers' claims, and plot them.

Each experiment writes a plot and its data, and verdicts.json gets a verdict for each claim. A
claim is reproduced if our optimizers pass its test and wrong ones, the controls, fail it. The exit
status is 0 whatever the verdicts.
"""

import argparse
import functools
import importlib
import importlib.util
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

EXPERIMENTS = ("rate", "dimension", "norms", "nuclear", "relations", "regret")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="where to write")
    parser.add_argument("--quick", action="store_true", help="shorter runs, on smaller problems")
    parser.add_argument("--format", choices=("png", "svg"), default="png", help="of the plots")
    parser.add_argument(
        "--only", nargs="+", choices=EXPERIMENTS, default=EXPERIMENTS, help="run these alone"
    )


def run(arguments: argparse.Namespace) -> int:
    names = [name for name in EXPERIMENTS if name in arguments.only]
    needed = {"matplotlib": "matplotlib"}
    if "nuclear" in names:
        needed["sklearn"] = "scikit-learn"
    if missing := [name for module, name in needed.items() if not importlib.util.find_spec(module)]:
        return _fail(f"it needs {' and '.join(missing)}: pip install 'shampoo-ref[plots]'")
    try:
        arguments.out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=arguments.out).close()  # Fail now, not minutes from now.
        _reproduce(names, arguments.quick, arguments.out, arguments.format)
    except OSError as error:
        return _fail(f"cannot write to the folder {arguments.out}: {error}")
    return 0


def _reproduce(names: Sequence[str], quick: bool, out: Path, suffix: str) -> None:
    from rich.console import Console
    from rich.progress import Progress
    from threadpoolctl import threadpool_limits

    from shampoo_ref.conformance.claims.findings import save_data, save_plot, save_verdicts, show

    console, findings = Console(markup=False, highlight=False), {}
    # Threads only slow matrices this small.
    with Progress(console=Console(stderr=True), transient=True) as bar, threadpool_limits(1):
        tasks = {name: bar.add_task(name, total=1, start=False) for name in names}
        for name, task in tasks.items():
            bar.start_task(task)
            experiment = importlib.import_module(f"shampoo_ref.conformance.claims.{name}")
            findings[name] = experiment.run(quick, functools.partial(bar.track, task_id=task))
            save_data(findings[name], out / f"{name}.json")
            save_plot(findings[name], out / f"{name}.{suffix}")
            save_verdicts(findings, quick, out / "verdicts.json")
    verdicts = [verdict for finding in findings.values() for verdict in finding.verdicts]
    for verdict in verdicts:
        show(console, verdict)
    counts = Counter(verdict.outcome for verdict in verdicts)
    tally = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
    console.print(f"Claims: {tally}. The plots and their data are in {out}")


def _fail(problem: str) -> int:
    print(f"shampoo-ref reproduce: {problem}", file=sys.stderr)
    return 2
