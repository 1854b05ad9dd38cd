"""Mistakes that a port of any algorithm can make. Each docstring completes "It matches …"."""

from typing import Any, ClassVar

import numpy as np

from shampoo_ref.conformance.model import Floats, NarrowDtype, Profile, narrowed
from shampoo_ref.conformance.ports.plain import PlainPort, Run


class SharedMistake(PlainPort):
    """`shows_in` is the kind of generated case that it takes, if no stored case shows it."""

    shows_in: ClassVar[str] = ""


def shared_mistakes(plain: type[PlainPort]) -> list[type[PlainPort]]:
    """Each of them, as a wrong version of this port."""
    return [
        type(mistake.__name__, (mistake, plain), {"__doc__": mistake.__doc__})
        for mistake in SharedMistake.__subclasses__()
    ]


# Precision


def _rounded(array: Floats, bits: int, rounding: Any = np.round) -> Floats:
    mantissas, exponents = np.frexp(array)
    return np.asarray(np.ldexp(rounding(mantissas * 2**bits) / 2**bits, exponents))


class TF32Products(SharedMistake):
    """products rounded to about 10 bits, as in TF32 or float16; expected full precision."""

    def matmul(self, left: Floats, right: Floats) -> Floats:
        return super().matmul(_rounded(left, 11), _rounded(right, 11))


class TF32Gram(SharedMistake):
    """a Gram product whose operands are rounded to TF32 or float16; expected full precision."""

    def gram(self, rows: Floats) -> Floats:
        return super().gram(_rounded(rows, 11))


class TruncatedTF32Gram(SharedMistake):
    """a Gram product whose operands are cut off to TF32; expected full precision."""

    def gram(self, rows: Floats) -> Floats:
        return super().gram(_rounded(rows, 11, np.trunc))


class Bfloat16Gram(SharedMistake):
    """a Gram product whose operands are rounded to bfloat16; expected full precision."""

    def gram(self, rows: Floats) -> Floats:
        return super().gram(_rounded(rows, 8))


class Float32State(SharedMistake):
    """float32 arithmetic; expected float64 state in this profile."""

    wrong_in = ("float64",)

    def state_dtype(self, profile: Profile) -> np.dtype[Any]:
        return np.dtype(np.float32)


# Schedules


class ScheduleIgnored(SharedMistake):
    """options read once, when the optimizer is built; expected each step's value."""

    shows_in = "model"
    wrong_in = ("float64",)

    def follow(self, scheduled: dict[str, Any]) -> None:
        pass


class FirstIntervalKept(SharedMistake):
    """a schedule of `refresh_every` that stays at its first F; expected the F that holds at k."""

    shows_in = "intervals"

    def interval(self, step: int) -> int:
        return super().interval(1)


class IntervalChangesLate(SharedMistake):
    """a new F that holds from one step after its pair's; expected it from that step itself."""

    shows_in = "intervals"

    def interval(self, step: int) -> int:
        return super().interval(max(step - 1, 1))


# Saving and resuming


def _forgetting(run: Run, *prefixes: str) -> Run:
    for block in run.blocks:
        lost = [name for name in block.state if name.startswith(prefixes)]
        block.state.update({name: 0 * block.state[name] for name in lost})
    return run


class ResumeLosesCount(SharedMistake):
    """a resumed run that counts its steps from 1 again; expected k to be saved."""

    shows_in = "resume"

    def resumed(self, run: Run) -> Run:
        return Run(run.blocks, 0, run.carry)


class ResumeLosesMomentum(SharedMistake):
    """a resumed run whose momentum is zero; expected M to be saved."""

    shows_in = "resume"

    def resumed(self, run: Run) -> Run:
        return _forgetting(super().resumed(run), "momentum")


class ResumeLosesSquares(SharedMistake):
    """a resumed run whose V is zero; expected it to be saved."""

    shows_in = "resume"

    def resumed(self, run: Run) -> Run:
        return _forgetting(super().resumed(run), "squares")


# 16-bit parameters


class NoCarry(SharedMistake):
    """a 16-bit parameter that loses what rounding drops; expected it kept in the carry."""

    shows_in = "narrow"

    def kept_carry(self, dropped: Floats, dtype: NarrowDtype) -> Floats:
        return 0 * dropped


class NarrowCarry(SharedMistake):
    """a carry that is kept in the parameter's 16 bits; expected float32."""

    shows_in = "narrow"

    def kept_carry(self, dropped: Floats, dtype: NarrowDtype) -> Floats:
        return narrowed(dropped, dtype)
