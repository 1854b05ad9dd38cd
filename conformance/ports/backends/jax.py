"""The JAX adapter as a port. x64 is on for float64 parameters, and otherwise off."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from shampoo_ref.adapters import jax as adapter
from shampoo_ref.adapters.jax.backend import JaxBackend
from shampoo_ref.conformance.drivers import OptaxDriver
from shampoo_ref.conformance.model import PARAM_DTYPE, Case, Floats, Profile
from shampoo_ref.conformance.port import Unavailable
from shampoo_ref.conformance.ports.backends import compiles_as_users_do
from shampoo_ref.conformance.ports.backends.base import BackendPort
from shampoo_ref.conformance.ports.driving import Run
from shampoo_ref.methods import Method

# Each compiled kernel maps memory, and Linux allows a process about 65,000 mappings.
_RUNS_PER_CACHE = 100
_runs = itertools.count(1)


class JaxPort(BackendPort):
    name, version, backend = "jax", jax.__version__, JaxBackend()
    lacks = ("missing_gradients",)  # None is a tree's structure.

    def find_device(self, name: str | None) -> Any:
        platform, _, index = (name or "").partition(":")
        try:
            return jax.devices(platform or None)[int(index or 0)]
        except (RuntimeError, IndexError, ValueError) as error:
            raise Unavailable(f"JAX cannot use the device {name}: {error}") from None

    @contextlib.contextmanager
    def scope(self, profile: Profile) -> Iterator[None]:
        with jax.default_device(self.device), jax.enable_x64(PARAM_DTYPE[profile] == "float64"):
            yield

    def tensor(self, array: Floats) -> Any:
        return jax.device_put(array)

    def call(self, primitive: Callable[..., Any], stacks: dict[str, Any]) -> Any:
        with jax.default_matmul_precision("highest"):
            return jax.jit(primitive)(**stacks)

    def start(
        self, method: type[Method], params: dict[str, Floats], options: dict[str, Any], case: Case
    ) -> Run:
        if next(_runs) % _RUNS_PER_CACHE == 0:
            jax.clear_caches()
        if compiles_as_users_do(case):
            driver = OptaxDriver(_transformation(method, options), self.tensors(params, case))
            driver.compile()  # With the options as constants.
            return self.watch(driver, case)

        def traced(options: dict[str, Any]) -> Any:
            return _transformation(method, options | self._traced(method.create(**options)))

        unscheduled = traced(options)
        run = OptaxDriver(unscheduled, self.tensors(params, case))

        def step(grads: dict[str, Any], scheduled: dict[str, Any]) -> dict[str, Floats]:
            now = traced(options | scheduled) if scheduled else unscheduled
            updates, run.state = now.update(self.tensors(grads, case), run.state, run.params)
            on_host = {name: self.numpy(update) for name, update in updates.items()}
            # Adding on the host saves compiling the sum for every shape.
            run.params = {n: self.tensor(self.numpy(run.params[n]) + x) for n, x in on_host.items()}
            return {name: update.astype(float) for name, update in on_host.items()}

        return Run(step, run.checkpoint, run.restore)

    def _traced(self, method: Method) -> dict[str, Any]:
        """The options that can be arrays, so that cases which differ in them compile once."""
        declarations = method.declarations()
        values = {n: v for n, v in method.values().items() if declarations[n].traceable}
        with jax.enable_x64(True):
            return dict(jax.tree.map(lambda value: self.tensor(np.asarray(value, float)), values))


def _transformation(method: type[Method], options: dict[str, Any]) -> Any:
    spelled = dict(options)
    spelled["learning_rate"] = spelled.pop("lr", method.declarations()["lr"].default)
    if "betas" in spelled:
        spelled["b1"], spelled["b2"] = spelled.pop("betas")
    return getattr(adapter, method.function_name())(**spelled)


PORT = JaxPort
