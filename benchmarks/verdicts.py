"""Does `check` ever fail a right port, or name a wrong cause? python -m benchmarks.verdicts PART

`seeds` runs right ports on the generated cases of 20 other seeds. `singles` runs every wrong port
through the whole suite, and `pairs` runs random pairs of them through the stored vectors.
"""

import argparse
import itertools
import multiprocessing
import random

from msgspec.structs import replace

from shampoo_ref.conformance.checking.runner import check_port
from shampoo_ref.conformance.family import family_names, load_family
from shampoo_ref.conformance.generation.recipes import vector_of
from shampoo_ref.conformance.generation.suite import EVERYTHING, recipes
from shampoo_ref.conformance.ports.backends import open_backend
from shampoo_ref.conformance.vectors import load_vectors
from tests.support.right_ports import RIGHT_PORTS

WRONG = [(name, port) for name in family_names() for port in load_family(name).mistakes]
ROUNDINGS = {"TF32Products", "Float32State"}
SHARE = 0.25  # Of each seed's cases, since deriving their tolerances is slow.


def false_failures(seed: int) -> tuple[int, list[str]]:
    every = list(recipes(EVERYTHING, seed))
    chosen = random.Random(seed).sample(every, round(SHARE * len(every)))
    vectors = [vector for recipe in chosen if (vector := vector_of(recipe, EVERYTHING))]
    ports = [port() for port in (*RIGHT_PORTS, load_family("relatives").plain)]
    reports = [check_port(port, vectors) for port in (*ports, open_backend("numpy"))]
    results = [(r.name, it) for r in reports for it in r.results if it.verdict != "not covered"]
    return len(results), [f"{n}: {r.id}: {r.message}" for n, r in results if r.verdict == "failed"]


def false_names(chosen: tuple[int, ...]) -> tuple[int, list[str]]:
    family, ports = WRONG[chosen[0]][0], tuple(WRONG[at][1] for at in chosen)
    port, true = type("Wrong", ports, {})(), {port.__name__ for port in ports}
    claims = replace(port.capabilities(), profiles=["float64"])
    port.capabilities = lambda: claims
    report = check_port(port, load_vectors(family) if len(chosen) > 1 else None)
    named = {found.mistake for found in report.diagnoses} - {None}
    false = named - true - ({"LessAccurate"} if true & ROUNDINGS else set())
    faults = [f"{sorted(true)} is called {sorted(false)}"] * bool(false)
    return bool(named), faults + [f"{sorted(true)} passes"] * (report.verdict != "failed")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["seeds", "singles", "pairs"])
    parser.add_argument("--count", type=int, help="default: 20 seeds, or 200 pairs")
    arguments = parser.parse_args()
    indices = range(len(WRONG))
    pairs = [(a, b) for a, b in itertools.combinations(indices, 2) if WRONG[a][0] == WRONG[b][0]]
    job, work, unit = {
        "seeds": (false_failures, range(1, (arguments.count or 20) + 1), "results"),
        "singles": (false_names, [(at,) for at in indices], "named"),
        "pairs": (false_names, random.Random(0).sample(pairs, arguments.count or 200), "named"),
    }[arguments.part]
    total = faults = 0
    with multiprocessing.get_context("fork").Pool() as pool:
        for count, lines in pool.imap_unordered(job, work):
            total, faults = total + count, faults + len(lines)
            for line in lines:
                print(line, flush=True)
    print(f"{len(work)} runs, {total} {unit}, {faults} faults.")
