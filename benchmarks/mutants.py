"""How many wrong ports does `check` catch? python -m benchmarks.mutants

It changes one operator, constant, call or condition at a time in the plain ports' source, and runs
the suite on each mutant. A survivor counts as wrong if it differs from the original on some other
input: fresh cases with any options, at scales from 1e-20 to 1e6, and with vanishing gradients.
"""

import ast
import contextlib
import copy
import inspect
import multiprocessing
import random
import signal
import sys
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace

from shampoo_ref.conformance.checking.fuzzing import fresh
from shampoo_ref.conformance.checking.results import expected_outputs, worst_error
from shampoo_ref.conformance.family import family_names, family_of, load_family
from shampoo_ref.conformance.generation.design import designers
from shampoo_ref.conformance.generation.suite import EVERYTHING, entries
from shampoo_ref.conformance.model import Array, Case
from shampoo_ref.conformance.ports.plain import PlainPort

CLASSES = [PlainPort, *(load_family(name).plain for name in family_names())]
CLAIMS = replace(EVERYTHING, profiles=["float64", "float32"])
OTHER_CASES, CHANGED = 600, 1e-3
SWAPS = {
    **{ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Div, ast.Div: ast.Mult},
    **{ast.Pow: ast.Mult, ast.Mod: ast.FloorDiv, ast.FloorDiv: ast.Mult, ast.MatMult: ast.Mult},
    **{ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt},
    **{ast.Eq: ast.NotEq, ast.NotEq: ast.Eq, ast.And: ast.Or, ast.Or: ast.And},
}
RENAMES = {"max": "min", "min": "max", "maximum": "minimum", "sqrt": "abs", "T": "real"}


class Probe(NamedTuple):
    case: Case
    profile: str
    expected: Any
    tolerance: float

    def fails(self) -> bool:
        try:
            found = load_family(family_of(self.case)).plain().answer(self.case, self.profile)
            pairs = zip(found, self.expected, strict=True)
            if any(got[name].shape != of[name].shape for got, of in pairs for name in of):
                return True
            return not all(
                worst_error([got], [{name: array}]) <= self.tolerance
                for got, wanted in zip(found, self.expected, strict=True)
                for name, array in wanted.items()
            )
        except Exception:
            return True


def replacements(node: ast.AST) -> Iterator[ast.AST]:
    def but(**fields: Any) -> ast.AST:
        changed = copy.copy(node)
        vars(changed).update(fields)
        return changed

    match node:
        case ast.BinOp(op=op) | ast.BoolOp(op=op) | ast.AugAssign(op=op) if type(op) in SWAPS:
            yield but(op=SWAPS[type(op)]())
            yield from [node.left, node.right] if isinstance(node, ast.BinOp) else ()
        case ast.Compare(ops=[op]) if type(op) in SWAPS:
            yield but(ops=[SWAPS[type(op)]()])
        case ast.UnaryOp(operand=operand):
            yield operand
        case ast.Constant(value=bool(value)):
            yield but(value=not value)
        case ast.Constant(value=int(value)):
            yield from (but(value=value + 1), but(value=value - 1))
        case ast.Constant(value=float(value)):
            yield but(value=2 * value or 0.5)
        case ast.If() | ast.IfExp():
            yield from (but(test=ast.Constant(flag)) for flag in (True, False))
        case ast.Name(id=name) if name in RENAMES:
            yield but(id=RENAMES[name])
        case ast.Attribute(attr=name) if name in RENAMES:
            yield but(attr=RENAMES[name])


def mutants() -> Iterator[tuple[type, str, str, str]]:
    """Each one's class, method, source, and what was changed."""
    for owner in CLASSES:
        for name, member in vars(owner).items():
            function = getattr(member, "fget", member)
            if inspect.isfunction(function) and name != "capabilities":
                source = textwrap.dedent(inspect.getsource(function))
                tree = ast.parse(source.replace("super()", f"super({owner.__name__}, self)"))
                for node in (n for statement in tree.body[0].body for n in ast.walk(statement)):
                    for new in replacements(node):
                        mutated = ast.unparse(copy.deepcopy(tree, {id(node): new}))
                        before, after = (ast.unparse(n).splitlines()[0][:70] for n in (node, new))
                        yield owner, name, mutated, f"line {node.lineno}: {before}  →  {after}"


def suite() -> Iterator[Probe]:
    for entry in entries(CLAIMS):
        if vector := entry.vector():
            tolerance = vector.tolerances[entry.profile]
            yield Probe(vector.case, entry.profile, expected_outputs(vector), tolerance)


def others() -> Iterator[Probe]:
    """Those on which the original's own answer is stable."""
    rng = random.Random(1)
    found = designers(replace(CLAIMS, profiles=["float64"]), 1)
    while True:
        recipe = fresh(rng.choice(found), rng)
        if max(recipe.shape) > 24 or recipe.extra:
            continue
        scale = 10.0 ** rng.choice([0, 0, 0, -20, -8, -3, 3, 6])
        case = replace(recipe, steps=min(recipe.steps, 24), scale=scale).case()
        weights = [
            rng.choice([1, 1, 0, 1e-4]) if recipe.seed % 4 == 0 else 1 for _ in case.gradients
        ]
        answers = []
        for nudge in (1 + 1e-12, 1):
            grads = [
                Array.of(w * nudge * g.numpy())
                for w, g in zip(weights, case.gradients, strict=True)
            ]
            case = replace(case, gradients=grads)
            answers.append(load_family(family_of(case)).plain().answer(case, "float64"))
        if worst_error(*answers) < 1e-8:
            yield Probe(case, "float64", answers[1], CHANGED)


def by_method(probes: list[Probe]) -> dict[str, list[Probe]]:
    """The probes that reach each method, the cheapest first."""
    found = defaultdict(list)
    for probe in sorted(
        probes, key=lambda p: sum(100 + a.size for s in p.expected for a in s.values())
    ):
        reached = set()
        sys.setprofile(
            lambda frame, event, _, reached=reached: reached.add(frame.f_code.co_qualname)
        )
        failed = probe.fails()
        sys.setprofile(None)
        assert not failed, probe.case.id
        for name in reached:
            found[name].append(probe)
    return found


@contextlib.contextmanager
def patched(owner: type, name: str, source: str) -> Iterator[None]:
    original, names = vars(owner)[name], dict(vars(sys.modules[owner.__module__]))
    exec(source, names)
    setattr(owner, name, names[name])
    signal.signal(signal.SIGALRM, lambda *_: 1 / 0)  # A mutant that hangs fails.
    signal.alarm(120)
    try:
        yield
    finally:
        signal.alarm(0)
        setattr(owner, name, original)


def judge(mutant: tuple[type, str, str, str]) -> str:
    owner, name, source, _ = mutant
    with patched(owner, name, source):
        for verdict, probes in PROBES.items():
            if any(probe.fails() for probe in probes[f"{owner.__name__}.{name}"]):
                return verdict
    return "equivalent"


if __name__ == "__main__":
    other = [probe for probe, _ in zip(others(), range(OTHER_CASES), strict=False)]
    PROBES = {"caught": by_method(list(suite())), "survived": by_method(other)}
    every = list(mutants())
    with multiprocessing.get_context("fork").Pool() as pool:
        verdicts = pool.map(judge, every, chunksize=4)
    for (owner, name, _, change), verdict in zip(every, verdicts, strict=True):
        if verdict != "caught":
            print(f"{verdict}: {owner.__name__}.{name}, {change}")
    caught, survived = verdicts.count("caught"), verdicts.count("survived")
    print(f"{len(every)} mutants, of which {caught + survived} change a result.")
    print(f"The suite catches {caught}, or {caught / (caught + survived):.1%}.")
