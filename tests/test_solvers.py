"""The Newton–Schulz solver: the same vectors, the same tolerances, and `eigh` where it misses."""

import importlib

import array_api_compat.numpy
import numpy as np
import pytest

from shampoo_ref import newton_schulz
from shampoo_ref.adapters import gpu
from shampoo_ref.adapters.numpy import NumPyBackend
from shampoo_ref.conformance import backends
from shampoo_ref.conformance.runner import check_port
from shampoo_ref.conformance.vectors import load_vectors
from shampoo_ref.roots import inverse_root
from tests.interfaces import NumPy, draw, relative_error


@pytest.mark.parametrize("name", ["numpy", "torch", "jax"])
def test_it_passes_the_vectors(name):
    vectors = load_vectors()
    if name == "jax":  # Each case compiles a loop and a fallback for every factor.
        vectors = [v for v in vectors if v.case.algorithm == "inverse_root" or "/tall" in v.case.id]
    report = check_port(backends.open_backend(name, None, "newton_schulz"), vectors)
    assert report.verdict == "passed", [r for r in report.results if r.verdict == "failed"][:3]


@pytest.mark.parametrize("name", ["numpy", "torch", "jax"])
@pytest.mark.parametrize("exponent", [0.5, 0.25, 0.125])
def test_only_the_factors_that_miss_go_to_eigh(name, exponent, monkeypatch):
    port = importlib.import_module(f"{backends.__name__}.{name}").PORT()
    basis, _ = np.linalg.qr(draw({"q": (5, 5)})[0]["q"])
    # Far enough below −ε that the iteration diverges.
    spectra = np.array([[1, 2, 3, 4, 5], [-0.1, 1, 2, 3, 4], [0, 0, 1, 9, 9], [-0.5, 0, 1, 1, 1]])
    decomposed, real = [], type(port.backend).eigh
    monkeypatch.setattr(
        type(port.backend), "eigh", lambda self, a: decomposed.append(len(a)) or real(self, a)
    )
    with port.scope("float64"), port.backend.scope():
        factors = port.tensor(basis * spectra[:, None] @ basis.T)
        roots = port.numpy(inverse_root(port.backend, factors, exponent, 0.01, "newton_schulz"))
    expected = basis * (spectra.clip(0) + 0.01)[:, None] ** -exponent @ basis.T
    assert max(map(relative_error, roots, expected)) < 1e-12
    assert decomposed == [1 if name == "jax" else 2]  # JAX traces one block, for its loop.


def test_it_needs_no_eigh_on_low_rank_gradients_at_the_defaults(monkeypatch):
    monkeypatch.delattr("array_api_compat.numpy.linalg.eigh")
    (parts,) = draw({"left": (40, 2), "right": (2, 24)})
    left, s, right = np.linalg.svd(grad := parts["left"] @ parts["right"])
    run = NumPy("AdamWShampoo", {"w": 0 * grad}, lr=1.0, solver="newton_schulz").step({"w": grad})
    expected = left[:, :2] * (0.05 * s / np.sqrt(0.05 * s**2 + 1e-12))[:2] @ right[:2]
    assert relative_error(-run.values()["w"], expected) < 1e-7


def test_it_takes_only_exponents_that_are_halvings():
    exponents = (1, 2, 1 / 2, 1 / 3, 1 / 4, 1 / 6, 1 / 8, 0.75)
    assert [newton_schulz.halvings(e) for e in exponents] == [0, 0, 1, 0, 2, 0, 3, 0]


def test_the_default_depends_on_the_device_and_the_size(monkeypatch):
    assert gpu.prefers_products("9.0", 64, 1024)
    assert gpu.prefers_products("8.9", 32, 1024)
    assert not any(gpu.prefers_products("9.0", 64, size) for size in (32, 4096))
    assert not gpu.prefers_products("8.9", 64, 1024)

    backend, factors = NumPyBackend(array_api_compat.numpy), 4 * np.eye(3)[None]
    assert not backend.prefers_products(factors)
    monkeypatch.setattr(type(backend), "prefers_products", lambda *_: True)
    monkeypatch.delattr("array_api_compat.numpy.linalg.eigh")
    np.testing.assert_allclose(inverse_root(backend, factors, 0.5, 1e-20), factors / 8)
