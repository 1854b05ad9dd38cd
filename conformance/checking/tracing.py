"""Run a method's stages on one backend, and record what each of them returns."""

import dataclasses
import importlib.util
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import array_api_strict
import numpy as np

from shampoo_ref.adapters.numpy import NumPyBackend
from shampoo_ref.algorithms.method import Method, Step
from shampoo_ref.backend import Array, Backend, Entries, Shape
from shampoo_ref.runtime.run import take_logs
from shampoo_ref.runtime.stages import StageError, Trace, advance, initialize

_BLOCKS = 2

# The trace of each step, as NumPy arrays.
History = list[Trace]


class Inputs(NamedTuple):
    """One stack of parameters, and a stack of gradients for each step."""

    param: Array
    grads: Array

    @classmethod
    def seeded(cls, shape: Shape, steps: int) -> Self:
        arrays = np.random.default_rng(0).standard_normal((steps + 1, _BLOCKS, *shape))
        return cls(arrays[0], arrays[1:])

    @property
    def shape(self) -> Shape:
        return tuple(self.param.shape[1:])

    def as_float32(self) -> "Inputs":
        return Inputs(self.param.astype(np.float32), self.grads.astype(np.float32))

    def first_block(self) -> "Inputs":
        return Inputs(self.param[:1], self.grads[:, :1])

    def nudged(self, size: float, seed: int) -> "Inputs":
        noise = np.random.default_rng(seed).standard_normal(self.grads.shape)
        return Inputs(self.param, self.grads * (1 + size * noise))


Runner = Callable[[Method, Inputs], History]


def runners(
    names: Sequence[str] | None,
) -> tuple[dict[str, Runner], dict[str, str]]:
    """The named backends, or else those that are installed, and why the others are left out."""
    known: dict[str, Runner] = {
        "strict": _on_strict,
        "torch": _on_torch,
        "jax": _on_jax,
        "cupy": _on_cupy,
    }
    if names is not None:
        if not names or not set(names) <= known.keys():
            raise ValueError(f"backends must be a list of some of {list(known)}; got {names!r}")
        return {name: known[name] for name in names}, {}
    absent = [name for name in ("torch", "jax", "cupy") if not importlib.util.find_spec(name)]
    present = {name: run for name, run in known.items() if name not in absent}
    return present, dict.fromkeys(absent, "not installed")


def on_numpy(method: Method, inputs: Inputs) -> History:
    """The arrays are read-only, so a stage that writes into one fails."""
    backend = NumPyBackend()
    return _record("numpy", backend, "cpu", method, inputs, _advance_read_only)


def _on_strict(method: Method, inputs: Inputs) -> History:
    """It has only the standard's functions. Its second device catches a missing `device=`."""
    device = array_api_strict.Device("device1")
    name = "array-api-strict, which has only what the Array API has"
    return _record(name, _StrictBackend(array_api_strict), device, method, inputs, _advance)


def _on_torch(method: Method, inputs: Inputs) -> History:
    import torch

    from shampoo_ref.adapters.torch.backend import TorchBackend

    return _record("torch", TorchBackend(), torch.device("cpu"), method, inputs, _advance)


def _on_cupy(method: Method, inputs: Inputs) -> History:
    import cupy

    from shampoo_ref.adapters.cupy import Shampoo

    return _record("cupy", Shampoo.backend, cupy.cuda.Device(), method, inputs, _advance)


def _on_jax(method: Method, inputs: Inputs) -> History:
    """Under `jit`, where the step count and every traceable option are arrays."""
    import jax

    from shampoo_ref.adapters.jax.backend import JaxBackend, precision

    backend, declarations = JaxBackend(), method.declarations()
    traced = {
        name: value for name, value in method.values().items() if declarations[name].traceable
    }

    @jax.jit
    def compiled(
        values: Any, k: Array, grad: Array, param: Array, extras: Entries, state: Entries
    ) -> Any:
        step = Step(backend, _BLOCKS, inputs.shape, grad.dtype, None, k, grad, param, extras)
        step.identities = partial(_identities, step)
        return _advance(method.with_traced(values), step, state)

    def call(_: Method, step: Step, state: Entries) -> Any:
        return compiled(traced, np.int32(step.k), step.grad, step.param, step.extras, state)

    with precision("float64"):
        return _record("jax, under jit", backend, None, method, inputs, call)


class _StrictBackend(Backend):
    def to_numpy(self, array: Array) -> Array:
        return super().to_numpy(array.to_device(array_api_strict.Device("CPU_DEVICE")))


def _advance(method: Method, step: Step, state: Entries) -> tuple[Array, Entries, Trace]:
    trace: Trace = {}
    update, state = advance(method, step, state, trace)
    take_logs(state)
    is_stack = partial(_is_real_stack, step)
    stacks = {stage: dict(filter(is_stack, entries.items())) for stage, entries in trace.items()}
    return update, state, stacks


def _is_real_stack(step: Step, entry: tuple[str, Any]) -> bool:
    _, value = entry
    return getattr(value, "shape", ())[:1] == (step.blocks,) and value.dtype == step.dtype


def _advance_read_only(method: Method, step: Step, state: Entries) -> tuple[Array, Entries, Trace]:
    for array in (step.grad, step.param, *step.extras.values(), *state.values()):
        if array is not None:
            array.flags.writeable = False
    return _advance(method, step, state)


def _record(
    name: str,
    backend: Backend,
    device: Any,
    method: Method,
    inputs: Inputs,
    call: Callable[[Method, Step, Entries], tuple[Array, Entries, Trace]],
) -> History:
    param, run = backend.move(inputs.param, device), []
    start = Step(backend, len(inputs.param), inputs.shape, param.dtype, device)
    try:
        with backend.scope():
            state = initialize(method, start)
            for k, grad in enumerate(inputs.grads, start=1):
                given = param if method.needs_params else None
                step = dataclasses.replace(start, k=k, grad=backend.move(grad, device), param=given)
                step.identities = partial(_identities, step)
                step.extras = _extras(method, step, grad)
                update, state, trace = call(method, step, state)
                param = param + update
                run.append({stage: _to_numpy(backend, of) for stage, of in trace.items()})
    except StageError as error:
        error.args = (f"on {name}, {error}",)
        raise
    return run


def _extras(method: Method, step: Step, grad: Array) -> Entries:
    """Positive ones, as losses and curvatures are. A block's arrays are its own."""
    made = {"number": np.asarray(1 + 1 / step.k, grad.dtype), "array": 0.5 + grad**2}
    return {
        name: step.backend.move(made[kind], step.device) for name, kind in method.extras.items()
    }


def _identities(step: Step) -> Array:
    return step.backend.move(np.arange(2 * step.blocks, dtype=np.int32).reshape(-1, 2), step.device)


def _to_numpy(backend: Backend, entries: Entries) -> Entries:
    return {name: backend.to_numpy(array) for name, array in entries.items()}
