"""What the backends' ports share. Steps and state go through each adapter's public interface."""

import abc
import contextlib
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np

from shampoo_ref import Checkpoint, methods
from shampoo_ref.backend import Backend
from shampoo_ref.conformance.model import (
    PARAM_DTYPE,
    PROFILES,
    RULES,
    STATE_DTYPE,
    TIERS,
    Case,
    Floats,
    Outputs,
    Profile,
)
from shampoo_ref.conformance.port import Capabilities, Port
from shampoo_ref.linalg import factors, solver_choice

PRIMITIVES = ("gram_update", "inverse_root", "mode_product")
METHODS: dict[str, type[methods.Method]] = {
    method.function_name(): method
    for method in (getattr(methods, name) for name in methods.__all__)
    if method is not methods.Method
}


class Run(NamedTuple):
    """An optimizer at work on one parameter. `step` takes a gradient, and returns the update."""

    step: Callable[[Floats], Floats]
    checkpoint: Callable[[], Checkpoint]
    restore: Callable[[Checkpoint], None]


class BackendPort(Port):
    """The constructor raises `Unavailable` for a device that the backend cannot use."""

    name: ClassVar[str]
    version: ClassVar[str]
    backend: ClassVar[Backend]

    def __init__(self, device: str | None = None, solver: str | None = None) -> None:
        self.device = self.find_device(device)
        self.solver = {"solver": solver} if solver else {}
        self._claims = Capabilities(
            name=" ".join(filter(None, [self.name, device, solver])),
            version=self.version,
            algorithms=dict.fromkeys([*PRIMITIVES, *METHODS]),
            tiers=list(TIERS),
            profiles=list(PROFILES),
            rules=list(RULES),
        )

    @abc.abstractmethod
    def find_device(self, name: str | None) -> Any: ...

    @abc.abstractmethod
    def start(
        self, method: type[methods.Method], param: Floats, options: dict[str, Any]
    ) -> Run: ...

    def scope(self, profile: Profile) -> contextlib.AbstractContextManager[Any]:
        """The context of a whole case."""
        return self.backend.on_device(self.device)

    def tensor(self, array: Floats) -> Any:
        """A parameter or a gradient."""
        return self.backend.move(array, self.device)

    def numpy(self, tensor: Any) -> Floats:
        return np.asarray(self.backend.to_numpy(tensor))

    def capabilities(self) -> Capabilities:
        return self._claims

    def answer(self, case: Case, profile: Profile) -> Outputs:
        with self.scope(profile):
            if case.tier == "primitive":
                return [{"result": self._primitive(case, STATE_DTYPE[profile])}]
            return self._train(case, profile)

    def _train(self, case: Case, profile: Profile) -> Outputs:
        method, dtype = METHODS[case.algorithm], PARAM_DTYPE[profile]
        options = {**case.options, "state_dtype": STATE_DTYPE[profile]}
        if "solver" in method.declarations():
            options |= self.solver
        run = self.start(method, case.start(dtype), options)
        if case.state:
            ((name, fresh),) = run.checkpoint().parameters.items()
            state = {entry: a.numpy(STATE_DTYPE[profile])[None] for entry, a in case.state.items()}
            given = fresh._replace(steps=case.steps_taken, regions=(state,))
            run.restore(Checkpoint({name: given}))
        outputs = [{"update": run.step(gradient.numpy(dtype))} for gradient in case.gradients]
        if case.tier == "step":
            (saved,) = run.checkpoint().parameters.values()
            outputs[0] |= {entry: blocks[0] for entry, blocks in saved.regions[0].items()}
        return outputs

    def _primitive(self, case: Case, dtype: str) -> Floats:
        stacks = {
            name: self.backend.move(array.numpy(dtype)[None], self.device)
            for name, array in case.operands.items()
        }
        function = functools.partial(getattr(self, case.algorithm), **case.options)
        return np.asarray(self.backend.to_numpy(self.call(function, stacks)))[0, ...]

    def call(self, primitive: Callable[..., Any], stacks: dict[str, Any]) -> Any:
        """Run a primitive as a step would."""
        with self.backend.scope():
            return primitive(**stacks)

    def gram_update(self, factor: Any, gradient: Any, axis: int, keep: float, weight: float) -> Any:
        return factors.accumulate_gram(self.backend, factor, keep, gradient, weight, axis)

    def inverse_root(self, factor: Any, exponent: float, eps: float) -> Any:
        return solver_choice.inverse_root(self.backend, factor, exponent, eps, **self.solver)

    def mode_product(self, tensor: Any, matrix: Any, axis: int) -> Any:
        return factors.mode_product(self.backend, tensor, matrix, axis)

    def watch(self, param: Any, move: Callable[[Any], Any]) -> Callable[[Floats], Floats]:
        """A `Run.step`, from a function that takes a gradient and changes `param` in place."""

        def step(gradient: Floats) -> Floats:
            before = self.numpy(param).astype(np.float64)
            move(self.tensor(gradient))
            return np.asarray(self.numpy(param) - before)

        return step
