"""The core and the adapters, against the oracle's vectors."""

import functools

import msgspec
import numpy as np
import pytest

from shampoo_ref.conformance.checking.results import expected_outputs, relative_error
from shampoo_ref.conformance.checking.runner import check_port
from shampoo_ref.conformance.model import PROFILES
from shampoo_ref.conformance.ports.backends import open_backend
from shampoo_ref.conformance.vectors import load_vectors

BACKENDS = ["strict", "numpy", "torch", "jax"]
# JAX compiles for most cases. `shampoo-ref check` runs them all.
JAX_SAMPLE = ("primitive/quarter", "step/tall", "/long", "/p-3", "/scalar", "/algoperf")
DIGITS = [v for v in load_vectors("shampoo") if "/digits-" in v.case.id and "mixed" in v.tolerances]


@functools.cache
def report_of(backend):
    chosen = [v for v in load_vectors() if backend != "jax" or v.case.id.endswith(JAX_SAMPLE)]
    return check_port(open_backend(backend), chosen, ["float64"] if backend == "jax" else PROFILES)


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_case_passes(backend):
    report = report_of(backend)
    assert report.diagnoses == []
    assert {result.verdict for result in report.results} == {"passed"}


@pytest.mark.parametrize("backend", BACKENDS)
def test_well_conditioned_cases_are_within_1e_12_in_float64(backend):
    """Well-conditioned: even float32 is enough for them."""
    ids = {v.case.id for v in load_vectors("shampoo") if "float32" in v.tolerances}
    results = [r for r in report_of(backend).results if r.profile == "float64" and r.id in ids]
    assert max(result.error for result in results) <= 1e-12


@pytest.mark.parametrize("vector", DIGITS, ids=lambda vector: vector.case.id)
@pytest.mark.parametrize("backend", BACKENDS)
def test_defaults_are_within_2e_5_on_real_float32_gradients(backend, vector):
    case = msgspec.structs.replace(vector.case, options={"lr": 1.0})
    assert not np.any(case.start())
    answers = open_backend(backend).answer(case, "mixed")
    for got, expected in zip(answers, expected_outputs(vector), strict=True):
        assert relative_error(got["update"], expected["update"]) <= 2e-5


@pytest.mark.parametrize("solver", ["eigh", "newton_schulz"])
def test_each_solver_passes(solver):
    assert check_port(open_backend("numpy", solver=solver), load_vectors()).verdict == "passed"


@pytest.mark.parametrize("backend", ["strict", "torch", "jax"])
def test_large_cases_and_models_pass(backend):
    """test_check.py runs all the generated cases on NumPy."""
    patterns = ["adamw_shampoo/large/*", "*/model/*" if backend == "torch" else "muon/model/*"]
    assert check_port(open_backend(backend), patterns=patterns).verdict == "passed"
