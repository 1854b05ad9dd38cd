"""The AlgoPerf preset against Meta's Distributed Shampoo. Add `-s` to see the errors."""

import pytest
import torch

import shampoo_ref as sr
from shampoo_ref.adapters.torch import AdamWShampoo

meta = pytest.importorskip(
    "distributed_shampoo",
    reason="Meta's Distributed Shampoo (facebookresearch/optimizers) is not importable",
)

COMMON = {"lr": 1e-3, "betas": (0.9, 0.99), "weight_decay": 0.1}


def metas_optimizer(param):
    return meta.DistributedShampoo(
        [param],
        **COMMON,
        epsilon=1e-8,
        max_preconditioner_dim=1024,
        precondition_frequency=100,
        start_preconditioning_step=100,
        use_bias_correction=True,
        grafting_config=meta.AdamPreconditionerConfig(beta2=0.99, epsilon=1e-8),
        preconditioner_config=meta.RootInvShampooPreconditionerConfig(
            factor_matrix_dtype=torch.float64, inv_factor_matrix_dtype=torch.float64
        ),
    )


@pytest.mark.parametrize(
    "shape",
    [
        pytest.param((40, 50), id="matrix"),
        pytest.param((12, 1, 10), id="merged-to-a-vector"),
        pytest.param((32, 16, 3, 3), id="merged-to-a-matrix"),
        pytest.param((40, 30, 36), id="three-axes"),
        pytest.param((1030, 24), id="blocked"),
        pytest.param((1030, 4, 2, 2), id="merged-and-blocked"),
    ],
)
def test_every_update_of_300_matches(shape):
    generator = torch.Generator().manual_seed(0)
    start = torch.randn(shape, dtype=torch.float64, generator=generator)
    ours, theirs = start.clone().requires_grad_(), start.clone().requires_grad_()
    optimizers = {
        ours: AdamWShampoo([ours], **COMMON, **sr.ALGOPERF),
        theirs: metas_optimizer(theirs),
    }
    errors = []
    for _ in range(300):
        noise = torch.randn(shape, dtype=torch.float64, generator=generator)
        updates = []
        for param, optimizer in optimizers.items():
            before = param.detach().clone()
            param.grad = 0.1 * before + noise  # A noisy quadratic, so differences feed back.
            optimizer.step()
            updates.append(param.detach() - before)
        errors.append(torch.dist(*updates) / updates[1].norm())
    worst = torch.stack(errors).max()
    print(f"{shape}: worst error {worst:.1e}; from step 100 on, {max(errors[99:]):.1e}")
    assert worst <= 1e-5
