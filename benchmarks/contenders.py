"""Ours and the peers at equal settings, each brought to just before the same refresh.

Meta's runs AdamW-style Shampoo, against our core, NumPy, Torch and CuPy. Google's has no momentum
before preconditioning, so it runs classic Shampoo, against our JAX adapter.
"""

import contextlib
import dataclasses
import functools
import importlib.util
import io
import logging
import math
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
from shampoo_ref.runtime.checkpoint import recorded_options

# Meta's holds lr in float32. ε is large enough that float32 state can agree with float64.
LR, EPS = 2.0**-6, 1e-4
DTYPES = ("float32", "float64")
PEERS = {"Meta": "distributed_shampoo", "Google": "precondition"}


def is_importable(peer: str) -> bool:
    return importlib.util.find_spec(PEERS[peer]) is not None


@dataclasses.dataclass
class Cell:
    workload: Workload
    every: int
    device: str = "cpu"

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
        warm = self.warmed(
            runners.on_torch(build, self.gradients, self.device)
        ).optimizer.checkpoint()
        interfaces = ["JAX"] if algorithm == "Shampoo" else self._eager_interfaces()
        starts = {
            f"{interface} {dtype}": functools.partial(
                self._start, algorithm, interface, dtype, warm
            )
            for interface in interfaces
            for dtype in DTYPES
        }
        exact = self._start(algorithm, "Torch", "float64", warm, solver="eigh")
        return runners.next_update(exact), starts

    def _eager_interfaces(self) -> list[str]:
        return ["core", "NumPy", "Torch"] if self.device == "cpu" else ["CuPy", "Torch"]

    def _start(
        self, algorithm: str, interface: str, dtype: str, warm: sr.Checkpoint, **more: Any
    ) -> Runner:
        options = self.options(dtype) | more
        method = getattr(sr.methods, algorithm)(LR, **options)
        saved, turn = _for_method(warm, method), self.warm_up % len(self.gradients)
        gradients = self.gradients[turn:] + self.gradients[:turn]
        if interface == "core":
            return runners.on_core(sr.Optimizer(method), gradients, saved)
        if interface == "JAX":
            return runners.on_jax(our_jax.shampoo(LR, **options), gradients, saved)
        if interface == "NumPy":
            adapter, start = our_numpy, runners.on_numpy
        elif interface == "CuPy":
            adapter, start = importlib.import_module("shampoo_ref.adapters.cupy"), runners.on_cupy
        else:
            adapter, start = our_torch, functools.partial(runners.on_torch, device=self.device)
        runner = start(functools.partial(getattr(adapter, algorithm), lr=LR, **options), gradients)
        runner.optimizer.restore(saved)
        return runner

    def meta(self) -> dict[str, Callable[[], Runner]]:
        """With stored roots, its default, and with stored eigendecompositions."""

        def start(form: str, dtype: str) -> Runner:
            build = functools.partial(meta_optimizer, self, form, dtype)
            return self.warmed(runners.on_torch(build, self.gradients, self.device))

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
        unblocked = max(map(max, self.workload.shapes)) <= self.workload.block_size
        forms = ["eigh", "newton", *["tearfree"] * unblocked]
        return {f"Google float32 {form}": functools.partial(start, form) for form in forms}


def meta_optimizer(cell: Cell, form: str, dtype: str, params: Any, distributed: Any = None) -> Any:
    import distributed_shampoo as meta

    logging.getLogger(meta.__name__).setLevel(logging.ERROR)  # It lists the defaults it fills in.
    kind = getattr(torch, dtype)
    if form == "roots":
        config = meta.RootInvShampooPreconditionerConfig(
            factor_matrix_dtype=kind, inv_factor_matrix_dtype=kind
        )
    else:
        config = meta.EigendecomposedShampooPreconditionerConfig(
            factor_matrix_dtype=kind,
            factor_matrix_eigenvectors_dtype=kind,
            factor_matrix_eigenvalues_dtype=kind,
        )
    return meta.DistributedShampoo(
        params,
        lr=LR,
        betas=(0.95, 0.95),
        epsilon=EPS,
        use_bias_correction=False,
        max_preconditioner_dim=cell.workload.block_size,
        precondition_frequency=cell.every,
        preconditioner_config=config,
        distributed_config=(distributed or meta.SingleDeviceDistributedConfig)(
            target_parameter_dimensionality=math.inf
        ),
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


def _for_method(warm: sr.Checkpoint, method: sr.methods.Method) -> sr.Checkpoint:
    """The same momentum and factors. The next step overwrites the roots and the cap."""

    def convert(entries: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        if method.keeps_roots:
            entries = entries | {"refresh_norm": np.zeros(len(entries["factor0"]))}
        return {
            name: array.astype(method.state_dtype, copy=False)
            for name, array in entries.items()
            if method.keeps_roots or not name.startswith("root")
        }

    options = recorded_options(method)
    return sr.Checkpoint(
        {
            name: saved._replace(options=options, regions=tuple(map(convert, saved.regions)))
            for name, saved in warm.parameters.items()
        }
    )
