"""The cases of the primitives and of the three algorithms, simplest first.

JAX compiles once for each shape and each set of static options, so most cases share a shape.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from shampoo_ref.conformance.families.shampoo.option_cases import TALL, option_cases, ridge_case
from shampoo_ref.conformance.generation.drafts import Draft, Drafter, single
from shampoo_ref.conformance.model import PROFILES, Floats, Profile

# Real gradients: an MLP, 64 → 16 → 10, in training on handwritten digits.

CREDIT = (
    "The digits cases hold gradients computed on scikit-learn's copy of E. Alpaydin and C. Kaynak, "
    "Optical Recognition of Handwritten Digits, UCI Machine Learning Repository, 1998 (CC BY 4.0)."
)
BATCH = 8  # Fewer samples than either matrix has rows, so every gradient has low rank.
_HIDDEN, _LEARNING_RATE, _UNRECORDED_STEPS = 16, 0.1, 30


def record(seed: int, steps: int) -> dict[str, Floats]:
    """Gradients of the mean cross-entropy under SGD, by parameter, with the steps along axis 0."""
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    random = np.random.default_rng(seed)
    params = {
        "hidden": random.standard_normal((64, _HIDDEN)) / 8,
        "output": random.standard_normal((_HIDDEN, 10)) / 4,
        "bias": np.zeros(10),
    }
    history = []
    for _ in range(_UNRECORDED_STEPS + steps):
        batch = random.choice(len(labels), BATCH, replace=False)
        history.append(_gradients(params, images[batch] / 16, labels[batch]))
        params = {name: params[name] - _LEARNING_RATE * history[-1][name] for name in params}
    return {name: single([grads[name] for grads in history[-steps:]]) for name in params}


def _gradients(params: dict[str, Floats], images: Floats, labels: Floats) -> dict[str, Floats]:
    hidden = np.tanh(images @ params["hidden"])
    odds = np.exp(hidden @ params["output"] + params["bias"])
    at_logits = (odds / odds.sum(axis=1, keepdims=True) - np.eye(10)[labels]) / len(labels)
    at_hidden = at_logits @ params["output"].T * (1 - hidden**2)
    return {
        "hidden": images.T @ at_hidden,
        "output": hidden.T @ at_logits,
        "bias": at_logits.sum(axis=0),
    }


# Dyadic, so that a port with float32 hyperparameters holds them, and ε is large enough to matter.
ADAMW = {"lr": 0.5, "betas": (0.75, 0.875), "eps": 0.125}
CLASSIC = {"lr": 0.5, "eps": 0.25}
ADAGRAD = {"lr": 0.5, "delta": 0.25}
# Beside a singular value of 1: one near √ε_A, and the last power of two below √c = u^(3/8).
_NEAR_RIDGE: dict[Profile, float] = {"float64": 2.0**-21, "float32": 2.0**-10}
_BELOW_CUTOFF: dict[Profile, float] = {"float64": 2.0**-20, "float32": 2.0**-9}


def cases(seed: int) -> Iterator[Draft]:
    adamw = Drafter("adamw_shampoo", seed, ADAMW)
    classic = Drafter("shampoo", seed, CLASSIC)
    adagrad = Drafter("full_matrix_adagrad", seed, ADAGRAD)
    yield from _primitives(seed)
    for d in (adamw, classic):
        yield from _tall(d.only(*PROFILES))
        yield from _shapes(d)
        yield from _ridge_rule(d)
    yield from _momentum(adamw)
    yield from _sides(adamw)
    yield from _adagrad(adagrad.only(*PROFILES))
    yield from _shapes(adagrad, ("wide", "vector", "scalar", "order-3"))
    yield from _rank_rule(adagrad)
    yield from option_cases(adamw, classic, adagrad)
    yield from _digits(seed)


def _primitives(seed: int) -> Iterator[Draft]:
    gram, root, product = (
        Drafter(name, seed, {}) for name in ("gram_update", "inverse_root", "mode_product")
    )
    for name, shape, axis, is_diagonal in [
        ("left", TALL, 0, False),
        ("right", TALL, 1, False),
        ("middle", (2, 3, 4), 1, False),
        ("diagonal", TALL, 0, True),
    ]:
        about, length = f"Axis {axis} of shape {list(shape)}.", shape[axis]
        factor, matrix = _definite(gram, name, length), product.random(name, length, length)
        if is_diagonal:
            factor, matrix = factor.diagonal(), matrix.diagonal()
        operands = {"factor": factor, "gradient": gram.random(name, *shape)}
        yield gram.primitive(name, about, operands, axis=axis, keep=0.75, weight=0.5)
        operands = {"tensor": product.random(f"{name}/tensor", *shape), "matrix": matrix}
        yield product.primitive(name, about, operands, axis=axis)

    definite, column = _definite(root, "definite", 5), np.round(4 * root.random("singular", 5, 1))
    for name, about, factor, exponent in [
        ("quarter", "A matrix's exponent.", definite, 0.25),
        ("half", "A vector's exponent.", definite, 0.5),
        ("sixth", "An order-3 array's exponent.", definite, 1 / 6),
        ("singular", "Rank 1: ε alone fills the null space.", column @ column.T / 16, 0.25),
        ("repeated", "A fourfold eigenvalue.", np.eye(5) + 1, 0.25),
        ("zero", "The root of ε alone.", np.zeros((5, 5)), 0.25),
        ("diagonal", "Only the diagonal is kept.", definite.diagonal(), 0.25),
    ]:
        yield root.primitive(name, about, {"factor": factor}, exponent=exponent, eps=0.125)
    steep = {"factor": np.diag([4.0, 3.0, 2.0**-20, 2.0**-50, 0.0])}
    for profile in ("float64", "float32"):
        yield root.only(profile).primitive(
            ridge_case("ridge-rule", profile),
            "The floor exceeds ε.",
            steep,
            exponent=0.25,
            eps=2.0**-80,
        )


def _definite(d: Drafter, name: str, length: int) -> Floats:
    rows = d.random(f"{name}/factor", length, 2 * length)
    return single(rows @ rows.T / length)


def _tall(d: Drafter) -> Iterator[Draft]:
    yield d.step("tall", "A matrix, from a given state.", TALL)
    yield d.step("first", "The first step, from no state.", TALL, k=1)
    yield d.trajectory("tall", "More rows than columns.", TALL)
    yield d.trajectory("weight-decay", "Decay is decoupled, and has η.", TALL, weight_decay=0.25)
    yield d.trajectory("long", "Rounding must not build up.", TALL, 32, weight_decay=0.25)
    zero, grads = np.zeros((3, *TALL)), d.random("gradients", 4, *TALL)
    yield d.trajectory("zero", "Zero gradients move nothing.", gradients=zero)
    yield d.trajectory("zero-decay", "Decay alone.", gradients=zero, weight_decay=0.25)
    paused = grads * np.reshape([1, 0, 0, 1], (4, 1, 1))
    yield d.trajectory("pause", "A zero gradient is still a step.", gradients=paused)
    rank_one = single(grads[:, :, :1] * grads[0, :1, :])
    yield d.trajectory("rank-1", "Every gradient has the same row space.", gradients=rank_one)
    equal = np.eye(*TALL) * grads[:, :1, :1]
    yield d.trajectory("repeated", "All singular values are equal.", gradients=equal)
    for name, scale in [("huge", 2.0**40), ("tiny", 2.0**-40)]:
        about = "Squares of the factors' entries are out of float32's range."
        yield d.trajectory(name, about, gradients=grads * scale, eps=scale**2 / 8)
    yield d.trajectory("small-eps", "Singular factors with ε = 1e-6.", TALL, eps=1e-6)
    yield d.trajectory("float64-inputs", "float32 cannot hold these.", gradients=grads / 3, lr=0.3)


def _shapes(d: Drafter, only: tuple[str, ...] = ()) -> Iterator[Draft]:
    for name, about, shape in [
        ("wide", "More columns than rows.", (2, 4)),
        ("square", "Only the values can tell left from right.", (4, 4)),
        ("vector", "One axis.", (6,)),
        ("scalar", "A scalar is a vector of length 1.", ()),
        ("order-3", "Three axes.", (2, 3, 2)),
    ]:
        if not only or name in only:
            yield d.trajectory(name, about, shape)
    yield d.step("order-3", "Three axes, from a given state.", (2, 3, 2))


def _ridge_rule(d: Drafter) -> Iterator[Draft]:
    """Diagonal factors, since in any other the rule acts on eigenvalues that are rounding noise."""
    about = "Each factor's ridge is its floor, and one eigenvalue is near it."
    for profile, weak in _NEAR_RIDGE.items():
        grads = np.eye(*TALL) * [1, 1, weak] * np.reshape([1, -2, 3], (3, 1, 1))
        yield d.only(profile).trajectory(
            ridge_case("ridge-rule", profile), about, gradients=grads, eps=2.0**-80
        )


def _momentum(d: Drafter) -> Iterator[Draft]:
    yield d.trajectory("no-memory", "θ = β = 0.", TALL, betas=(0.0, 0.0))
    yield d.trajectory("default-betas", "θ = β = 0.95.", TALL, 8, betas=(0.95, 0.95))
    yield d.trajectory("row", "A 1×4 matrix is a matrix.", (1, 4))
    yield d.trajectory("order-4", "Four axes.", (2, 3, 2, 2), 3)


def _sides(d: Drafter) -> Iterator[Draft]:
    yield d.step("p-1", "Left-sided: there is no factor1.", TALL, p=1.0)
    yield d.step("q-1", "Right-sided: there is no factor0.", TALL, q=1.0)
    yield d.trajectory("p-3", "Exponents 1/6 and 1/3.", TALL, p=3.0)
    yield d.trajectory("p-1", "Left-sided.", TALL, p=1.0)
    yield d.trajectory("q-1", "Right-sided: p is infinite.", TALL, q=1.0)
    yield d.trajectory("q-4", "q alone fixes p = 4/3.", (4, 4), q=4.0)
    yield d.trajectory("p-vector", "p does not concern a vector.", (6,), p=3.0)


def _adagrad(d: Drafter) -> Iterator[Draft]:
    yield d.step("vector", "From a given state.", (4,), k=8)
    yield d.trajectory("long", "δ is outside the root.", (4,), 16)
    yield d.trajectory("weight-decay", "Decay is decoupled.", (4,), weight_decay=0.25)
    yield d.trajectory("zero", "Zero gradients move nothing.", gradients=np.zeros((2, 4)))
    yield d.step("no-delta", "δ = 0, once S has full rank.", (4,), k=12, delta=0.0)
    yield d.trajectory("no-delta", "δ = 0: H is singular at first.", (4,), 8, delta=0.0)


def _rank_rule(d: Drafter) -> Iterator[Draft]:
    grads = d.random("gradients", 8, 4)
    centred = single(grads - grads.mean(axis=1, keepdims=True))
    about = "Gradients sum to zero, up to float32 rounding, which must not become a step."
    yield d.trajectory("zero-sum", about, gradients=centred, delta=0.0)
    yield d.trajectory("zero-no-delta", "H = 0.", gradients=np.zeros((2, 4)), delta=0.0)
    for profile, edge in _BELOW_CUTOFF.items():
        one = d.only(profile)
        grads = np.diag([1, 2 * edge, edge, 0])
        for name, about, delta in [
            ("rank-rule", "One direction is just above the cutoff, and one just below.", 0.0),
            ("rank-rule-small-delta", "δ < √c does not save the weak direction.", edge),
            ("rank-rule-large-delta", "δ > √c moves the weak direction by g/δ.", 2 * edge),
        ]:
            yield one.trajectory(
                f"{name}-{profile}", about, gradients=grads, param=np.zeros(4), delta=delta
            )


def _digits(seed: int) -> Iterator[Draft]:
    recorded = record(seed, steps=12)
    about = f"Real gradients from batches of {BATCH}, with default options and lr = 1."
    adamw: dict[str, Any] = {"betas": (0.95, 0.95), "eps": 1e-12}
    for algorithm, options, layer, steps in [
        ("adamw_shampoo", adamw, "output", 8),
        ("adamw_shampoo", adamw, "hidden", 3),
        ("adamw_shampoo", adamw, "bias", 12),
        ("shampoo", {"eps": 1e-12}, "output", 8),
        ("full_matrix_adagrad", {"delta": 0.0}, "bias", 12),
    ]:
        d = Drafter(algorithm, seed, {"lr": 1.0, **options}, ("float64", "mixed"))
        grads = recorded[layer][:steps]
        yield d.trajectory(f"digits-{layer}", about, gradients=grads, param=np.zeros_like(grads[0]))
    yield Drafter("adamw_shampoo", seed, ADAMW).trajectory(
        "digits-large-eps",
        "Real gradients, with an ε that float32 state can resolve.",
        gradients=recorded["output"][:4],
        eps=2.0**-8,
    )
