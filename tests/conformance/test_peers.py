"""The verdicts that docs/peers.md gives."""

import math
import shutil
import sys
import tomllib

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from benchmarks import field
from shampoo_ref.conformance.checking.runner import check_port
from shampoo_ref.conformance.cli import main
from shampoo_ref.conformance.identify.boxes import BoxPort, Probe, box_of
from shampoo_ref.conformance.identify.confirmation import like_vectors
from shampoo_ref.conformance.identify.structure import first_fill
from shampoo_ref.conformance.port import Unavailable
from shampoo_ref.conformance.ports import peers
from shampoo_ref.conformance.ports.peers.field import LIBRARIES, findings


@pytest.fixture(autouse=True)
def keras_on_numpy(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "numpy")


def load(name):
    if name == "tinygrad-muon" and not shutil.which("clang"):
        pytest.skip("tinygrad needs clang")
    try:
        return LIBRARIES[name].load()
    except Unavailable as reason:
        pytest.skip(str(reason))


def updates(optimizer, grads):
    return box_of(optimizer).observe(Probe.corner(grads.shape[1:], grads)).updates


def differences(found, expected):
    return np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)


def test_the_page_shows_the_stored_description_of_each_library():
    assert LIBRARIES.keys() - findings().keys() == {"levanter-soap"}
    assert field.table(findings()) in field.PAGE.read_text(encoding="utf-8")


def test_the_pinned_versions_are_those_in_the_table():
    project = tomllib.loads((field.PAGE.parents[1] / "pyproject.toml").read_text(encoding="utf-8"))
    needs = project["project"]["optional-dependencies"]["dev"]
    pins = {need.partition(";")[0].replace("[cpu]", "") for need in needs}
    listed = {
        f"{library.source}=={findings()[name].version}"
        for name, library in LIBRARIES.items()
        if "/" not in library.source and library.source != "deepspeed"
    }
    assert listed <= pins


@pytest.mark.parametrize("name", findings())
def test_a_library_takes_the_steps_of_its_row(name):
    report = check_port(BoxPort(load(name), name), like_vectors(findings()[name].description))
    assert [result.id for result in report.results if result.verdict == "failed"] == []
    assert sum(result.verdict == "passed" for result in report.results) >= 4


def test_scalable_shampoo_is_nesterov_sgd_until_step_1000():
    grads = np.random.default_rng(0).standard_normal((1000, 40, 40))
    sgd = updates(lambda params: torch.optim.SGD(params, 1e-3, momentum=0.9, nesterov=True), grads)
    errors = differences(updates(load("scalable-shampoo"), grads), sgd)
    assert errors[:999].max() < 1e-5
    assert errors[999] > 1e-3


def test_the_first_step_of_nvidias_soap_is_rounding_noise():
    optimizer, random = load("nvidia-soap"), np.random.default_rng(0)
    grads = random.standard_normal((1, 32, 32), np.float32)
    nudged = np.nextafter(grads, random.choice(np.float32([-np.inf, np.inf]), grads.shape))
    assert differences(updates(optimizer, nudged), updates(optimizer, grads))[0] > 1


@pytest.mark.parametrize(
    ("name", "lr", "share"),
    [
        ("authors-soap", 0.003, 1),
        ("levanter-soap", 0.01, 1.95**-0.5),
        ("soap-jax", 0.003, 1.95**-0.5),
    ],
)
def test_counting_the_skipped_step_shortens_the_first_real_one(name, lr, share):
    grads = np.array([np.diag(np.linspace(1, 0.5, 40))] * 2)
    assert updates(load(name), grads)[1, 0] == pytest.approx(-share * lr, rel=1e-3)


def test_a_gradient_reaches_levanters_bases_one_step_late():
    """It refreshes after every step, so the gradient of step 3 should show at step 4."""
    assert first_fill(box_of(load("levanter-soap")), (4, 4), 8, coupled_from=3) == 5


def test_soap_jax_forgets_its_squares_between_refreshes():
    grads = np.array([np.diag(np.linspace(1, 0.5, 40))] * 9)
    momentum, squares = 1 - 0.95**8, 1 - 0.95  # Of eight gradients, and of the last alone.
    expected = -0.003 * momentum / math.sqrt(squares * (1 - 0.95**9))
    assert updates(load("soap-jax"), grads)[8, 0] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("config", "low", "high"),
    [("DefaultSOAPConfig", 0.5, 1), ("DefaultEigenvalueCorrectedShampooConfig", 0, 1e-4)],
)
def test_only_metas_eigh_finds_the_basis_of_a_constant_gradient(config, low, high):
    meta = pytest.importorskip("distributed_shampoo")
    rotation = np.linalg.qr(np.random.default_rng(0).standard_normal((8, 8))).Q
    grad = torch.tensor(rotation * np.geomspace(1, 0.1, 8) @ rotation.T).float()
    param = torch.nn.Parameter(torch.zeros(8, 8))
    unmerged = meta.SingleDeviceDistributedConfig(target_parameter_dimensionality=math.inf)
    optimizer = meta.DistributedShampoo(
        [param], preconditioner_config=getattr(meta, config), distributed_config=unmerged
    )
    for _ in range(1000):
        param.grad = grad.clone()
        optimizer.step()
    basis = optimizer.state[param]["block_0"]["shampoo"].factor_matrices_eigenvectors[0]
    rotated = basis.T @ grad @ grad.T @ basis
    assert low <= (rotated - rotated.diag().diag()).norm() / rotated.norm() < high


@pytest.mark.parametrize(
    ("name", "failures"),
    [
        ("pytorch-optimizer", set()),
        ("torch-muon", set()),
        ("optax-muon", set()),
        ("pytorch-optimizer-soap", set()),
        ("meta", {"trajectory/graft-default-eps", "pairwise/7x4-be2a0c48"}),
        ("google", set()),
    ],
)
def test_a_peer_passes_on_what_it_implements(name, failures):
    report = check_port(peers.open_peer(name))
    if report.verdict == "not run" and not name.startswith(("pytorch", "torch", "optax")):
        pytest.skip(report.message)
    assert {r.id.partition("/")[2] for r in report.results if r.verdict == "failed"} == failures
    assert sum(result.verdict == "passed" for result in report.results) >= 8


def misread(name, change):
    """A peer whose caller passes some options wrongly."""
    port = peers.open_peer(name)
    answer = port.answer
    port.answer = lambda case, profile: answer(
        replace(case, options=case.options | change(case.options)), profile
    )
    return port


def other_momentum(options):
    return {"betas": [0.625, options.get("betas", [0.95])[-1]]}


@pytest.mark.parametrize(
    ("name", "change", "mistake"),
    [
        *(
            (name, change, mistake)
            for name in ("torch-muon", "optax-muon")
            for change, mistake in [
                (lambda _: {"nesterov": False}, "Fixed:nesterov"),
                (lambda _: {"scale": "adamw"}, "Fixed:scale"),
                (other_momentum, "WrongMomentum"),
            ]
        ),
        ("pytorch-optimizer-soap", other_momentum, "WrongMomentum"),
    ],
)
def test_a_peer_with_a_wrong_setting_is_rightly_named(name, change, mistake):
    report = check_port(misread(name, change), patterns=["*/trajectory/*", "*/pairwise/*"])
    assert [found.mistake for found in report.diagnoses] == [mistake]


@pytest.mark.parametrize(
    ("name", "convention", "declaration"),
    [
        ("torch-muon", "norm_eps_clamped", '"norm_eps_clamped": 1e-7'),
        ("optax-muon", "split_bias_correction", '"split_bias_correction": true'),
        ("pytorch-optimizer-soap", "decay_after_step", '"decay_after_step": true'),
    ],
)
def test_an_undeclared_convention_fails_with_the_line_to_add(name, convention, declaration):
    port = peers.open_peer(name)
    claims = port.capabilities()
    rest = {other: value for other, value in claims.conventions.items() if other != convention}
    port.capabilities = lambda: replace(claims, conventions=rest)
    (found,) = check_port(port, patterns=["*/trajectory/*", "*/pairwise/*", "*/faint/*"]).diagnoses
    assert declaration in found.explanation


def test_a_bfloat16_muon_that_claims_float32_is_told_of_its_profile():
    port = peers.open_peer("torch-muon")
    claims = replace(port.capabilities(), profiles=["float32"])
    port.capabilities = lambda: claims
    (found,) = check_port(port, patterns=["*/pairwise/*"]).diagnoses
    assert 'the profile "bfloat16"' in found.explanation


def test_torch_optimizer_fails_on_its_exponent(capsys):
    assert main(["check", "--peer", "torch-optimizer"]) == 1
    assert "exponent" in capsys.readouterr().out


def test_a_missing_peer_is_no_pass(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "distributed_shampoo", None)
    monkeypatch.delitem(sys.modules, "shampoo_ref.conformance.ports.peers.meta", raising=False)
    assert main(["check", "--peer", "meta"]) != 0
    assert "importable" in "".join(capsys.readouterr())
