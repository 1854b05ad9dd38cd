"""Compare your own recorded run with the reference, and show where they part.

Save it with numpy.savez("run.npz", params=P, grads=G, algorithm="adamw_shampoo", lr=0.02, ...),
where G holds K gradients, and P the start and then the parameter after each step. The exit status
is 0 if they agree, 1 if they part or no step can be judged, and 2 if the file cannot be used.
"""

import argparse
import ast
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shampoo_ref.conformance.replay.comparison import Comparison
    from shampoo_ref.conformance.replay.recording import Track


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="an .npz file")
    parser.add_argument(
        "--set",
        type=_assignment,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="replace an option of the file's, as in algorithm=shampoo or betas=0.9,0.99",
    )
    parser.add_argument(
        "--rtol",
        type=_tolerance,
        help="the relative error to allow beyond what rounding explains (default: the square root "
        "of the machine epsilon of float64 or float32, whichever the run computes in)",
    )


def run(arguments: argparse.Namespace) -> int:
    from shampoo_ref.conformance.replay.comparison import replay
    from shampoo_ref.conformance.replay.recording import Recording, RecordingError

    comparisons: list[Comparison] = []
    settings: dict[str, None] = {}
    unused: dict[str, None] = {}
    try:
        with open(arguments.file, "rb") as file:
            recording = Recording(file, dict(arguments.set))
            for track in recording:
                comparisons += replay(track, arguments.rtol)
                settings |= {_describe(track): None} if track.methods else {}
                unused |= dict.fromkeys(track.unused)
    except (OSError, RecordingError) as error:
        print(f"cannot replay {arguments.file}: {error}", file=sys.stderr)
        return 2
    for setting in settings:
        print(f"Reference: {setting}")
    if unused:
        print(f"Recorded settings that the reference cannot use: {', '.join(unused)}")
    if recording.unread:
        print(f"Ignored keys: {', '.join(map(repr, recording.unread))}")
    _print_steps(comparisons)
    agrees, verdict = _verdict(comparisons)
    print(f"\n{verdict}")
    return 0 if agrees else 1


def _describe(track: "Track") -> str:
    """The method as a call. It shows lr always, since a forgotten one is the commonest slip."""
    method = track.methods[0]
    options, conventions = (
        ", ".join(
            f"{name}={getattr(given, name)!r}"
            for name, declared in given.declarations().items()
            if name == "lr" or getattr(given, name) != declared.default
        )
        for given in (method, track.conventions)
    )
    return f"{method.function_name()}({options})" + (f" with {conventions}" if conventions else "")


def _print_steps(comparisons: Sequence["Comparison"]) -> None:
    """For each step, the parameter that is furthest from its tolerance's safe side."""
    by_step = defaultdict(list)
    for comparison in comparisons:
        by_step[comparison.step].append(comparison)
    print(f"\n{'step':>6}  {'error':>8}  {'tolerance':>9}")
    for step, group in sorted(by_step.items()):
        worst = max(group, key=lambda c: (c.differs, c.judged, c.error / (c.tolerance or 1)))
        row = f"{step:6}  {worst.error:8.1e}  {worst.tolerance:9.1e}  {_status(worst):10}"
        print(f"{row}  {worst.parameter!r}" if worst.parameter else row.rstrip())


def _status(comparison: "Comparison") -> str:
    if comparison.differs:
        return "DIFFERS"
    if comparison.judged:
        return "ok in part" if comparison.partial else "ok"
    return "free basis" if comparison.free_basis else "too noisy"


def _verdict(comparisons: Sequence["Comparison"]) -> tuple[bool, str]:
    if differing := [comparison for comparison in comparisons if comparison.differs]:
        first = min(differing, key=lambda comparison: comparison.step)
        where = f"step {first.step}" + (f" of {first.parameter!r}" if first.parameter else "")
        if math.isnan(first.error):
            return False, f"They part at {where}: the recorded parameter has NaN or inf."
        what = "update's settled part" if first.partial else "update"
        return False, (
            f"They part at {where}: the recorded {what} is {first.length:.4g} times as long as "
            f"the reference's, and {first.degrees:.3g} degrees from it.\n"
            "Check the options above, and the dtype of the state. --set changes any of them."
        )
    judged = [comparison for comparison in comparisons if comparison.judged]
    shown = {comparison.parameter for comparison in judged if not comparison.trivial}
    lines = [
        f"They agree on {len(judged)} of {len(comparisons)} updates."
        if shown
        else "No update could be judged." + " SOAP's first step does not count." * bool(judged)
    ]
    if shown and (missing := {comparison.parameter for comparison in comparisons} - shown):
        lines.append(f"No update of {', '.join(map(repr, sorted(missing)))} could be judged.")
    return bool(shown), "\n".join([*lines, *_limits(comparisons)])


def _limits(comparisons: Sequence["Comparison"]) -> Iterator[str]:
    """What could not be judged, and why."""
    counts = Counter(map(_status, comparisons))
    if count := counts["ok in part"]:
        yield (
            f"Of {count}, only the settled part was judged: that along the basis vectors which "
            "the first gradient determines well. It is apart from the rest until the first refresh."
        )
    if count := counts["free basis"]:
        first = min(c.step for c in comparisons if _status(c) == "free basis")
        yield (
            f"SOAP's choice of basis hides {count}, from step {first}: a factor lacks full rank, "
            "a solver may choose any basis of its null space, and the step depends on which. If "
            "your code follows this library's rules for that choice, add --set basis=pinned."
        )
    if count := counts["too noisy"]:
        yield f"Rounding hides {count}: use wider parameters or state, or a larger lr or eps."


def _assignment(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE; got {text!r}")
    try:
        words = {"inf": math.inf, "true": True, "false": False, "null": None}
        return name, words[value] if value in words else ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value


def _tolerance(text: str) -> float:
    if not 0 <= float(text) < 1:
        raise argparse.ArgumentTypeError(f"must be in [0, 1); got {text}")
    return float(text)
