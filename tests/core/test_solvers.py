"""The Newton–Schulz solver: the same vectors, the same tolerances, and `eigh` where it misses."""

import importlib

import numpy as np
import pytest

from shampoo_ref.adapters.numpy import NumPyBackend
from shampoo_ref.adapters.tuning import gpu_eigh_cost
from shampoo_ref.conformance.checking.runner import check_port
from shampoo_ref.conformance.ports import backends
from shampoo_ref.conformance.vectors import load_vectors
from shampoo_ref.linalg import iteration
from shampoo_ref.linalg.roots import inverse_root
from tests.support.interfaces import NumPy, draw, relative_error


class CountingBackend(NumPyBackend):
    products = decompositions = 0

    def matmul(self, left, right):
        self.products += 1
        return left @ right

    def eigh(self, matrices):
        self.decompositions += len(matrices)
        return super().eigh(matrices)


def with_eigenvalues(spectra):
    spectra = np.atleast_2d(spectra)
    basis, _ = np.linalg.qr(draw({"q": spectra.shape[1:] * 2})[0]["q"])
    return basis * spectra[:, None] @ basis.T


def solve(spectra, exponent, eps, solver, dtype="float64"):
    """The backend that counted the work, and the roots."""
    backend, factors = CountingBackend(), with_eigenvalues(spectra).astype(dtype)
    with backend.scope():
        return backend, inverse_root(backend, factors, exponent, eps, solver)


@pytest.mark.parametrize("name", ["numpy", "torch", "jax"])
def test_it_passes_the_vectors(name, device):
    name = "cupy" if (name, device) == ("numpy", "cuda") else name
    vectors = load_vectors()
    if name == "jax":  # Each case compiles a loop and a fallback for every factor.
        vectors = [v for v in vectors if v.case.algorithm == "inverse_root" or "/tall" in v.case.id]
    report = check_port(backends.open_backend(name, device, "newton_schulz"), vectors)
    assert report.verdict == "passed", [r for r in report.results if r.verdict == "failed"][:3]


@pytest.mark.parametrize("name", ["numpy", "torch", "jax"])
@pytest.mark.parametrize("exponent", [1 / 2, 1 / 4, 1 / 6, 1 / 8])
def test_only_the_factors_that_miss_go_to_eigh(name, exponent, monkeypatch):
    port = importlib.import_module(f"{backends.__name__}.{name}").PORT()
    # Far enough below −ε that the iteration diverges.
    spectra = np.array([[1, 2, 3, 4, 5], [-0.1, 1, 2, 3, 4], [0, 0, 1, 9, 9], [-0.5, 0, 1, 1, 1]])
    eps = np.array([[0.01], [0.02], [0.03], [0.04]])  # KL-Shampoo has one for each block.
    decomposed, real = [], type(port.backend).eigh
    monkeypatch.setattr(
        type(port.backend), "eigh", lambda self, a: decomposed.append(len(a)) or real(self, a)
    )
    with port.scope("float64"), port.backend.scope():
        factors = port.tensor(with_eigenvalues(spectra))
        ridges = port.tensor(eps)
        roots = port.numpy(inverse_root(port.backend, factors, exponent, ridges, "newton_schulz"))
    expected = with_eigenvalues((spectra.clip(0) + eps) ** -exponent)
    assert max(map(relative_error, roots, expected)) < 1e-12
    assert decomposed == [1 if name == "jax" else 2]  # JAX traces one block, for its loop.


def test_it_needs_no_eigh_on_low_rank_gradients_at_the_defaults(monkeypatch):
    monkeypatch.delattr("array_api_compat.numpy.linalg.eigh")
    (parts,) = draw({"left": (40, 2), "right": (2, 24)})
    left, s, right = np.linalg.svd(grad := parts["left"] @ parts["right"])
    run = NumPy("AdamWShampoo", {"w": 0 * grad}, lr=1.0, solver="newton_schulz").step({"w": grad})
    expected = left[:, :2] * (0.05 * s / np.sqrt(0.05 * s**2 + 1e-12))[:2] @ right[:2]
    assert relative_error(-run.values()["w"], expected) < 1e-7


@pytest.mark.parametrize("negative", [-0.5, -1e-3, -1e-9])
def test_a_negative_eigenvalue_that_the_ridge_hides_is_still_clamped(negative):
    spectrum = np.array([negative, 0, 1, 2, 3])
    backend, roots = solve(spectrum, 0.25, 1.0, "newton_schulz")
    assert relative_error(roots, with_eigenvalues((spectrum.clip(0) + 1) ** -0.25)) < 1e-14
    assert backend.decompositions == 1


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("p", [2, 4, 8])
def test_rounding_stays_in_the_null_space_of_a_low_rank_factor(p, dtype):
    """On the range, any backward stable solver is off by about u·κ^(1/p), from either side."""
    ulp, spectrum = np.finfo(dtype).eps, np.r_[1, 0.3, 0.1, np.zeros(29)]
    backend, (root,) = solve(spectrum, 1 / p, 1e-30, "newton_schulz", dtype)
    (on_range,), (expected,) = with_eigenvalues([spectrum ** (1 / p), spectrum > 0])[:, None]
    for applied in (root @ on_range, on_range @ root):
        assert relative_error(applied, expected) < 30 * ulp * (4 * ulp) ** (-1 / p)
    assert backend.decompositions == 0


@pytest.mark.parametrize("p", range(2, 17, 2))
def test_the_polynomials_keep_the_promises_that_the_proofs_rest_on(p):
    polynomial, m = iteration.round_polynomial(p), np.linspace(0, 2, 20001)
    t = np.polyval(polynomial.coefficients[::-1], m - 1)
    assert t.min() > 0
    assert (t**p).max() <= polynomial.growth * (1 + 1e-12)
    assert abs(m * t**p - 1)[m >= polynomial.lowest].max() <= 1.01 * polynomial.ripple < 0.1
    for radius in (0.05, 0.2, 0.5):
        e, ulp = np.linspace(-radius, radius, 1001), np.finfo(float).eps
        finish = np.polyval(iteration.last_polynomial(p, radius, ulp)[::-1], e)
        assert abs(finish - (1 + e) ** (-1 / p)).max() <= 8 * ulp


def test_the_work_follows_the_condition_number():
    spectra = [np.geomspace(1, 1 / condition, 32) for condition in (9, 1e3, 1e5, 1e12)]
    counts = [solve(w, 0.25, 1e-30, "newton_schulz")[0].products for w in spectra]
    assert counts == [12, 26, 33, 69]  # As docs/solvers.md has them.


def test_it_takes_only_the_reciprocals_of_even_numbers():
    exponents = (1, 2, 1 / 2, 1 / 3, 1 / 4, 1 / 6, 1 / 8, 0.75)
    assert [iteration.degree(e) for e in exponents] == [0, 0, 2, 0, 4, 6, 8, 0]


@pytest.mark.parametrize(
    ("count", "dtype", "relative_ridge", "iterates"),
    [
        (64, "float32", 0, True),
        (64, "float64", 0, False),
        (64, "float64", 0.01, True),
        (1, "float32", 0, False),
    ],
)
def test_on_a_cpu_the_default_iterates_only_where_that_pays(count, dtype, relative_ridge, iterates):
    spectra, backend = np.tile(1 / np.arange(1, 25), (count, 1)), CountingBackend()
    roots = inverse_root(
        backend, with_eigenvalues(spectra).astype(dtype), 0.25, 1e-9, "auto", relative_ridge
    )
    ridge = max(1e-9, relative_ridge * np.linalg.norm(spectra[0]))
    assert (
        relative_error(roots, with_eigenvalues((spectra + ridge) ** -0.25))
        < 300 * np.finfo(dtype).eps
    )
    assert (backend.products > 1, backend.decompositions) == (iterates, 0 if iterates else count)


def test_on_a_gpu_the_default_depends_on_the_device_and_the_size():
    cost = gpu_eigh_cost
    assert cost("9.0", 64, 1024) == cost("8.9", 32, 1024) == np.inf
    assert cost("9.0", 64, 32) == cost("9.0", 64, 4096) == cost("8.9", 64, 1024) == 0
