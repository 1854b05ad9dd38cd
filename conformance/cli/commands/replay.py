"""Compare your own recorded run with the reference, and show where they part.

Save it with numpy.savez("run.npz", params=P, grads=G, algorithm="adamw_shampoo", lr=0.02, ...),
where G holds K gradients, and P the start and then the parameter after each step. The exit status
is 0 if they agree, 1 if they part or cannot be judged, and 2 if the file cannot be used.
"""

import argparse
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from shampoo_ref.conformance.cli.arguments import add_like, add_set

if TYPE_CHECKING:
    from shampoo_ref.conformance.replay.comparison import Comparison
    from shampoo_ref.conformance.replay.recording import Track


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="an .npz file")
    add_set(parser, "replace an option or a convention, as in algorithm=shampoo or betas=0.9,0.99")
    add_like(parser, "in place of the file's settings, take those of")
    parser.add_argument(
        "--rtol",
        type=_tolerance,
        help="the relative error to allow beyond what rounding explains (default: the square root "
        "of the machine epsilon of float64 or float32, whichever the run computes in)",
    )
    parser.add_argument(
        "--no-search", action="store_true", help="where the runs part, do not search for the cause"
    )


def run(arguments: argparse.Namespace) -> int:
    from shampoo_ref.conformance.identify.storing import read_description
    from shampoo_ref.conformance.replay.comparison import replay
    from shampoo_ref.conformance.replay.recording import Recording

    comparisons: list[Comparison] = []
    settings: dict[str, None] = {}
    unused: dict[str, None] = {}
    # Of those that part, the one that is quickest to search, and the step at which it does.
    cheapest: list[tuple[Track, int]] = []
    try:
        like = read_description(arguments.like) if arguments.like else None
        with open(arguments.file, "rb") as file:
            recording = Recording(file, dict(arguments.set), like)
            for track in recording:
                its = list(replay(track, arguments.rtol))
                comparisons += its
                cheapest += [(track, each.step) for each in its if each.differs][:1]
                cheapest = sorted(cheapest, key=lambda each: _search_order(*each))[:1]
                settings[_describe(track)] = None
                unused |= dict.fromkeys(track.unused)
    except (OSError, ValueError) as error:
        print(f"cannot replay {arguments.file}: {error}", file=sys.stderr)
        return 2
    for setting in settings:
        print(f"Reference: {setting}")
    if unused and not like:
        print(f"Recorded settings that the reference cannot use: {', '.join(unused)}")
    if recording.unread:
        print(f"Ignored keys: {', '.join(map(repr, recording.unread))}")
    _print_steps(comparisons)
    agrees, verdict = _verdict(comparisons)
    print(f"\n{verdict}", flush=True)
    for track, step in () if arguments.no_search else cheapest:
        print("\n".join(_causes(track, step, arguments.rtol)))
    return 0 if agrees else 1


def _describe(track: "Track") -> str:
    """It shows lr always, since a forgotten one is the commonest slip."""
    from shampoo_ref.conformance.conventions import acting
    from shampoo_ref.conformance.identify import wording

    description = track.description
    conventions = acting(description.conventions, description.algorithm, description.options)
    declared = track.arithmetic.declarations()
    conventions |= {n: x for n, x in track.arithmetic.values().items() if x != declared[n].default}
    listed = [wording.convention_text(*pair) for pair in conventions.items()]
    others = ", ".join([*listed, *description.mistakes])
    return wording.call(description) + f" with {others}" * bool(others)


def _search_order(track: "Track", step: int) -> tuple[bool, int]:
    """A matrix shows more of an algorithm than a vector does."""
    return track.grads.ndim < 3, track.grads[0].size * (step + 10)


def _causes(track: "Track", step: int, rtol: float | None) -> Iterator[str]:
    from shampoo_ref.conformance.identify.wording import contrasts
    from shampoo_ref.conformance.replay.causes import TooLarge, cause_of

    whose = f"The run of {track.name!r}" if track.name else "The run"
    try:
        cause = cause_of(track, step, rtol)
    except TooLarge:
        yield "It is too large to search for the cause. Record a smaller layer, or use identify."
        return
    if cause is None:
        yield "No known option, convention or mistake brings the reference nearer."
        yield "Check the algorithm and the options above. --set changes any of them."
        return
    if cause.agrees:
        yield f"{whose} agrees with a reference that differs in these ways:"
    else:
        yield f"{whose} has a difference that is not known, but these bring the reference nearer:"
    yield from contrasts(cause.nearer, cause.given)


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
            f"the reference's, and {first.degrees:.3g} degrees from it."
        )
    judged = [comparison for comparison in comparisons if comparison.judged]
    # A tolerance that allows for any basis may also allow for a wrong refresh.
    telling = [each for each in judged if each.stage and (each.partial or not each.free_basis)]
    unjudged = {each.stage for each in comparisons} - {each.stage for each in telling} - {""}
    if not telling:
        lines = ["No update could be judged." + " SOAP's first step does not count." * bool(judged)]
    elif unjudged:
        lines = [
            f"It does not pass: no step of {stage} could be judged." for stage in sorted(unjudged)
        ]
        lines.append(
            f"The {len(judged)} of {len(comparisons)} updates that were judged do not differ."
        )
    else:
        lines = [f"They agree on {len(judged)} of {len(comparisons)} updates."]
    missing = {each.parameter for each in comparisons} - {each.parameter for each in telling}
    if telling and missing:
        lines.append(f"No update of {', '.join(map(repr, sorted(missing)))} could be judged.")
    stages = {each.stage for each in comparisons}
    if "SOAP" in stages and "SOAP after its first refresh" not in stages:
        lines.append("The run ends before SOAP's first refresh, so it does not test that.")
    return bool(telling) and not unjudged, "\n".join([*lines, *_limits(comparisons)])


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


def _tolerance(text: str) -> float:
    if not 0 <= float(text) < 1:
        raise argparse.ArgumentTypeError(f"must be in [0, 1); got {text}")
    return float(text)
