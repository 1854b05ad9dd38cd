"""Any optimizer as a function that takes one step. Parameters start at zero."""

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Gradients = list[list[np.ndarray]]  # Sets of them, which a runner cycles through.


class Runner(NamedTuple):
    """`step` returns only when the device has finished. `params` copies them to the host.

    `arrays` gives the parameters where they lie. `scratch_bytes` is known only to a compiler.
    """

    step: Callable[[], object]
    params: Callable[[], list[np.ndarray]]
    optimizer: Any = None
    compile_seconds: float = 0.0
    arrays: Callable[[], list[Any]] = list
    scratch_bytes: float = math.nan


def on_core(optimizer: Any, gradients: Gradients, saved: Any = None) -> Runner:
    params, stream = [np.zeros_like(grad) for grad in gradients[0]], itertools.cycle(gradients)
    held = [params, optimizer.restore(saved, params) if saved else optimizer.init(params)]

    def step() -> None:
        held[:] = optimizer.step(held[0], next(stream), held[1])

    return Runner(step, lambda: held[0])


def on_numpy(build: Callable[..., Any], gradients: Gradients) -> Runner:
    params, stream = [np.zeros_like(grad) for grad in gradients[0]], itertools.cycle(gradients)
    optimizer = build(params)
    return Runner(lambda: optimizer.step(next(stream)), lambda: [*map(np.copy, params)], optimizer)


def on_cupy(build: Callable[..., Any], gradients: Gradients) -> Runner:
    import cupy

    stream = itertools.cycle([list(map(cupy.asarray, grads)) for grads in gradients])
    params = [cupy.zeros(grad.shape, grad.dtype) for grad in gradients[0]]
    optimizer = build(params)

    def step() -> None:
        optimizer.step(next(stream))
        cupy.cuda.Device().synchronize()

    return Runner(step, lambda: [param.get() for param in params], optimizer, arrays=lambda: params)


def on_torch(
    build: Callable[..., Any], gradients: Gradients, device: str = "cpu", place: Any = None
) -> Runner:
    """`place` makes a tensor of an array, if it is not to lie whole on `device`."""
    import torch

    place = place or functools.partial(torch.tensor, device=device)
    stream = itertools.cycle([list(map(place, grads)) for grads in gradients])
    params = [torch.nn.Parameter(place(0 * grad)) for grad in gradients[0]]
    optimizer = build(params)

    def step() -> None:
        for param, grad in zip(params, next(stream), strict=True):
            param.grad = grad
        optimizer.step()
        if device != "cpu":
            torch.cuda.synchronize()

    def on_host() -> list[np.ndarray]:
        wholes = (x.full_tensor() if hasattr(x, "full_tensor") else x for x in params)
        return [x.detach().cpu().numpy().copy() for x in wholes]

    return Runner(step, on_host, optimizer, arrays=lambda: params)


def on_jax(transformation: Any, gradients: Gradients, saved: Any = None) -> Runner:
    """Under `jit`, with donated buffers. x64 is on only for float64 gradients."""
    import jax
    import optax

    def take(params: Any, state: Any, grads: Any) -> Any:
        updates, state = transformation.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    with jax.enable_x64(wide := gradients[0][0].dtype == np.float64):
        on_device = jax.device_put(gradients)
        params = [0 * grad for grad in on_device[0]]
        state = transformation.restore(saved, params) if saved else transformation.init(params)
        held = [params, jax.tree.map(jax.numpy.copy, state)]  # No buffer may be donated twice.
        jitted, start = jax.jit(take, donate_argnums=(0, 1)), time.perf_counter()
        compiled = jitted.lower(*held, on_device[0]).compile()
        seconds = time.perf_counter() - start
    stream = itertools.cycle(on_device)
    scope = functools.partial(jax.enable_x64, True) if wide else contextlib.nullcontext

    def step() -> None:
        with scope():
            held[:] = jax.block_until_ready(jitted(*held, next(stream)))

    return Runner(
        step,
        lambda: [*map(np.array, held[0])],
        compile_seconds=seconds,
        arrays=lambda: held[0],
        scratch_bytes=compiled.memory_analysis().temp_size_in_bytes,
    )


def next_update(runner: Runner) -> np.ndarray:
    """Take a step, and return how far every entry moved."""
    before = np.concatenate([param.ravel() for param in runner.params()], dtype=np.float64)
    runner.step()
    return np.concatenate([param.ravel() for param in runner.params()]) - before


def distance(update: np.ndarray, exact: np.ndarray) -> float:
    return float(np.linalg.norm(update - exact) / np.linalg.norm(exact))
