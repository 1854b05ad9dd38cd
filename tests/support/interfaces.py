"""Every public interface behind one small class, which takes and gives dicts of NumPy arrays."""

import importlib
import inspect

import numpy as np

import shampoo_ref as sr
from shampoo_ref.conformance.drivers import Driver, OptaxDriver, PureDriver, TorchDriver

ALGORITHMS = [name for name in sr.methods.__all__ if name != "Method"]


def function_name(algorithm):
    return getattr(sr.methods, algorithm).function_name()


def method_of(algorithm):
    """`algorithm` is a built-in's name, or a variant's class."""
    return getattr(sr.methods, algorithm) if isinstance(algorithm, str) else algorithm


def supported(algorithm, **options):
    """Those of the options that the algorithm has."""
    known = inspect.signature(method_of(algorithm)).parameters
    return {name: value for name, value in options.items() if name in known}


def draw(shapes, steps=1, seed=0, dtype=np.float64):
    """`steps` dicts of seeded arrays."""
    rng = np.random.default_rng(seed)
    return [
        {name: np.asarray(rng.standard_normal(shape), dtype) for name, shape in shapes.items()}
        for _ in range(steps)
    ]


def contents(checkpoint):
    return {
        name: (saved.steps, list(saved.regions)) for name, saved in checkpoint.parameters.items()
    }


def relative_error(found, expected):
    scale = np.abs(expected).max(initial=0) or 1
    return np.linalg.norm((found - expected) / scale) / (np.linalg.norm(expected / scale) or 1)


class Interface:
    """Mixed into a driver, it builds the optimizer, and converts arrays from and to NumPy's."""

    raises = True  # Or else it skips a step that is not finite.

    def __init__(self, algorithm, params, **options):
        params = self.convert(params)
        super().__init__(self.build(method_of(algorithm), params, options), params)

    def convert(self, arrays):
        return {name: None if x is None else self.array(x) for name, x in arrays.items()}

    def step(self, *gradients):
        for grads in gradients:
            self.take(self.convert(grads))
        return self

    def values(self):
        return {name: self.numpy(param) for name, param in self.params.items()}

    def snapshot(self):
        return self.values(), contents(self.checkpoint())

    def numpy(self, array):
        return np.array(array)

    def read(self, name, entry):
        found = self.read_raw(name, entry)
        return list(map(self.numpy, found)) if isinstance(found, list) else self.numpy(found)

    def read_raw(self, name, entry):
        return super().read(name, entry)

    def metrics(self):
        return self.optimizer.metrics()


class Core(Interface, PureDriver):
    """The pure core, held to the standard, on a device from which nothing can be copied."""

    def array(self, values):
        import array_api_strict as xp

        return xp.asarray(values, device=xp.Device("device1"), copy=True)

    def numpy(self, array):
        import array_api_strict as xp

        return np.array(np.from_dlpack(array.to_device(xp.Device("CPU_DEVICE"))))

    def build(self, method, params, options):
        return sr.from_method(method)(**options)

    def metrics(self):
        return self.optimizer.metrics(self.state)


class NumPy(Interface, Driver):
    module = "numpy"

    def array(self, values):
        return importlib.import_module(self.module).array(values)

    def build(self, method, params, options):
        adapter = importlib.import_module(f"shampoo_ref.adapters.{self.module}")
        return adapter.from_method(method)(params, **options)


class CuPy(NumPy):
    module = "cupy"

    def numpy(self, array):
        return array.get()


class Torch(Interface, TorchDriver):
    device = "cpu"

    def array(self, values):
        import torch

        return torch.tensor(values, device=self.device)

    def numpy(self, array):
        return array.detach().cpu().numpy().copy()

    def build(self, method, params, options):
        from shampoo_ref.adapters import torch as adapter

        named = [(name, param.requires_grad_()) for name, param in params.items()]
        return adapter.from_method(method)(named, **options)


class TorchCuda(Torch):
    device = "cuda"


class Jax(Interface, OptaxDriver):
    """Eager. x64 is on only if the parameters are float64."""

    def __init__(self, algorithm, params, **options):
        self.x64 = any(param.dtype == np.float64 for param in params.values())
        with self.scope():
            super().__init__(algorithm, params, **options)

    def scope(self):
        import jax

        return jax.enable_x64(self.x64)

    def array(self, values):
        import jax.numpy as jnp

        with self.scope():
            return jnp.array(values)

    def build(self, method, params, options):
        from shampoo_ref.adapters import jax as adapter

        options = {"learning_rate" if name == "lr" else name: x for name, x in options.items()}
        options |= zip(("b1", "b2", "b3"), options.pop("betas", ()), strict=False)
        return adapter.from_method(method)(**options)

    def take(self, grads, **extras):
        with self.scope():
            super().take(grads, **extras)

    def restore(self, saved):
        with self.scope():
            super().restore(saved)

    def fork(self, saved):
        with self.scope():
            return super().fork(saved)

    def read_raw(self, name, entry):
        import jax

        with self.scope():
            return jax.jit(lambda x: self.optimizer.read(x, self.params, name, entry))(self.state)

    def metrics(self):
        import jax

        with self.scope():
            found = jax.jit(self.optimizer.metrics)(self.state, self.params)
        return {key: float(value) for key, value in found.items() if not np.isnan(value)}


class JaxJit(Jax):
    raises = False

    def __init__(self, algorithm, params, **options):
        super().__init__(algorithm, params, **options)
        self.compile()


BY_DEVICE = {"cpu": [Core, NumPy, Torch, Jax], "cuda": [CuPy, TorchCuda, Jax]}
