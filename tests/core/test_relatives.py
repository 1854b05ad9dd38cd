"""SOAP, KL-Shampoo and Muon against closed forms, and against peers that have them."""

import math
from functools import partial

import jax
import numpy as np
import optax
import pytest
import pytorch_optimizer
import torch

import shampoo_ref as sr
from benchmarks import relatives as benchmark
from benchmarks.runners import on_numpy
from shampoo_ref.adapters import numpy as numpy_adapter
from shampoo_ref.adapters.torch import SOAP, KLShampoo, Muon, mixed_groups

LR, BETAS = 0.5, (0.75, 0.875)  # Meta holds its options in float32.


def gradients(shape, steps):
    return np.random.default_rng(0).standard_normal((steps, *shape))


def updates(optimizer_class, grads, prepare=lambda optimizer, param: None, **options):
    """Each step's update, from a Torch optimizer."""
    param = torch.zeros(grads[0].shape, dtype=torch.float64, requires_grad=True)
    optimizer, found = optimizer_class([param], lr=LR, **options), []
    prepare(optimizer, param)
    for grad in grads:
        param.grad = torch.tensor(grad)
        optimizer.step()
        found.append(param.detach().numpy().copy())
        param.detach().zero_()
    return np.array(found)


def assert_close(found, expected, tolerance):
    for one, other in zip(found, expected, strict=True):
        assert np.linalg.norm(one - other) <= tolerance * np.linalg.norm(other)


# Closed forms


@pytest.mark.parametrize("relative", [SOAP, KLShampoo, Muon])
def test_diagonal_is_adamw(relative):
    grads = gradients((4, 3), 5)
    expected = updates(torch.optim.AdamW, grads, betas=BETAS)
    assert_close(updates(relative, grads, betas=BETAS, diagonal=True), expected, 1e-14)


@pytest.mark.parametrize("relative", [SOAP, KLShampoo, Muon])
def test_mixed_groups_give_a_bias_adamws_first_step(relative):
    model = torch.nn.Linear(3, 2)
    optimizer, before = relative(mixed_groups(model, lr=0.25)), model.bias.detach().clone()
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    torch.testing.assert_close(model.bias.detach(), before - 0.25)


@pytest.mark.parametrize("shape", [(8, 5), (3, 12), (12, 3), (7,), (4, 3, 2)])
def test_muon_applies_the_quintic_to_the_singular_values(shape):
    (grad,) = gradients(shape, 1)
    matrix = grad.reshape(len(grad) if grad.ndim > 1 else 1, -1)
    left, values, right = np.linalg.svd(matrix / np.linalg.norm(grad), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    expected = -LR * math.sqrt(max(1, len(matrix) / len(matrix.T))) * (left * values) @ right
    assert_close(updates(Muon, [grad], merge="first"), [expected.reshape(shape)], 1e-12)


@pytest.mark.parametrize("iterations", [5, "exact"])
@pytest.mark.parametrize(("dtype", "power"), [("float64", 1000), ("float32", 100)])
def test_muon_does_not_depend_on_the_scale_above_its_floor(iterations, dtype, power):
    grads, options = gradients((6, 3), 3), {"iterations": iterations, "state_dtype": dtype}
    expected = updates(Muon, grads, **options)
    for scale in (2.0**power, 2.0**-45):
        assert_close(updates(Muon, scale * grads, **options), expected, 50 * np.finfo(dtype).eps)


@pytest.mark.parametrize("rank", [1, 5])
@pytest.mark.parametrize(("scale", "tolerance"), [(1, 1e-5), (1e20, 1e-3)])
def test_soap_follows_the_polar_factor_of_a_constant_gradient(rank, scale, tolerance):
    left, values, right = np.linalg.svd(gradients((8, 5), 1)[0], full_matrices=False)
    grad = scale * (left * values)[:, :rank] @ right[:rank]
    first, *later = updates(SOAP, [grad] * 8, refresh_every=3)
    assert not first.any()
    assert_close(later, [-LR * left[:, :rank] @ right[:rank]] * 7, tolerance)


def test_soap_refuses_a_nan_even_where_its_first_step_ignores_the_gradient():
    with pytest.raises(sr.NonFiniteError):
        updates(SOAP, [np.array([1.0, np.nan])])


def test_soap_does_not_depend_on_a_solvers_choice_in_a_null_space():
    """The long axis's factor is singular on the first refreshes too."""
    grads = gradients((12, 2), 8)
    expected = updates(SOAP, grads, refresh_every=2)
    assert_close(updates(SOAP, grads * (1 + 3e-16), refresh_every=2), expected, 1e-3)


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_kl_shampoos_first_step_on_a_rank_one_gradient(scale):
    (m, n), (theta, beta) = (8, 5), BETAS
    grad = scale * np.outer(gradients((m,), 1), gradients((n,), 1))
    left, right = (beta + (1 - beta) * np.sum(grad**2) / size for size in (n, m))
    expected = -LR * (1 - theta) * grad / math.sqrt(left * right)
    assert_close(updates(KLShampoo, [grad], betas=BETAS), [expected], 1e-3 if scale > 1 else 1e-9)


@pytest.mark.parametrize("relative", [sr.soap, sr.kl_shampoo, sr.muon])
def test_a_long_axis_gets_no_square_matrix(relative):
    embedding = np.broadcast_to(np.float32(0), (50257, 64))
    options = {} if relative is sr.muon else {"max_dim": 4096}
    assert relative(**options).summary(embedding).state_bytes < 2.1 * 8 * embedding.size


# Peers


@pytest.mark.parametrize(
    ("shape", "ours", "theirs"),
    [
        ((6, 6), {}, {}),
        ((6, 5), {"factor_beta": 0.5, "eps": 0.25}, {"shampoo_beta": 0.5, "eps": 0.25}),
        ((4, 3, 3), {}, {}),
        ((5,), {}, {}),
        ((9, 4), {"max_dim": 8}, {"max_precondition_dim": 8}),
    ],
)
def test_soap_matches_pytorch_optimizer(shape, ours, theirs):
    """Its QR runs in float32. No null space here has more than one dimension."""
    grads, theirs = gradients(shape, 12), theirs | {"precondition_frequency": 3, "weight_decay": 0}
    expected = updates(pytorch_optimizer.SOAP, grads, betas=BETAS, **theirs)
    assert_close(updates(SOAP, grads, betas=BETAS, refresh_every=3, **ours), expected, 2e-5)


@pytest.mark.parametrize("shape", [(16, 8), (8, 32)])
@pytest.mark.parametrize(("scale", "spelled"), [("rows", "original"), ("adamw", "match_rms_adamw")])
def test_muon_matches_torch_as_far_as_bfloat16_allows(shape, scale, spelled):
    grads = gradients(shape, 5)
    expected = updates(torch.optim.Muon, grads, momentum=0.95, adjust_lr_fn=spelled)
    assert_close(updates(Muon, grads, scale=scale), expected, 0.06)


@pytest.mark.parametrize("shape", [(6, 5), (3, 12)])
def test_muon_matches_optax(shape):
    grads, expected = gradients(shape, 4), []
    with jax.enable_x64(True):
        peer = optax.contrib.muon(LR, beta=0.95, nesterov=False, eps=0.0)
        state, update = peer.init(0 * grads[0]), jax.jit(peer.update)
        for grad in grads:
            step, state = update(grad, state, 0 * grad)
            expected.append(np.asarray(step))
    assert_close(updates(Muon, grads, nesterov=False, scale="columns"), expected, 1e-12)


@pytest.fixture
def meta():
    return pytest.importorskip("distributed_shampoo")


def metas_updates(meta, grads, config, **options):
    return updates(
        meta.DistributedShampoo,
        grads,
        betas=BETAS,
        use_bias_correction=False,
        distributed_config=meta.SingleDeviceDistributedConfig(target_parameter_dimensionality=2),
        preconditioner_config=config,
        **options,
    )


@pytest.mark.parametrize("iterations", [5, "exact"])
def test_muon_matches_meta(meta, iterations):
    """Its β₃ = θ² is Nesterov's momentum."""
    grads = gradients((9, 4), 5)
    exact, quintic = meta.SVDOrthogonalizationConfig(), meta.NewtonSchulzOrthogonalizationConfig()
    chosen = exact if iterations == "exact" else quintic
    config = meta.SpectralDescentPreconditionerConfig(orthogonalization_config=chosen)
    expected = metas_updates(meta, grads, config, beta3=BETAS[0] ** 2)
    found = updates(Muon, grads, betas=BETAS, iterations=iterations, scale=None)
    assert_close(found, expected, 1e-12)


def test_kl_shampoo_matches_meta(meta):
    """Meta does not divide by n, which for an n×n matrix is to be given G/√n."""
    size, eps = 4, 2.0**-20

    def start_at_identity(optimizer, param):
        factors = optimizer.state[param]["block_0"]["shampoo"]
        for matrix in (*factors.factor_matrices, *factors.inv_factor_matrices):
            matrix.copy_(torch.eye(size))

    config = meta.RootInvKLShampooPreconditionerConfig(
        factor_matrix_dtype=torch.float64,
        inv_factor_matrix_dtype=torch.float64,
        inverse_exponent_override={2: 0.5},
        use_symmetric_packing=False,
    )
    grads, root = gradients((size, size), 8), math.sqrt(size)
    expected = metas_updates(meta, grads / root, config, epsilon=eps, prepare=start_at_identity)
    assert_close(updates(KLShampoo, grads, betas=BETAS, eps=eps), root * expected, 1e-12)


def test_the_benchmark_refuses_a_peer_that_computes_something_else():
    ours, peer = benchmark.ours("SOAP", "float64"), benchmark.peers("SOAP", "float64")
    benchmark.verify("SOAP", {"NumPy": ours["NumPy"]} | peer, "float64")
    other = {
        "NumPy": ours["NumPy"],
        "other": benchmark.Contender(partial(on_numpy, numpy_adapter.Shampoo)),
    }
    with pytest.raises(SystemExit, match="other's SOAP differs from ours"):
        benchmark.verify("SOAP", other, "float64")
