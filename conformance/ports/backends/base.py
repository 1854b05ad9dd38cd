"""What the backends' ports share. Steps and state go through each adapter's public interface."""

import abc
import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np

from shampoo_ref import Checkpoint, methods
from shampoo_ref.backend import Backend
from shampoo_ref.conformance.drivers import Driver
from shampoo_ref.conformance.model import (
    FEATURES,
    PROFILES,
    RULES,
    STATE_DTYPE,
    TIERS,
    Case,
    Feature,
    Floats,
    Option,
    Outputs,
    Profile,
)
from shampoo_ref.conformance.port import Capabilities, Port
from shampoo_ref.conformance.ports.driving import Run, drive
from shampoo_ref.linalg import factors
from shampoo_ref.linalg.roots import inverse_root

PRIMITIVES = ("gram_update", "inverse_root", "mode_product")
METHODS: dict[str, type[methods.Method]] = {
    method.function_name(): method
    for method in (getattr(methods, name) for name in methods.__all__)
    if method is not methods.Method
}


class BackendPort(Port):
    """The constructor raises `Unavailable` for a device that the backend cannot use."""

    name: ClassVar[str]
    version: ClassVar[str]
    backend: ClassVar[Backend]
    lacks: ClassVar[tuple[Feature, ...]] = ()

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
            protocol=2,
            features=[feature for feature in FEATURES if feature not in self.lacks],
        )

    @abc.abstractmethod
    def find_device(self, name: str | None) -> Any: ...

    @abc.abstractmethod
    def start(
        self,
        method: type[methods.Method],
        params: dict[str, Floats],
        options: dict[str, Any],
        case: Case,
    ) -> Run:
        """The run saves and loads a `Checkpoint`."""

    def scope(self, profile: Profile) -> contextlib.AbstractContextManager[Any]:
        """The context of a whole case."""
        return self.backend.on_device(self.device)

    def tensor(self, array: Floats) -> Any:
        """A parameter or a gradient."""
        return self.backend.move(array, self.device)

    def narrow(self, tensor: Any, dtype: str) -> Any:
        return tensor.astype(dtype)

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
        method, dtype, runs = METHODS[case.algorithm], STATE_DTYPE[profile], []
        solver = self.solver if "solver" in method.declarations() else {}

        def start(params: dict[str, Floats], case: Case) -> Run:
            options = case.options | {"state_dtype": dtype} | solver
            if method is methods.Muon:  # Ours folds a tensor only when it is told to.
                options.setdefault("merge", "first")
            run = self.start(method, params, options, case)
            runs.append(run)
            if case.state:
                ((name, fresh),) = run.save().parameters.items()
                state = {entry: array.numpy(dtype)[None] for entry, array in case.state.items()}
                given = fresh._replace(steps=case.steps_taken, regions=(state,))
                run.load(Checkpoint({name: given}))
            return run

        outputs = drive(case, profile, start)
        if case.tier == "step":
            (saved,) = runs[0].save().parameters.values()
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
        return inverse_root(self.backend, factor, exponent, eps, self.solver.get("solver", "auto"))

    def mode_product(self, tensor: Any, matrix: Any, axis: int) -> Any:
        return factors.mode_product(self.backend, tensor, matrix, axis)

    def tensors(self, arrays: Mapping[str, Floats | None], case: Case) -> dict[str, Any]:
        """In the dtype that the case has for its parameters."""
        found = {name: None if x is None else self.tensor(x) for name, x in arrays.items()}
        if dtype := case.param_dtype:
            return {name: None if x is None else self.narrow(x, dtype) for name, x in found.items()}
        return found

    def watch(self, driver: Driver, case: Case) -> Run:
        """A run whose updates are read off the driver's parameters."""

        def step(
            grads: dict[str, Floats | None], scheduled: dict[str, Option]
        ) -> dict[str, Floats]:
            before = {name: self.numpy(x).astype(np.float64) for name, x in driver.params.items()}
            driver.schedule(scheduled)
            driver.take(self.tensors(grads, case))
            return {
                name: np.asarray(self.numpy(driver.params[name]) - before[name]) for name in before
            }

        return Run(step, driver.checkpoint, driver.restore)
