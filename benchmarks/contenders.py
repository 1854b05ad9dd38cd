"""Ours and the peers at equal settings, each brought to just before the same refresh.

Meta's runs AdamW-style Shampoo, against our core, NumPy and Torch. Google's has no momentum before
preconditioning, so it runs classic Shampoo, against JAX.
"""

import contextlib
import dataclasses
import functools
import importlib.util
import io
import logging
import math
import types
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import optax
import torch

import shampoo_ref as sr
from benchmarks import runners
from benchmarks.runners import Gradients, Runner
from benchmarks.workloads import Workload
from shampoo_ref.adapters import jax as our_jax
from shampoo_ref.adapters import numpy as our_numpy
from shampoo_ref.adapters import torch as our_torch
from shampoo_ref.recipe.settings import RECOMMENDED
from shampoo_ref.runtime.fork import fork
from shampoo_ref.runtime.pure import slots_of

# Meta's holds lr in float32. ε is large enough that float32 state can agree with float64.
LR, EPS = 2.0**-6, 1e-5
DTYPES = ("float32", "float64")
PEERS = {"Meta": "distributed_shampoo", "Google": "precondition"}


def is_importable(peer: str) -> bool:
    return importlib.util.find_spec(PEERS[peer]) is not None


@dataclasses.dataclass
class Cell:
    workload: Workload
    every: int

    @functools.cached_property
    def gradients(self) -> Gradients:
        return self.workload.gradients()

    @property
    def warm_up(self) -> int:
        """The next step refreshes, and square blocks have well-conditioned factors by then."""
        return self.every * math.ceil(4 / self.every) - 1

    def options(self, dtype: str) -> dict[str, Any]:
        shape = {"block_size": self.workload.block_size, "refresh_every": self.every}
        return shape | {"eps": EPS, "state_dtype": dtype}

    def warmed(self, runner: Runner) -> Runner:
        for _ in range(self.warm_up):
            runner.step()
        return runner

    def ours(self, algorithm: str) -> tuple[np.ndarray, dict[str, Callable[[], Runner]]]:
        """The exact next update, and a way to start each of our contenders just before it."""
        # Each would refresh on every start-up step, so they share one start that never does.
        never = self.options("float64") | {"graft": "sgd", "start_step": 10**9}
        build = functools.partial(getattr(our_torch, algorithm), **never)
        warm = self.warmed(runners.on_torch(build, self.gradients)).optimizer.checkpoint()
        interfaces = ["JAX"] if algorithm == "Shampoo" else ["core", "NumPy", "Torch"]
        starts = {
            f"{interface} {dtype}": functools.partial(
                self._start, algorithm, interface, dtype, warm
            )
            for interface in interfaces
            for dtype in DTYPES
        }
        exact = self._start(algorithm, "Torch", "float64", warm, solver="eigh")
        return runners.next_update(exact), starts

    def _start(
        self, algorithm: str, interface: str, dtype: str, warm: sr.Checkpoint, **more: Any
    ) -> Runner:
        options = self.options(dtype) | more
        method = getattr(sr.methods, algorithm)(LR, **options)
        slots = slots_of(method, {str(at): x for at, x in enumerate(self.gradients[0])})
        saved, turn = fork([method], slots, warm)[0], self.warm_up % len(self.gradients)
        gradients = self.gradients[turn:] + self.gradients[:turn]
        if interface == "core":
            return runners.on_core(sr.Optimizer(method), gradients, saved)
        if interface == "JAX":
            return runners.on_jax(our_jax.shampoo(LR, **options), gradients, saved)
        if interface == "NumPy":
            adapter, start = our_numpy, runners.on_numpy
        else:
            adapter, start = our_torch, runners.on_torch
        runner = start(functools.partial(getattr(adapter, algorithm), lr=LR, **options), gradients)
        runner.optimizer.restore(saved)
        return runner

    def meta(self) -> dict[str, Callable[[], Runner]]:
        """With stored roots, its default, and with stored eigendecompositions."""

        def start(form: str, dtype: str) -> Runner:
            build = functools.partial(meta_optimizer, self, form, dtype)
            return self.warmed(runners.on_torch(build, self.gradients))

        return {
            f"Meta {dtype} {form}": functools.partial(start, form, dtype)
            for dtype in DTYPES
            for form in ("roots", "eigenvectors")
        }

    def google(self) -> dict[str, Callable[[], Runner]]:
        """Its state is always float32."""

        def start(form: str) -> Runner:
            with (
                contextlib.redirect_stdout(io.StringIO()),
                warnings.catch_warnings(action="ignore"),
            ):
                return self.warmed(runners.on_jax(_google(self, form), self.gradients))

        # tearfree deadlocks on a small CPU once a parameter has several blocks.
        # It also refuses an axis of length 1.
        fits = all(1 < n <= self.workload.block_size for x in self.workload.shapes for n in x)
        forms = ["eigh", "newton", *["tearfree"] * fits]
        return {f"Google float32 {form}": functools.partial(start, form) for form in forms}


def meta_optimizer(
    cell: Cell,
    form: str,
    dtype: str,
    params: Any,
    distributed: Any = None,
    exponent: float | None = None,
    **more: Any,
) -> Any:
    import distributed_shampoo as meta

    logging.getLogger(meta.__name__).setLevel(logging.ERROR)  # It lists the defaults it fills in.
    kind = getattr(torch, dtype)
    shared = {
        "factor_matrix_dtype": kind,
        "inverse_exponent_override": {2: exponent} if exponent else {},
    }
    if form == "roots":
        config = meta.RootInvShampooPreconditionerConfig(**shared, inv_factor_matrix_dtype=kind)
    else:
        config = meta.EigendecomposedShampooPreconditionerConfig(
            **shared, factor_matrix_eigenvectors_dtype=kind, factor_matrix_eigenvalues_dtype=kind
        )
    return meta.DistributedShampoo(
        params,
        lr=LR,
        epsilon=EPS,
        max_preconditioner_dim=cell.workload.block_size,
        precondition_frequency=cell.every,
        preconditioner_config=config,
        distributed_config=(distributed or meta.SingleDeviceDistributedConfig)(
            target_parameter_dimensionality=math.inf
        ),
        **{"betas": (0.95, 0.95), "use_bias_correction": False} | more,
    )


def _google(cell: Cell, form: str) -> optax.GradientTransformation:
    from precondition import distributed_shampoo as google
    from precondition.tearfree import shampoo as tearfree

    if form == "tearfree":
        peer = tearfree.apply(tearfree.Options(cell.workload.block_size, cell.every, 1, 1.0))
    else:
        peer = google.distributed_shampoo(
            LR,
            cell.workload.block_size,
            beta1=0.0,
            beta2=1.0,
            nesterov=False,
            matrix_epsilon=EPS / 2,
            relative_matrix_epsilon=False,
            start_preconditioning_step=0,
            preconditioning_compute_steps=cell.every,
            best_effort_shape_interpretation=False,
            graft_type=google.GraftingType.NONE,
            generate_training_metrics=False,
            inverse_failure_threshold=math.inf,
            eigh=form == "eigh",
        )

    def init(params: Any) -> Any:  # It counts from 0. From 1, it refreshes when we do.
        state = peer.init(params)
        return state._replace(count=state.count + 1)

    shifted = optax.GradientTransformation(init, peer.update)
    return optax.chain(shifted, optax.scale(-LR)) if form == "tearfree" else shifted


class RecommendedCell(Cell):
    """`recommended`, and Meta's with the same groups, blocks, exponent, graft and refreshes.

    Meta's has no relative ridge, gain or Nesterov step, so it is checked against ours without
    them. Torch's fused AdamW, its quickest choice, takes its other parameters.
    """

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload, RECOMMENDED["refresh_every"])

    def recommended(self, params: list[torch.Tensor], **options: Any) -> Any:
        model = self.workload.model()
        for (name, _), param in zip(list(model.named_parameters()), params, strict=True):
            owner, _, own = name.rpartition(".")
            setattr(model.get_submodule(owner), own, param)
        return our_torch.recommended(model, LR, eps=EPS, **options)

    def started(self, build: Callable[..., Any]) -> Runner:
        return self.warmed(runners.on_torch(build, self.gradients))

    def exact_for_peer(self) -> np.ndarray:
        plain = {
            "relative_ridge": 0.0,
            "graft_gain": 1.0,
            "nesterov": False,
            "start_step": self.every,
        }

        def build(params: list[torch.Tensor]) -> Any:
            optimizer = self.recommended(params, **plain)
            for group in optimizer.param_groups:
                group["graft_gain"] = 1.0
            return optimizer

        return runners.next_update(self.started(build))

    def ours(self, algorithm: str) -> tuple[np.ndarray, dict[str, Callable[[], Runner]]]:
        def start(dtype: str, **more: Any) -> Runner:
            options = {"state_dtype": dtype, "start_step": self.every} | more
            return self.started(functools.partial(self.recommended, **options))

        exact = runners.next_update(start("float64", solver="eigh"))
        return exact, {f"Torch {dtype}": functools.partial(start, dtype) for dtype in DTYPES}

    def meta(self) -> dict[str, Callable[[], Runner]]:
        def build(form: str, dtype: str, params: list[torch.Tensor]) -> Any:
            import distributed_shampoo as meta

            groups, betas = self.recommended(params).param_groups, RECOMMENDED["betas"]
            others = [x for group in groups if group["diagonal"] for x in group["params"]]
            folded = {x: x.detach().flatten(1) for x in params if all(x is not y for y in others)}
            matrices = [
                {
                    "params": [folded[x] for x in g["params"]],
                    "max_preconditioner_dim": g["block_size"],
                }
                for g in groups
                if not g["diagonal"]
            ]
            more = {"betas": betas, "use_bias_correction": True}
            more["grafting_config"] = meta.AdamPreconditionerConfig(beta2=betas[1], epsilon=1e-8)
            shampoo = meta_optimizer(self, form, dtype, matrices, exponent=0.5, **more)
            adamw = torch.optim.AdamW(others, LR, betas, weight_decay=0.0, fused=True)

            def step() -> None:
                for param, matrix in folded.items():
                    matrix.grad = param.grad.flatten(1)
                shampoo.step()
                adamw.step()

            return types.SimpleNamespace(step=step)

        return {
            f"Meta {dtype} {form}": functools.partial(
                self.started, functools.partial(build, form, dtype)
            )
            for dtype in DTYPES
            for form in ("roots", "eigenvectors")
        }
