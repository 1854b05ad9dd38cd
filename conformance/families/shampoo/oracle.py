"""One step on one block, as docs/specification.md words it."""

from types import SimpleNamespace

import numpy as np

from shampoo_ref.conformance.oracle.exact import (
    Arithmetic,
    Block,
    Exact,
    Number,
    cap,
    exact,
    gram_update,
    inverse_root,
    least_gain,
    mode_product,
    mp,
    norm,
    zeros,
)

DEFAULTS = {
    "lr": 0.001,
    "weight_decay": 0,
    "betas": (mp.mpf(0.95), mp.mpf(0.95)),
    "eps": 1e-12,
    "delta": 0,
    "max_dim": 4096,
    "refresh_every": 1,
    "graft_eps": 1e-8,
    "graft_gain": 1,
    "relative_ridge": 0,
    **dict.fromkeys(["p", "q", "exponents", "start_step", "graft", "graft_beta"]),
    **dict.fromkeys(["nesterov", "bias_correction", "diagonal"], False),
}
_NOISE = mp.mpf(10) ** -40  # What 50 digits leave of an eigenvalue that is zero.


def oracle(ar: Arithmetic, block: Block) -> Exact:
    block.refuse_all_but(*DEFAULTS)
    o = SimpleNamespace(**(DEFAULTS | block.options))
    if block.algorithm == "full_matrix_adagrad":
        direction = _adagrad(ar, block, o.delta)
    else:
        direction = _shampoo(ar, block, o)
    update: Exact = (direction + block.param * o.weight_decay) * -o.lr
    return update


def _adagrad(ar: Arithmetic, block: Block, delta: Number) -> Exact:
    g = block.grad.reshape(-1, 1)
    s = block.state["factor"] = block.state.get("factor", 0) + ar.matmul(g, g.T)
    values, vectors = ar.eigh(s)
    cutoff = ar.u ** mp.mpf(0.75) * norm(s)
    h = [delta + (mp.sqrt(w) if w > cutoff else 0) for w in values]
    if min(h) <= mp.sqrt(cutoff) or any(_NOISE * norm(s) < w <= cutoff for w in values):
        ar.rules.add("rank_rule")
    inverse = exact([[1 / each if each > mp.sqrt(cutoff) else 0] for each in h])
    return ar.matmul(vectors, ar.matmul(vectors.T, g) * inverse).reshape(block.grad.shape)


def _shampoo(ar: Arithmetic, block: Block, o: SimpleNamespace) -> Exact:
    state, k, averages = block.state, block.k, block.algorithm == "adamw_shampoo"
    signal = _signal(ar, block, o) if averages else block.grad
    if o.graft_beta is None:
        o.graft_beta = o.betas[1] if averages else ar.option(0.999)
    if o.diagonal:
        return _grafted(ar, block, o, "adam", signal)
    grafted = _grafted(ar, block, o, o.graft, signal) if o.graft else None

    if o.start_step is None:
        refreshes = k <= o.refresh_every or k % o.refresh_every == 0
    else:
        refreshes = k == o.start_step or (k > o.start_step and k % o.refresh_every == 0)
    keep, weight = (o.betas[1], 1 - o.betas[1]) if averages else (1, 1)
    direction, shortest = signal, norm(signal)
    for axis, exponent in _exponents(block.grad.ndim, o).items():
        length = block.grad.shape[axis]
        nothing = zeros(length) if length > o.max_dim else zeros(length, length)
        factor = gram_update(
            ar, state.get(f"factor{axis}", nothing), block.grad, axis, keep, weight
        )
        state[f"factor{axis}"] = factor
        root = state.get(f"root{axis}", nothing)
        widest = factor * (1 + o.relative_ridge) / (1 - keep**k if o.bias_correction else 1)
        shortest *= least_gain(widest, exponent, o.eps)
        if refreshes:
            corrected = factor / _correction(ar, keep, k) if o.bias_correction else factor
            root = inverse_root(
                ar, corrected, exponent, max(o.eps, o.relative_ridge * norm(corrected))
            )
        if o.refresh_every > 1 or o.start_step is not None:
            state[f"root{axis}"] = root
        direction = mode_product(ar, direction, root, axis)

    size = norm(direction)
    if grafted is not None:
        if o.start_step is not None and k < o.start_step:
            return grafted
        return direction * (norm(grafted) / size) if size else direction
    return cap(ar, state, refreshes, direction, shortest) if o.refresh_every > 1 else direction


def _signal(ar: Arithmetic, block: Block, o: SimpleNamespace) -> Exact:
    """Update M, and form N."""
    theta, fresh = o.betas[0], block.grad * (1 - o.betas[0])
    momentum = block.state.get("momentum", zeros(*fresh.shape)) * theta + fresh
    block.state["momentum"] = momentum
    signal, k = (momentum * theta + fresh, block.k + 1) if o.nesterov else (momentum, block.k)
    return exact(signal / _correction(ar, theta, k) if o.bias_correction or o.diagonal else signal)


def _grafted(ar: Arithmetic, block: Block, o: SimpleNamespace, method: str, signal: Exact) -> Exact:
    """Update V, and form D."""
    signal = exact(signal * o.graft_gain)
    if method == "sgd":
        return signal
    old, new = block.state.get("squares", zeros(*signal.shape)), block.grad * block.grad
    squares = old + new if method == "adagrad" else old * o.graft_beta + new * (1 - o.graft_beta)
    block.state["squares"] = squares
    if method == "adam":
        squares = squares / _correction(ar, o.graft_beta, block.k)
    return exact(signal / (np.frompyfunc(mp.sqrt, 1, 1)(squares) + o.graft_eps))


def _correction(ar: Arithmetic, decay: Number, k: int) -> Number:
    """1 − decayᵏ, which magnifies the power's rounding if the decay is near 1."""
    return 1 - ar.stored(exact(decay**k)).item()


def _exponents(order: int, o: SimpleNamespace) -> dict[int, Number]:
    """The exponent of each axis that has a factor."""
    if o.exponents is not None:
        each = o.exponents if isinstance(o.exponents, list) else [o.exponents] * order
        return dict(enumerate(each))
    if order == 2 and (o.p or o.q):
        left = 1 / mp.mpf(o.p) if o.p else 1 - 1 / mp.mpf(o.q)
        return {axis: share / 2 for axis, share in enumerate([left, 1 - left]) if share}
    return dict.fromkeys(range(order), 1 / mp.mpf(2 * order))
