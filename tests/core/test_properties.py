"""Invariants over shapes, dtypes, scales, ranks and combinations of options."""

import itertools
import math
from typing import NamedTuple

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from shampoo_ref.theory import step_bound
from tests.support.interfaces import Core, Jax, NumPy, Torch, relative_error

STEPS = 5


def seeded(examples):
    return settings(max_examples=examples, derandomize=True, deadline=None, database=None)


class Problem(NamedTuple):
    algorithm: str
    gradients: np.ndarray
    options: dict

    def start(self, interface=NumPy):
        return interface(self.algorithm, {"w": 0 * self.gradients[0, ...]}, lr=1.0, **self.options)

    def end(self, interface=NumPy, **changes):
        problem = self._replace(**changes)
        return problem.start(interface).step(*named(problem.gradients)).values()["w"]

    @property
    def tolerance(self):
        """The ridge keeps each factor's condition number below about 1e5."""
        return 1e-5 if self.gradients.dtype == np.float32 else 1e-9


def named(gradients):
    return [{"w": np.asarray(grad)} for grad in gradients]


@st.composite
def gradients(draw, orders):
    """Of any scale, and of any rank, in a row and a column space that stay fixed."""
    shape = draw(st.lists(st.integers(1, 5), min_size=min(orders), max_size=max(orders)))
    rank, scale = draw(st.integers(0, 5)), 10.0 ** draw(st.integers(-9, 9))
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    values = np.zeros((STEPS, *shape))
    for _ in range(rank):
        values += math.prod(np.ix_(*map(rng.standard_normal, values.shape)))
    return (scale * values).astype(draw(st.sampled_from([np.float64, np.float32]))), scale


CHOICES = {
    "betas": st.tuples(st.floats(0, 0.99), st.floats(0, 0.99)),
    "p": st.sampled_from([1, 1.5, 2, 3, math.inf]),
    "bias_correction": st.booleans(),
    "nesterov": st.booleans(),
    "weight_decay": st.floats(0, 0.5),
    "block_size": st.integers(2, 4),
    "merge": st.sampled_from([4, 12, "first", "last"]),
    "max_dim": st.integers(2, 4),
    "refresh_every": st.integers(2, 3),
    "graft": st.sampled_from(["sgd", "adam", "rmsprop", "adagrad"]),
    "start_step": st.integers(1, 4),
    "solver": st.just("newton_schulz"),
}
LACKS = {
    "AdamWShampoo": (),
    "Shampoo": ("betas", "p", "bias_correction", "nesterov"),
    "FullMatrixAdaGrad": CHOICES.keys() - {"weight_decay", "block_size", "merge"},
}


@st.composite
def problems(draw, orders=(0, 3), without=(), algorithms=tuple(LACKS)):
    algorithm = draw(st.sampled_from(algorithms))
    values, scale = draw(gradients(orders))
    allowed = {n: CHOICES[n] for n in CHOICES if n not in without and n not in LACKS[algorithm]}
    options = draw(st.fixed_dictionaries({}, optional=allowed))
    if "graft" not in options:
        options.pop("start_step", None)
    if algorithm == "FullMatrixAdaGrad":
        return Problem(algorithm, values, options | {"delta": 0.1 * scale})
    return Problem(algorithm, values, options | {"eps": 0.01 * scale**2, "graft_eps": 0.1 * scale})


@seeded(60)
@given(problems())
def test_eager_backends_agree(problem):
    for interface in (Core, Torch):
        assert relative_error(problem.end(interface), problem.end()) < problem.tolerance


@seeded(12)
@given(problems())
def test_jax_agrees(problem):
    assert relative_error(problem.end(Jax), problem.end()) < problem.tolerance


@seeded(80)
@given(problems(orders=(1, 3), without=["merge", "block_size"]), st.integers(1, 4))
def test_blocks_are_independent(problem, size):
    blocked = problem.end(options=problem.options | {"block_size": size})
    cuts = [[slice(at, at + size) for at in range(0, n, size)] for n in blocked.shape]
    for index in list(itertools.product(*cuts))[::-5]:
        alone = problem.end(gradients=problem.gradients[:, *index])
        assert relative_error(blocked[index], alone) < problem.tolerance


@seeded(80)
@given(problems(), st.integers(0, STEPS), st.sampled_from([NumPy, Torch]))
def test_resuming_is_bitwise(problem, stop, interface_class):
    first = problem.start(interface_class).step(*named(problem.gradients[:stop]))
    second = interface_class(problem.algorithm, first.values(), lr=1.0, **problem.options)
    second.restore(first.checkpoint())
    second.step(*named(problem.gradients[stop:]))
    np.testing.assert_array_equal(second.values()["w"], problem.end(interface_class))


@seeded(80)
@given(problems(orders=(2, 2), without=["merge"]))
def test_transposing_swaps_p_and_q(problem):
    swapped = {"q" if name == "p" else name: value for name, value in problem.options.items()}
    transposed = problem.end(gradients=problem.gradients.mT, options=swapped)
    assert relative_error(transposed.T, problem.end()) < problem.tolerance


@seeded(80)
@given(problems(orders=(2, 2), without=["merge", "block_size", "max_dim", "graft"]))
def test_rotating_the_gradients_rotates_the_run(problem):
    rng, plain = np.random.default_rng(0), problem.gradients.astype(np.float64)
    left, right = (np.linalg.qr(rng.standard_normal((n, n)))[0] for n in plain.shape[1:])
    rotated = problem.end(gradients=left @ plain @ right)
    assert relative_error(rotated, left @ problem.end(gradients=plain) @ right) < 1e-9


@seeded(150)
@given(
    gradients(orders=(2, 2)),
    st.floats(0.1, 0.99),
    st.floats(0, 1),
    CHOICES["p"],
    st.sampled_from(["float64", "float32"]),
)
def test_the_step_bound_holds_at_the_default_eps(drawn, theta, mix, p, state_dtype):
    (values, _), beta = drawn, theta ** (1 - mix / 2)
    # With λη = 1, the parameter is the last step alone.
    options = {"betas": (theta, beta), "p": p, "state_dtype": state_dtype, "weight_decay": 1.0}
    run = Problem("AdamWShampoo", values, options).start()
    for k, grads in enumerate(named(values), start=1):
        size = np.linalg.norm(run.step(grads).values()["w"], 2)
        assert size <= step_bound(theta, beta, k) * 1.001
