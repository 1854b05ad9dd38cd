"""The relatives' equations in mpmath, on one block."""

import math
from typing import Any

import numpy as np

from shampoo_ref.conformance.oracle.exact import (
    Arithmetic,
    Block,
    Exact,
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

_OPTIONS = {
    "soap": ["factor_beta", "max_dim", "refresh_every"],
    "kl_shampoo": ["bias_correction", "graft_eps", "max_dim", "nesterov", "refresh_every"],
    "muon": ["coefficients", "iterations", "nesterov", "scale"],
}


def oracle(ar: Arithmetic, block: Block) -> Exact:
    block.refuse_all_but("betas", "eps", "diagonal", *_OPTIONS[block.algorithm])
    eps = 1e-12 if block.algorithm == "kl_shampoo" else 1e-8
    defaults = {"lr": ar.option(1e-3), "betas": [ar.option(0.95)] * 2, "eps": ar.option(eps)}
    options = defaults | block.options
    method = {"soap": _soap, "kl_shampoo": _kl_shampoo, "muon": _muon}[block.algorithm]
    direction = (_adamw if options.get("diagonal") else method)(ar, block, options)
    update: Exact = (direction + block.param * options.get("weight_decay", 0)) * -options["lr"]
    return update


def _adamw(ar: Arithmetic, block: Block, options: dict[str, Any]) -> Exact:
    theta, beta = options["betas"]
    eps = options.get("graft_eps", 1e-8) if block.algorithm == "kl_shampoo" else options["eps"]
    mean = _average(block, "momentum", block.grad, theta) / _correction(ar, theta, block.k)
    squares = _average(block, "squares", block.grad**2, beta) / _correction(ar, beta, block.k)
    direction: Exact = mean / (_sqrt(squares) + eps)
    return direction


def _soap(ar: Arithmetic, block: Block, options: dict[str, Any]) -> Exact:
    state, shape, t = block.state, block.grad.shape, block.k - 1
    theta, beta = options["betas"]
    limit = options.get("max_dim", 4096) if len(shape) > 1 else 0
    axes = [axis for axis, size in enumerate(shape) if size <= limit]
    keep = options.get("factor_beta", beta)
    for axis in axes:
        factor = state.get(f"factor{axis}", zeros(shape[axis], shape[axis]))
        state[f"factor{axis}"] = gram_update(ar, factor, block.grad, axis, keep, 1 - keep)
    if t == 0:
        state |= {f"basis{axis}": _first_basis(ar, state[f"factor{axis}"]) for axis in axes}
        state |= {"momentum": zeros(*shape), "squares": zeros(*shape)}
        return zeros(*shape)

    def rotate(tensor: Exact, inwards: bool) -> Exact:
        for axis in axes:
            basis = state[f"basis{axis}"]
            tensor = mode_product(ar, tensor, basis.T if inwards else basis, axis)
        return tensor

    rotated = rotate(block.grad, inwards=True)
    momentum = _average(block, "momentum", rotated, theta)
    spread = _sqrt(_average(block, "squares", rotated**2, beta))
    eps = max(options["eps"], _floor(ar) * spread.max())
    if eps > options["eps"]:
        ar.rules.add("rank_rule")
    correction = mp.sqrt(_correction(ar, beta, t)) / _correction(ar, theta, t)
    direction = rotate(momentum / (spread + eps) * correction, inwards=False)
    if t % options.get("refresh_every", 10) == 0:
        plain_momentum = rotate(momentum, inwards=False)
        for axis in axes:
            name = f"basis{axis}"
            state[name], ranking = _next_basis(ar, state[f"factor{axis}"], state[name])
            state["squares"] = np.take(state["squares"], ranking, axis)
        state["momentum"] = rotate(plain_momentum, inwards=True)
    return direction


def _first_basis(ar: Arithmetic, factor: Exact) -> Exact:
    values, vectors = ar.eigh(_unit_diagonal(factor))
    nullity = sum(value <= _floor(ar) for value in values)
    null, rest = vectors[:, :nullity], vectors[:, nullity:][:, ::-1]
    if nullity > 1:
        ar.rules.add("rank_rule")
        ramp = exact(np.arange(1, len(factor) + 1))
        null = ar.matmul(null, ar.eigh(ar.matmul(null.T * ramp, null))[1])
    return _signed(np.concatenate([rest, null], axis=1))


def _next_basis(ar: Arithmetic, factor: Exact, basis: Exact) -> tuple[Exact, list[int]]:
    image = ar.matmul(_unit_diagonal(factor), basis)
    values = [max(value, _floor(ar)) for value in ar.matmul(basis.T, image).diagonal()]
    ranking = sorted(range(len(values)), key=lambda j: -values[j])
    columns: list[Exact] = []
    ar.rules.add("rank_rule")  # The shift is slight, but always there.
    for column in ar.stored(image + basis * _floor(ar)).T[ranking]:  # Gram–Schmidt
        for earlier in columns:
            column = column - earlier * mp.fdot(earlier, column)
        columns.append(column / norm(column))
    return _signed(ar.stored(np.array(columns).T)), ranking


def _unit_diagonal(factor: Exact) -> Exact:
    scaled: Exact = factor / (max(factor.diagonal()) or 1)
    return scaled


def _signed(basis: Exact) -> Exact:
    leanings = [mp.fsum(entry / (j + mp.pi) for j, entry in enumerate(q)) for q in basis.T]
    signed: Exact = basis * exact([-1 if leaning < 0 else 1 for leaning in leanings])
    return signed


def _kl_shampoo(ar: Arithmetic, block: Block, options: dict[str, Any]) -> Exact:
    """Without grafting, which is Shampoo's own."""
    state, shape, k = block.state, block.grad.shape, block.k
    beta, every = options["betas"][1], options.get("refresh_every", 1)
    for axis, size in enumerate(shape):
        identity = exact(np.eye(size) if size <= options.get("max_dim", 4096) else np.ones(size))
        state.setdefault(f"factor{axis}", identity)
        state.setdefault(f"root{axis}", identity)

    def whiten(tensor: Exact, but: int | None = None) -> Exact:
        for axis in set(range(len(shape))) - {but}:
            tensor = mode_product(ar, tensor, state[f"root{axis}"], axis)
        return tensor

    for axis, size in enumerate(shape):
        name, weight = f"factor{axis}", (1 - beta) * size / math.prod(shape)
        state[name] = gram_update(ar, state[name], whiten(block.grad, axis), axis, beta, weight)
    refreshes = k <= every or k % every == 0
    for axis in range(len(shape) if refreshes else 0):
        factor = state[f"factor{axis}"]
        ridge = max(options["eps"], _floor(ar) * norm(factor) if factor.ndim == 2 else 0)
        if ridge > options["eps"]:
            ar.rules.add("ridge_rule")
        state[f"root{axis}"] = inverse_root(ar, factor, mp.mpf(0.5), ridge)
    nesterov = options.get("nesterov", False)
    signal = _signal(block, options["betas"][0], nesterov)
    if options.get("bias_correction"):
        signal = signal / _correction(ar, options["betas"][0], k + nesterov)
    factors = [state[f"factor{axis}"] for axis in range(len(shape))]
    shortest = norm(signal) * math.prod(least_gain(a, 0.5, options["eps"]) for a in factors)
    return cap(ar, state, refreshes, whiten(signal), shortest) if every > 1 else whiten(signal)


def _muon(ar: Arithmetic, block: Block, options: dict[str, Any]) -> Exact:
    signal = _signal(block, options["betas"][0], options.get("nesterov", True))
    x = signal.reshape(len(signal) if signal.ndim > 1 else 1, -1) / (norm(signal) or 1)
    length = min(norm(signal) / mp.mpf(1e-16), 1)
    if 0 < length < 1:
        ar.rules.add("norm_floor_rule")
    iterations = options.get("iterations", 5)
    if iterations == "exact":
        left, values, right = mp.svd_r(mp.matrix(ar.stored(x).tolist()))
        kept = [value**2 > _floor(ar) for value in values]
        if not all(kept):
            ar.rules.add("rank_rule")
        x = ar.matmul(exact(left.tolist()) * exact(np.array(kept, float)), exact(right.tolist()))
        x = x * length
    else:
        x = x * length
        given = options.get("coefficients") or list(map(ar.option, (3.4445, -4.775, 2.0315)))
        for a, b, c in given if isinstance(given[0], list) else [given] * iterations:
            gram = ar.matmul(x, x.T)
            cubic = ar.matmul(gram, x)
            x = ar.stored(x * a + cubic * b + ar.matmul(gram, cubic) * c)
    m, n = map(mp.mpf, x.shape)
    squares = {"rows": max(1, m / n), "columns": max(1, n / m), "adamw": max(m, n) / 25}
    direction: Exact = x.reshape(signal.shape) * mp.sqrt(squares[options.get("scale", "rows")])
    return direction


def _signal(block: Block, theta: Any, nesterov: bool) -> Exact:
    momentum = _average(block, "momentum", block.grad, theta)
    return momentum * theta + block.grad * (1 - theta) if nesterov else momentum


def _average(block: Block, name: str, new: Exact, decay: Any) -> Exact:
    block.state[name] = block.state.get(name, zeros(*new.shape)) * decay + new * (1 - decay)
    return block.state[name]


def _correction(ar: Arithmetic, decay: Any, k: int) -> Any:
    return 1 - ar.stored(exact(decay**k)).item()


def _sqrt(array: Exact) -> Exact:
    return exact(np.frompyfunc(mp.sqrt, 1, 1)(array))


def _floor(ar: Arithmetic) -> Any:
    return ar.u**0.75
