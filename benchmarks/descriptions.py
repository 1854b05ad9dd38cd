"""Does `identify` find what is there, and nothing else? python -m benchmarks.descriptions PART

`random` hides random descriptions, with settings on no grid, in black boxes. `wrong` hides each
wrong port, and `strangers` runs optimizers that are not in the vocabulary. Each match is then put
to a run of another design, which must not contradict it.
"""

import argparse
import multiprocessing
import random
import statistics
import time
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from shampoo_ref.conformance.conventions import acting, port_with
from shampoo_ref.conformance.family import family_for, load_family
from shampoo_ref.conformance.identify import Identification, identify
from shampoo_ref.conformance.identify.boxes import Probe, Unanswered, box_of
from shampoo_ref.conformance.identify.prediction import judge
from shampoo_ref.conformance.model import Description, Floats
from shampoo_ref.conformance.ports.plain import PlainPort, Run
from tests.support import random_descriptions, strangers, unlisted_mistakes

_RUNS = 6


def hidden(port: PlainPort, algorithm: str, options: dict[str, Any]) -> Any:
    """As a step function, with float32 parameters."""

    def train(param: Floats, gradients: Iterable[Floats]) -> Iterator[Floats]:
        port.prepare(algorithm, options, "mixed")
        run, flat = Run(port.cut(param.shape, {}), 0), param.ravel()
        for gradient in gradients:
            with np.errstate(all="ignore"):
                flat += port.advance(
                    run, flat.astype(port.dtype), gradient.astype(port.dtype).ravel()
                )
            yield flat.reshape(param.shape)

    return train


def black_box(description: Description) -> Any:
    algorithm, options = description.algorithm, description.options
    family = load_family(family_for(algorithm, options))
    mistakes = [port for port in family.mistakes if port.__name__ in description.mistakes]
    port = port_with(family.plain, acting(description.conventions, algorithm, options), mistakes)
    return hidden(port, algorithm, options)


def contradiction(optimizer: Any, found: Identification, seed: int) -> str:
    """Dense Gaussian gradients, on shapes and at scales that no probe had."""
    generator, box = np.random.default_rng([seed, 7]), box_of(optimizer)
    options: dict[str, Any] = found.options
    settled = options.get("start_step", 0) + 2 * min(options.get("refresh_every", 1), 100)
    tensors = [shape for shape in found.reach.shapes if len(shape) != 2]
    for at in range(_RUNS):
        rows = int(generator.integers(4, 9 if found.algorithm == "full_matrix_adagrad" else 45))
        shape = (rows, rows if at % 2 else max(4, int(rows * generator.uniform(0.4, 1.6))))
        if at == _RUNS - 1 and tensors:
            shape = tensors[generator.integers(len(tensors))]
        steps = min(found.reach.steps, 30 + settled) if at else min(found.reach.steps, 300)
        shape = (4, 4) if at == 0 else shape
        grads = generator.standard_normal((steps, *shape)) * 10 ** generator.uniform(-3, 2)
        start = generator.standard_normal(shape) * options["lr"]
        try:
            verdict = judge(found.description, box.observe(Probe.corner(shape, grads, start)))
        except Unanswered:
            continue
        # Its numbers are fitted, and this run is less well-conditioned than the probes.
        wrong = np.flatnonzero(~(verdict.errors / 3 <= verdict.tolerances))
        if len(wrong):
            return f"step {wrong[0] + 1} of {shape} is off by {verdict.errors[wrong[0]]:.2g}"
    return ""


def wrong_ports() -> dict[str, Any]:
    """Each at the first settings at which its mistake shows on a matrix, or else on any array."""
    found = {}
    ports = [*load_family("shampoo").mistakes, *load_family("relatives").mistakes]
    for port in [*ports, *unlisted_mistakes.UNLISTED]:
        if settings := random_descriptions.where_it_shows(port, hidden):
            found[port.__name__] = hidden(port(), *settings)
    return found


def attempt(job: tuple[str, Any]) -> tuple[bool, bool, float, str]:
    """Whether it matched, whether that was false, the seconds that it took, and a line to print."""
    part, key = job
    label = key
    if part == "random":
        label = random_descriptions.draw(random.Random(key))
        optimizer = black_box(label)
    else:
        optimizer = BOXES[key]
    began = time.perf_counter()
    try:
        found = identify(optimizer, progress=False)
    except ValueError as error:
        return False, False, time.perf_counter() - began, f"{key} is refused: {error}"
    seconds = time.perf_counter() - began
    fault = contradiction(optimizer, found, 0) if found.matches else ""
    if fault or (part == "random" and not found.matches):
        line = f"{key}: {'FALSE: ' + fault if fault else 'no match'}\n  is {label}\n  {found}"
    else:
        line = "" if part == "random" else f"{key}: {found.matches}, {found.mistakes}"
    return found.matches, bool(fault), seconds, line


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["random", "wrong", "strangers"])
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--first", type=int, default=0, help="the first random seed")
    parser.add_argument("--processes", type=int)
    arguments = parser.parse_args()
    BOXES = {"random": dict, "wrong": wrong_ports, "strangers": strangers.importable}[
        arguments.part
    ]()
    keys = list(BOXES) or range(arguments.first, arguments.first + arguments.count)
    results = []
    with multiprocessing.get_context("fork").Pool(arguments.processes) as pool:
        for result in pool.imap_unordered(attempt, [(arguments.part, key) for key in keys]):
            results.append(result)
            if result[3]:
                print(result[3], flush=True)
    matches, false, seconds, _ = zip(*results, strict=True)
    print(
        f"{len(results)} black boxes, {sum(matches)} matches, {sum(false)} of them false. "
        f"Seconds: median {statistics.median(seconds):.1f}, most {max(seconds):.0f}."
    )
