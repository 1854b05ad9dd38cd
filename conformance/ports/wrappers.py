"""Make a port of any Python optimizer, for the trajectory tier."""

import copy
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from shampoo_ref.conformance.model import (
    DEFAULT_FEATURES,
    PARAM_DTYPE,
    Case,
    Floats,
    Option,
    Outputs,
    Profile,
)
from shampoo_ref.conformance.port import Capabilities, NotCovered, Port
from shampoo_ref.conformance.ports.driving import Run, drive


class _Wrapper(Port):
    """`claims` are the fields of `Capabilities`. `function` may raise `NotCovered`."""

    def __init__(self, function: Callable[..., Any], **claims: Any) -> None:
        self.function = function
        name = getattr(function, "__name__", "port")
        self._claims = msgspec.convert({"name": name} | claims, Capabilities)
        if self._claims.tiers != ["trajectory"]:
            raise ValueError("a wrapper has only the trajectory tier: subclass Port for the others")

    def capabilities(self) -> Capabilities:
        return self._claims


class NumPyPort(_Wrapper):
    """Wraps `train(param, gradients, case)`, which yields the parameter after each step."""

    def __init__(self, function: Callable[..., Any], **claims: Any) -> None:
        super().__init__(function, **claims)
        if self._claims.protocol != 1:
            raise ValueError("`train` takes one parameter: subclass Port for protocol 2")

    def answer(self, case: Case, profile: Profile) -> Outputs:
        dtype = PARAM_DTYPE[profile]
        gradients = [gradient.numpy(dtype) for gradient in case.gradients]
        moved = _watch({"update": case.start(dtype)})
        return [moved({"update": x}) for x in self.function(case.start(dtype), gradients, case)]


class TorchPort(_Wrapper):
    """Wraps `build(params, case)`, which returns a `torch.optim.Optimizer`.

    In protocol 2, a schedule writes into its groups, as Torch's own schedulers do. It
    resumes through `state_dict` and `load_state_dict`.
    """

    def answer(self, case: Case, profile: Profile) -> Outputs:
        return drive(case, profile, self._start)

    def _start(self, params: dict[str, Floats], case: Case) -> Run:
        import torch

        def tensor(array: Floats) -> torch.Tensor:
            found = torch.from_numpy(array)
            return found.to(getattr(torch, case.param_dtype)) if case.param_dtype else found

        moved = _watch(params)
        tensors = {name: torch.nn.Parameter(tensor(x)) for name, x in params.items()}
        optimizer = self.function(list(tensors.values()), case)

        def step(
            grads: dict[str, Floats | None], scheduled: dict[str, Option]
        ) -> dict[str, Floats]:
            for group in optimizer.param_groups:
                group.update(_in_torch(scheduled, group))
            for name, grad in grads.items():
                tensors[name].grad = None if grad is None else tensor(grad)
            optimizer.step()
            return moved({name: x.detach().double().numpy() for name, x in tensors.items()})

        def save() -> Any:
            return copy.deepcopy(optimizer.state_dict())

        return Run(step, save, lambda saved: optimizer.load_state_dict(saved))


class OptaxPort(_Wrapper):
    """Wraps `build(case)`, which returns an `optax.GradientTransformation`. It runs under `jit`.

    In protocol 2, a schedule builds it anew for each step, as `optax.inject_hyperparams` does.
    It resumes as Orbax and Flax do: the state's arrays are put into the structure of a new one.
    """

    def __init__(self, function: Callable[..., Any], **claims: Any) -> None:
        features = [feature for feature in DEFAULT_FEATURES if feature != "missing_gradients"]
        super().__init__(function, **{"features": features} | claims)

    def answer(self, case: Case, profile: Profile) -> Outputs:
        import jax

        with jax.enable_x64(PARAM_DTYPE[profile] == "float64"):
            return drive(case, profile, self._start)

    def _start(self, given: dict[str, Floats], case: Case) -> Run:
        import jax
        import optax

        def tensors(arrays: dict[str, Any]) -> list[jax.Array]:
            return [jax.numpy.asarray(x, case.param_dtype) for x in arrays.values()]

        moved, params = _watch(given), tensors(given)
        transformation = self.function(case)
        state, unscheduled = transformation.init(params), jax.jit(transformation.update)

        def step(
            grads: dict[str, Floats | None], scheduled: dict[str, Option]
        ) -> dict[str, Floats]:
            nonlocal params, state
            now = msgspec.structs.replace(case, options=case.options | scheduled)
            update = jax.jit(self.function(now).update) if scheduled else unscheduled
            updates, state = update(tensors(grads), state, params)
            params = optax.apply_updates(params, updates)
            return moved(dict(zip(given, params, strict=True)))

        def load(arrays: list[Any]) -> None:
            nonlocal state
            state = jax.tree.unflatten(jax.tree.structure(state), arrays)

        return Run(step, lambda: jax.device_get(jax.tree.leaves(state)), load)


def _in_torch(scheduled: dict[str, Any], group: dict[str, Any]) -> dict[str, Any]:
    """An optimizer with one decay rate calls it momentum."""
    spelled = dict(scheduled)
    if betas := spelled.pop("betas", None):
        spelled |= {"betas": tuple(betas)} if "betas" in group else {"momentum": betas[0]}
    if unknown := spelled.keys() - group.keys():
        raise NotCovered(f"a schedule for {min(unknown)}, which is not in its groups")
    return spelled


def _watch(start: dict[str, Any]) -> Callable[[dict[str, Any]], dict[str, Floats]]:
    """A function from the parameters to how far they have moved since it last saw them."""
    seen = {name: np.array(param, np.float64) for name, param in start.items()}

    def moved(params: dict[str, Any]) -> dict[str, Floats]:
        before = dict(seen)
        seen.update({name: np.array(param, np.float64) for name, param in params.items()})
        # A wrong shape is passed on for the runner to name; subtraction would broadcast it.
        return {n: x - before[n] if x.shape == before[n].shape else x for n, x in seen.items()}

    return moved
