"""Any optimizer as a function that takes one step. Parameters start at zero."""

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from shampoo_ref.conformance.drivers import Driver, OptaxDriver, PureDriver, TorchDriver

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
    driver = PureDriver(optimizer, [np.zeros_like(grad) for grad in gradients[0]])
    if saved:
        driver.restore(saved)
    return Runner(_stepping(driver, gradients), lambda: driver.params)


def on_numpy(build: Callable[..., Any], gradients: Gradients) -> Runner:
    params = [np.zeros_like(grad) for grad in gradients[0]]
    driver = Driver(build(params), params)
    return Runner(_stepping(driver, gradients), lambda: [*map(np.copy, params)], driver.optimizer)


def on_cupy(build: Callable[..., Any], gradients: Gradients) -> Runner:
    import cupy

    params = [cupy.zeros(grad.shape, grad.dtype) for grad in gradients[0]]
    driver = Driver(build(params), params)
    on_device = [list(map(cupy.asarray, grads)) for grads in gradients]
    step = _stepping(driver, on_device, cupy.cuda.Device().synchronize)
    return Runner(step, lambda: [x.get() for x in params], driver.optimizer, arrays=lambda: params)


def on_torch(
    build: Callable[..., Any], gradients: Gradients, device: str = "cpu", place: Any = None
) -> Runner:
    """`place` makes a tensor of an array, if it is not to lie whole on `device`."""
    import torch

    place = place or functools.partial(torch.tensor, device=device)
    on_device = [list(map(place, grads)) for grads in gradients]
    params = [torch.nn.Parameter(place(0 * grad)) for grad in gradients[0]]
    optimizer = build(params)
    wait = None if device == "cpu" else torch.cuda.synchronize
    step = _stepping(TorchDriver(optimizer, dict(enumerate(params))), on_device, wait)

    def on_host() -> list[np.ndarray]:
        wholes = (x.full_tensor() if hasattr(x, "full_tensor") else x for x in params)
        return [x.detach().cpu().numpy().copy() for x in wholes]

    return Runner(step, on_host, optimizer, arrays=lambda: params)


def on_jax(transformation: Any, gradients: Gradients, saved: Any = None) -> Runner:
    """Under `jit`, with donated buffers. x64 is on only for float64 gradients."""
    import jax

    is_wide = gradients[0][0].dtype == np.float64
    scope = functools.partial(jax.enable_x64, True) if is_wide else contextlib.nullcontext
    with jax.enable_x64(is_wide):
        on_device = jax.device_put(gradients)
        driver = OptaxDriver(transformation, [0 * grad for grad in on_device[0]])
        if saved:
            driver.restore(saved)
        driver.state = jax.tree.map(jax.numpy.copy, driver.state)  # None may be donated twice.
        driver.compile()
        start = time.perf_counter()
        compiled = driver.compiled.lower(driver.params, driver.state, on_device[0]).compile()
        seconds = time.perf_counter() - start
    take = _stepping(
        driver, on_device, lambda: jax.block_until_ready((driver.params, driver.state))
    )

    def step() -> None:
        with scope():
            take()

    return Runner(
        step,
        lambda: [*map(np.array, driver.params)],
        compile_seconds=seconds,
        arrays=lambda: driver.params,
        scratch_bytes=compiled.memory_analysis().temp_size_in_bytes,
    )


def _stepping(
    driver: Driver, gradients: list[Any], wait: Callable[[], object] | None = None
) -> Callable[[], None]:
    stream = itertools.cycle(gradients)

    def step() -> None:
        driver.take(next(stream))
        if wait:
            wait()

    return step


def next_update(runner: Runner) -> np.ndarray:
    """Take a step, and return how far every entry moved."""
    before = np.concatenate([param.ravel() for param in runner.params()], dtype=np.float64)
    runner.step()
    return np.concatenate([param.ravel() for param in runner.params()]) - before


def distance(update: np.ndarray, exact: np.ndarray) -> float:
    return float(np.linalg.norm(update - exact) / np.linalg.norm(exact))
