"""Each convention against the formulas of docs/conventions.md, written out here."""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

from shampoo_ref.conformance.conventions import CONVENTIONS, require_valid
from shampoo_ref.conformance.model import Array, Case
from shampoo_ref.conformance.oracle.float64 import Float64Oracle

LR, DECAY, THETA, BETA, EPS, EVERY, START = 0.25, 0.125, 0.75, 0.875, 0.0625, 3, 5
COMMON = {"lr": LR, "weight_decay": DECAY, "betas": [THETA, BETA]}
GRADIENTS = np.random.default_rng(0).normal(size=(12, 4, 4))
# From step 5 on, they grow along other axes, so that a refresh reorders SOAP's bases.
GRADIENTS[4:] *= np.outer([1, 1, 1, 6], [5, 1, 1, 1])
C = 2.0 ** (-52 * 0.75)


def divisor(has, squares):
    if has["eps_clamped"]:
        return np.maximum(np.sqrt(squares), EPS)
    return np.sqrt(squares + EPS) if has["eps_inside_root"] else np.sqrt(squares) + EPS


def muon(has, options):
    m = 0

    def direction(k, g, x):
        nonlocal m
        m = THETA * m + (1 - THETA) * g
        n = m + g if has["nesterov_as_sum"] else THETA * m + (1 - THETA) * g
        if has["split_bias_correction"]:
            n = THETA * m / (1 - THETA ** (k + 1)) + (1 - THETA) * g / (1 - THETA**k)
        n = n / (1 - THETA) if has["summed_momentum"] else n
        norm = np.linalg.norm(n) * (has["norm_safety_factor"] or 1) + has["norm_eps_added"]
        y = n / max(norm, has["norm_eps_clamped"])
        for _ in range(has["fixed"]["iterations"] if has["fixed"] else 5):
            y = 3.4445 * y - 4.775 * y @ y.T @ y + 2.0315 * y @ y.T @ y @ y.T @ y
        ratio = g.shape[0] / g.shape[1]
        return np.sqrt(ratio if has["ratio_scale"] else max(1, ratio)) * y

    return direction


def shampoo(has, options):
    factors, roots = [has["initial_factor"] * np.eye(4)] * 2, [np.eye(4)] * 2
    m = of_graft = v = cap = 0
    start = options.get("start_step", 0)

    def root(factor):
        w, q = np.linalg.eigh(factor)
        if has["pseudo_inverse"]:
            kept = w > has["pseudo_inverse"] * w[-1]
            return q[:, kept] * w[kept] ** -0.25 @ q[:, kept].T
        return q * (w + EPS * (w[-1] if has["relative_eps"] else 1)) ** -0.25 @ q.T

    def direction(k, g, x):
        nonlocal factors, roots, m, of_graft, v, cap
        keep, weight = (1, 1) if has["summed_factors"] else (BETA, 1 - BETA)
        factors = [keep * a + weight * h @ h.T for a, h in zip(factors, (g, g.T), strict=True)]
        if has["refresh_phase"] is not False:
            refreshes = (k - has["refresh_phase"]) % EVERY == 0
        elif start and not has["separate_graft_momentum"]:
            refreshes = k == start or (k > start and k % EVERY == 0)
        else:
            refreshes = k <= EVERY or k % EVERY == 0
        roots = list(map(root, factors)) if refreshes else roots
        m = m if has["momentum_after"] else THETA * m + (1 - THETA) * g
        n = g if has["momentum_after"] else m
        p = roots[0] @ n @ roots[1]
        if "graft" in options:
            v = v + g**2
            d = n / divisor(has, v)
            p = p * np.linalg.norm(d) / np.linalg.norm(p)
            p = d if k < start and not has["separate_graft_momentum"] else p
        elif not has["no_cap"]:
            cap = np.linalg.norm(p) if refreshes else cap
            p = p * min(1, cap / np.linalg.norm(p))
        if not has["momentum_after"]:
            return p
        m = u = THETA * m + (1 - THETA) * (p + has["decay_in_momentum"] * DECAY * x)
        if has["separate_graft_momentum"] and k < start:
            of_graft = u = THETA * of_graft + (1 - THETA) * d
        return u / (1 - THETA) if has["momentum_after"] == "sum" else u

    return direction


def soap(has, options):
    factors, bases, m, v = [0, 0], [], np.zeros((4, 4)), np.zeros((4, 4))

    def eigenvectors(factor):
        return np.linalg.eigh(factor)[1][:, ::-1]

    def refresh():
        nonlocal m, v
        unrotated = bases[0] @ m @ bases[1].T
        for axis, (a, q) in enumerate(zip(factors, bases, strict=True)):
            shift = C * a.diagonal().max()
            if has["basis_shift"]:
                shift = min(4 * has["basis_shift"], 1 / 8) * np.diag(q.T @ a @ q).max()
            shifted = a + (shift + has["eps_in_refresh"] * EPS) * np.eye(4)
            q = np.linalg.qr(shifted @ q).Q if has["basis_refresh"] == "qr_then_sort" else q
            order = np.argsort(-np.diag(q.T @ a @ q))
            q, v = q[:, order], v if has["unsorted_squares"] else v.take(order, axis)
            q = eigenvectors(a) if has["basis_refresh"] == "eigh" else q
            bases[axis] = q if has["basis_refresh"] else np.linalg.qr(shifted @ q).Q
        m = bases[0].T @ unrotated @ bases[1]

    def direction(k, g, x):
        nonlocal factors, bases, m, v
        keep, weight = (1, 1) if has["summed_factors"] else (BETA, 1 - BETA)
        factors = [keep * a + weight * h @ h.T for a, h in zip(factors, (g, g.T), strict=True)]
        if k == 1:
            bases = [np.eye(4) if has["identity_first_basis"] else eigenvectors(a) for a in factors]
        if (t := k - 1 + has["step_on_first_gradient"]) == 0:
            return 0 * g
        refreshes = (
            k - (1 if has["refresh_phase"] is False else has["refresh_phase"])
        ) % EVERY == 0
        if refreshes and has["refresh_before_step"]:
            refresh()
        rotated = bases[0].T @ g @ bases[1]
        m = THETA * m + (1 - THETA) * rotated
        v = v + rotated**2 if has["summed_squares"] else BETA * v + (1 - BETA) * rotated**2
        of_m = 1 if has["no_bias_correction"] else 1 - THETA**t
        of_v = 1 if has["no_bias_correction"] or has["summed_squares"] else 1 - BETA**t
        spread = divisor(has, v) / np.sqrt(of_v)
        spread = divisor(has, v / of_v) if has["eps_after_correction"] else spread
        u = bases[0] @ (m / of_m / spread) @ bases[1].T
        if refreshes and not has["refresh_before_step"]:
            refresh()
        return u

    return direction


def by_the_formulas(name, options, conventions, gradients):
    has = defaultdict(bool, conventions)
    direction = {"muon": muon, "adamw_shampoo": shampoo, "soap": soap}[name](has, options)
    x, updates = np.ones(gradients.shape[1:]), []
    for k, g in enumerate(-gradients if has["maximize"] else gradients, 1):
        u = direction(k, g + has["coupled_decay"] * DECAY * x, x)
        is_spared = k == 1 and has["no_decay_on_first_step"]
        kept = (
            1 if is_spared or has["coupled_decay"] or has["decay_in_momentum"] else 1 - LR * DECAY
        )
        moved = kept * (x - LR * u) if has["decay_after_step"] else kept * x - LR * u
        updates.append(moved - x)
        x = moved
    return np.array(updates)


def by_the_suite(name, options, conventions, gradients):
    case = Case(
        id="test",
        tier="trajectory",
        algorithm=name,
        options=options,
        param=Array.of(np.ones(gradients.shape[1:])),
        gradients=list(map(Array.of, gradients)),
    )
    require_valid(conventions)
    return np.array(
        [step["update"] for step in Float64Oracle("float64", conventions).expected(case)]
    )


def assert_close(found, expected):
    assert np.linalg.norm(found - expected) <= 1e-10 * np.linalg.norm(expected)


STALE = {"eps": EPS, "refresh_every": EVERY}
GRAFTED = STALE | {"graft": "adagrad", "graft_eps": EPS, "start_step": START}
LATE = {"momentum_after": "sum"}
# The algorithm and its options, the conventions beside it, and then one convention and its value.
FORMULAS = [
    ("muon", {}, {}, "fixed", {"iterations": 2}),
    ("muon", {}, {}, "maximize", True),
    ("muon", {}, {}, "coupled_decay", True),
    ("muon", {}, {"maximize": True}, "coupled_decay", True),
    ("muon", {}, {}, "decay_after_step", True),
    ("muon", {}, {}, "nesterov_as_sum", True),
    ("muon", {}, {}, "split_bias_correction", True),
    ("muon", {}, {}, "norm_eps_added", 0.5),
    ("muon", {}, {}, "norm_eps_clamped", 2.0),
    ("muon", {}, {"norm_eps_added": 0.5}, "summed_momentum", True),
    ("muon", {}, {"norm_eps_added": 0.5, "norm_eps_clamped": 2.0}, "norm_safety_factor", 1.02),
    ("muon", {}, {}, "ratio_scale", True),
    ("adamw_shampoo", STALE, {}, "summed_factors", True),
    ("adamw_shampoo", STALE, {}, "initial_factor", 0.5),
    ("adamw_shampoo", STALE, {}, "relative_eps", True),
    ("adamw_shampoo", STALE, {}, "pseudo_inverse", 0.05),
    ("adamw_shampoo", STALE, {}, "no_cap", True),
    ("adamw_shampoo", STALE, {"no_cap": True}, "refresh_phase", 0),
    ("adamw_shampoo", STALE, {}, "momentum_after", "average"),
    ("adamw_shampoo", GRAFTED, {}, "refresh_phase", 1),
    ("adamw_shampoo", GRAFTED, {}, "eps_clamped", True),
    ("adamw_shampoo", GRAFTED, {}, "eps_inside_root", True),
    ("adamw_shampoo", GRAFTED, {}, "momentum_after", "sum"),
    ("adamw_shampoo", GRAFTED, LATE, "decay_in_momentum", True),
    ("adamw_shampoo", GRAFTED, LATE, "separate_graft_momentum", True),
    ("soap", STALE, {}, "no_decay_on_first_step", True),
    ("soap", STALE, {}, "step_on_first_gradient", True),
    ("soap", STALE, {}, "identity_first_basis", True),
    ("soap", STALE, {}, "refresh_before_step", True),
    ("soap", STALE, {}, "refresh_phase", 0),
    ("soap", STALE, {}, "basis_refresh", "eigh"),
    ("soap", STALE, {}, "basis_refresh", "qr_then_sort"),
    ("soap", STALE, {}, "unsorted_squares", True),
    ("soap", STALE, {}, "basis_shift", 0.01),
    ("soap", STALE, {}, "eps_in_refresh", True),
    ("soap", STALE, {}, "summed_factors", True),
    ("soap", STALE, {}, "summed_squares", True),
    ("soap", STALE, {}, "no_bias_correction", True),
    ("soap", STALE, {}, "eps_after_correction", True),
    ("soap", STALE, {"eps_after_correction": True}, "eps_clamped", True),
    ("soap", STALE, {}, "eps_inside_root", True),
]


@pytest.mark.parametrize(
    ("name", "options", "others", "convention", "value"),
    FORMULAS,
    ids=[f"{row[0]}-{row[3]}" for row in FORMULAS],
)
def test_it_follows_its_formula_and_changes_the_steps(name, options, others, convention, value):
    options, gradients = COMMON | options, GRADIENTS[:, :3] if name == "muon" else GRADIENTS
    runs = []
    for conventions in (others | {convention: False}, others | {convention: value}):
        runs.append(by_the_suite(name, options, conventions, gradients))
        assert_close(runs[-1], by_the_formulas(name, options, conventions, gradients))
    assert np.abs(runs[0] - runs[1]).max() > 1e-5


def test_merge_from_front():
    gradients = GRADIENTS[:, :3].reshape(-1, 2, 3, 2)
    found = by_the_suite("shampoo", {"merge": 6, "eps": EPS}, {"merge_from_front": True}, gradients)
    expected = by_the_suite("shampoo", {"eps": EPS}, {}, gradients.reshape(-1, 6, 2))
    assert_close(found.reshape(expected.shape), expected)


def test_graft_by_tensor():
    options = {"lr": 1.0, "eps": EPS, "block_size": 2}
    plain = by_the_suite("shampoo", options, {}, GRADIENTS)
    found = by_the_suite(
        "shampoo", options | {"graft": "sgd"}, {"graft_by_tensor": True}, GRADIENTS
    )
    ours, theirs = (np.linalg.norm(x, axis=(1, 2), keepdims=True) for x in (plain, GRADIENTS))
    assert_close(found, plain * theirs / ours)


def test_plain_vectors():
    found = by_the_suite("shampoo", {"lr": LR}, {"plain_vectors": True}, GRADIENTS[:, 0])
    assert_close(found, -LR * GRADIENTS[:, 0])


def test_rotated_vectors():
    """A constant gradient has one coordinate in its own basis, so Adam keeps its direction."""
    g, options = np.array([3.0, -4.0]), {"lr": 1.0, "betas": [THETA, BETA], "eps": EPS}
    found = by_the_suite("soap", options, {"rotated_vectors": True}, np.array([g, g]))
    assert_close(found[1], -g / (5 + EPS / np.sqrt(1 - BETA)))


def test_the_manual_and_these_tests_have_every_convention():
    page = (Path(__file__).parents[2] / "docs/conventions.md").read_text(encoding="utf-8")
    assert sorted(re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE)) == sorted(CONVENTIONS)
    apart = {name for name in CONVENTIONS if f"test_{name}" in globals()}
    assert {row[3] for row in FORMULAS} | apart == CONVENTIONS.keys()


@pytest.mark.parametrize(
    ("conventions", "cause"),
    [
        ({"nocap": True}, "Did you mean 'no_cap'"),
        ({"momentum_after": True}, "must be 'average' or 'sum'"),
        ({"norm_eps_added": -1.0}, "at least 0"),
        ({"refresh_phase": 0.5}, "an integer"),
    ],
)
def test_a_bad_declaration_is_refused(conventions, cause):
    with pytest.raises(ValueError, match=cause):
        require_valid(conventions)
