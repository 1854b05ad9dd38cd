"""The oracle, against closed forms to 40 digits."""

import ast
from pathlib import Path

import numpy as np
import pytest

from shampoo_ref import conformance
from shampoo_ref.conformance.families.shampoo.oracle import oracle
from shampoo_ref.conformance.family import load_family
from shampoo_ref.conformance.generation.drafts import Drafter
from shampoo_ref.conformance.oracle.exact import (
    Arithmetic,
    block_indices,
    exact,
    inverse_root,
    merged_shape,
    mode_product,
    mp,
    norm,
    run,
    unfold,
)

THETA, BETA, EPS = mp.mpf(0.75), mp.mpf(0.875), mp.mpf(0.125)
ADAMW = {"betas": (0.75, 0.875), "eps": 0.125}
# Orthogonal, with entries that floats hold exactly.
HADAMARD = np.array([[1, 1, 1, 1], [1, -1, 1, -1], [1, 1, -1, -1], [1, -1, -1, 1]]) / 2
P, V, S = HADAMARD[:, 1:], np.eye(3)[[2, 0, 1]], [3, 0.5, 0]
G = P * S @ V.T


def directions(algorithm, gradients, **options):
    drafter = Drafter(algorithm, 0, {"lr": 1.0, **options})
    case = drafter.trajectory("test", "", gradients=gradients).case
    return [exact(-step["update"]) for step in run(oracle, Arithmetic(), case)]


def with_singular_values(values):
    return exact(P) * exact(values) @ exact(V.T)


def assert_equal(got, expected):
    assert norm(exact(got - expected)) <= 1e-40 * norm(exact(expected))


@pytest.mark.parametrize("sides", [{}, {"p": 1.0}, {"p": 3.0}, {"q": 1.0}, {"q": 5.0}], ids=str)
def test_constant_gradient_for_every_conjugate_pair(sides):
    for k, got in enumerate(directions("adamw_shampoo", [G] * 4, **ADAMW, **sides), 1):
        values = [(1 - THETA**k) * s / mp.sqrt((1 - BETA**k) * s**2 + EPS) for s in S]
        assert_equal(got, with_singular_values(values))


@pytest.mark.parametrize("nesterov", [False, True])
def test_bias_correction_makes_a_constant_gradients_step_constant(nesterov):
    options = ADAMW | {"bias_correction": True, "nesterov": nesterov}
    for got in directions("adamw_shampoo", [G] * 3, **options):
        assert_equal(got, with_singular_values([s / mp.sqrt(s**2 + EPS) for s in S]))


def test_two_unit_gradients_tell_p_from_q():
    gradients = [[[1, 0], [0, 0]], [[0, 1], [0, 0]]]
    got = directions("adamw_shampoo", gradients, **ADAMW, p=3.0)[1][0, 1]
    left, right = mp.root(1 - BETA**2 + EPS, 6), mp.root(1 - BETA + EPS, 3)
    assert_equal(got, (1 - THETA) / left / right)


def test_zero_gradients_decay_geometrically():
    drafter = Drafter("adamw_shampoo", 0, ADAMW | {"lr": 0.5, "weight_decay": 0.25})
    case = drafter.trajectory("test", "", gradients=np.zeros((5, 4, 3)), param=G).case
    moved = sum(step["update"] for step in run(oracle, Arithmetic(), case))
    assert_equal(exact(G) + moved, exact(G) * (1 - mp.mpf(0.125)) ** 5)


def test_classic_shampoo_with_a_constant_gradient():
    for k, got in enumerate(directions("shampoo", [G] * 3, eps=0.125), 1):
        assert_equal(got, with_singular_values([s / mp.sqrt(k * s**2 + EPS) for s in S]))


def test_a_rank_one_tensor_is_only_rescaled():
    tensor = np.einsum("i,j,k", [1, 2], [3, -1, 2], [0.5, 4])
    (got,) = directions("shampoo", [tensor], eps=0.125)
    assert_equal(got, exact(tensor) / mp.sqrt(np.sum(tensor**2) + EPS))


@pytest.mark.parametrize("delta", [0.0, 0.5])
def test_adagrad_with_a_constant_gradient(delta):
    g = np.array([3.0, -4.0, 12.0])
    for k, got in enumerate(directions("full_matrix_adagrad", [g] * 3, delta=delta), 1):
        assert_equal(got, exact(g) / (delta + 13 * mp.sqrt(k)))


def test_the_cap_holds_a_stale_direction_to_the_last_refresh():
    *_, refreshed, stale = directions("shampoo", [G, G, 100 * G], eps=0.125, refresh_every=2)
    assert_equal(stale, refreshed)


def test_a_graft_lends_its_norm():
    for k, got in enumerate(directions("adamw_shampoo", [G] * 3, **ADAMW, graft="sgd"), 1):
        assert_equal(norm(got), (1 - THETA**k) * norm(exact(G)))


def test_inverse_root_inverts_and_follows_the_ridge_rule():
    ar, factor = Arithmetic(), exact(G @ G.T)
    root = inverse_root(ar, factor, mp.mpf(0.25), EPS)
    identity = exact(np.eye(4))
    assert_equal(root @ root @ root @ root @ (factor + identity * EPS), identity)
    assert not ar.rules
    root = inverse_root(ar, exact(np.diag([3, 4, 0])), mp.mpf(1), mp.mpf(1e-30))
    assert_equal(root[2, 2], mp.mpf(2) ** 42 / 5)
    assert ar.rules == {"raised_ridge_rule"}
    ar = Arithmetic("float32")
    root = inverse_root(ar, exact(np.diag([3, 4, 0])), mp.mpf(1), mp.mpf(1e-30))
    assert_equal(root[2, 2], mp.mpf(2) ** 23 / 20)
    assert ar.rules == {"ridge_rule"}


def test_tensor_primitives_agree_with_einsum():
    tensor, matrix = np.arange(24).reshape(2, 3, 4), np.arange(9).reshape(3, 3)
    got = mode_product(Arithmetic(), exact(tensor), exact(matrix), 1)
    assert_equal(got, exact(np.einsum("jl,ilk->ijk", matrix, tensor)))
    rows = unfold(exact(tensor), 1)
    assert_equal(rows @ rows.T, exact(np.einsum("ijk,ilk->jl", tensor, tensor)))


def test_the_specifications_shapes():
    assert merged_shape((2, 3, 1, 4, 2), 12) == (6, 8)
    assert merged_shape((3, 4), 12) == (12,)
    assert merged_shape((2, 3, 2), 6) == (2, 6)
    assert merged_shape((1, 1), 12) == (1,)
    assert [len(block) for block in block_indices((7,), {"block_size": 3})] == [3, 3, 1]


@pytest.mark.parametrize(
    ("family", "name", "option"),
    [
        ("relatives", "kl_shampoo", {"exponents": 0.25}),
        ("relatives", "kl_shampoo", {"graft": "adam"}),
        ("relatives", "kl_shampoo", {"relative_ridge": 0.5}),
        ("relatives", "soap", {"nesterov": True}),
        ("shampoo", "full_matrix_adagrad", {"l1": 0.5}),
        ("composite", "full_matrix_adagrad", {"eps": 0.5}),
    ],
    ids=str,
)
def test_the_oracle_refuses_an_option_that_it_lacks(family, name, option):
    case = Drafter(name, 0, option).trajectory("test", "", gradients=[G]).case
    with pytest.raises(ValueError, match=f"oracle of {name} lacks {next(iter(option))}$"):
        run(load_family(family).oracle, Arithmetic(), case)


def imported_names(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, file
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def reached_from(*patterns):
    """The suite's files that these import, at any depth. None may import the core."""
    root = Path(conformance.__file__).parent
    waiting, reached = [file for pattern in patterns for file in root.glob(pattern)], set()
    while waiting:
        if (file := waiting.pop()) in reached:
            continue
        reached.add(file)
        for name in imported_names(file):
            package, *parts = name.split(".")
            if package == "shampoo_ref":
                assert parts[:1] == ["conformance"], f"{file} imports {name}"
                path = root.joinpath(*parts[1:])
                waiting += filter(Path.is_file, [path.with_suffix(".py"), path / "__init__.py"])
    return {file.relative_to(root).as_posix() for file in reached}


def test_no_oracle_imports_the_core():
    reached = reached_from("oracle/**/*.py", "families/*/oracle.py")
    assert {"oracle/float64.py", "conventions/soap.py", "ports/plain.py"} <= reached


def test_the_mpmath_oracles_share_no_equations_with_the_plain_ports():
    reached = reached_from("families/*/oracle.py")
    assert "oracle/exact.py" in reached
    assert not {"oracle/float64.py", "ports/plain.py"} & reached
