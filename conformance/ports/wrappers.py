"""Make a port of any Python optimizer, for the trajectory tier."""

import abc
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec
import numpy as np

from shampoo_ref.conformance.model import PARAM_DTYPE, Case, Floats, Outputs, Profile
from shampoo_ref.conformance.port import Capabilities, Port


class _Wrapper(Port):
    """`claims` are the fields of `Capabilities`. `function` may raise `NotCovered`."""

    def __init__(self, function: Callable[..., Any], **claims: Any) -> None:
        self.function = function
        name = getattr(function, "__name__", "port")
        self._claims = msgspec.convert({"name": name} | claims, Capabilities)
        if self._claims.tiers != ["trajectory"]:
            raise ValueError("a wrapper has only the trajectory tier: subclass Port for the others")

    @abc.abstractmethod
    def train(self, param: Floats, gradients: list[Floats], case: Case) -> Iterable[Any]:
        """The parameter after each step."""

    def capabilities(self) -> Capabilities:
        return self._claims

    def answer(self, case: Case, profile: Profile) -> Outputs:
        dtype = PARAM_DTYPE[profile]
        gradients = [gradient.numpy(dtype) for gradient in case.gradients]
        before, outputs = case.start(dtype).astype(np.float64), []
        for param in self.train(case.start(dtype), gradients, case):
            after = np.array(param, dtype=np.float64)
            # A wrong shape is passed on for the runner to name; subtraction would broadcast it.
            outputs.append({"update": after - before if after.shape == before.shape else after})
            before = after
        return outputs


class NumPyPort(_Wrapper):
    """Wraps `train(param, gradients, case)`, which yields the parameter after each step."""

    def train(self, param: Floats, gradients: list[Floats], case: Case) -> Iterator[Any]:
        yield from self.function(param, gradients, case)


class TorchPort(_Wrapper):
    """Wraps `build(params, case)`, which returns a `torch.optim.Optimizer`."""

    def train(self, param: Floats, gradients: list[Floats], case: Case) -> Iterator[Any]:
        import torch

        tensor = torch.nn.Parameter(torch.from_numpy(param))
        optimizer = self.function([tensor], case)
        for gradient in gradients:
            tensor.grad = torch.from_numpy(gradient)
            optimizer.step()
            yield tensor.detach().numpy()


class OptaxPort(_Wrapper):
    """Wraps `build(case)`, which returns an `optax.GradientTransformation`. It runs under `jit`."""

    def train(self, param: Floats, gradients: list[Floats], case: Case) -> list[Any]:
        import jax
        import optax

        with jax.enable_x64(param.dtype == np.float64):
            transformation, params = self.function(case), [jax.numpy.asarray(param)]
            state, update = transformation.init(params), jax.jit(transformation.update)
            history = []
            for gradient in gradients:
                updates, state = update([gradient], state, params)
                params = optax.apply_updates(params, updates)
                history.append(np.asarray(params[0]))
            return history
