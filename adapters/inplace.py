"""The in-place optimizer that NumPy and CuPy share."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, cast

from shampoo_ref.algorithms.declarations import specialize
from shampoo_ref.algorithms.method import Method
from shampoo_ref.backend import Backend, Tree
from shampoo_ref.runtime import foreign, guards
from shampoo_ref.runtime.model import InPlaceModel
from shampoo_ref.runtime.pure import named_leaves, nested_extras, start
from shampoo_ref.runtime.run import Run, Stateful
from shampoo_ref.runtime.signals import HeldSignals, StepLock
from shampoo_ref.runtime.state import State, state_devices
from shampoo_ref.runtime.step import take_step


class InPlaceOptimizer[**P](Stateful):
    """Updates an array, or nested lists, tuples and dicts of arrays, in place.

    Options read as attributes. Assign to `lr`, `betas` or `weight_decay` to follow a schedule.
    """

    method_class: ClassVar[type[Method]]
    backend: ClassVar[Backend]

    def __init__(self, params: Tree, *args: P.args, **options: P.kwargs) -> None:
        self.method = self.method_class.create(*args, **options)
        self.params, self._lock = named_leaves(params), StepLock()
        if not self.params:
            raise ValueError("there are no parameters to optimize")
        self.state = start(self.backend, self.method, self.params, in_place=True)
        for name, param in self.params.items():
            guards.check_writable(self.backend, param, name)

    def __getattr__(self, name: str) -> Any:
        if name not in self.method_class.declarations():
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return getattr(self.method, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.method_class.declarations():
            name, value = "method", self.method.updated({name: value})
        elif "method_class" in vars(type(self)):  # A subclass may have attributes of its own.
            foreign.refuse_ignored(self.method_class, {name: value})
            foreign.refuse_typos(self.method_class, [name])
        super().__setattr__(name, value)

    @property
    def skipped_steps(self) -> int:
        return self.state.skipped_steps

    def step(self, grads: Tree, extras: Mapping[str, Any] | None = None) -> None:
        """Take gradients nested like the parameters. Where one is None, nothing moves.

        `extras` has the further inputs that a variant asks for.
        """
        with HeldSignals() as signals, self._lock:
            method, state, params = self.method, self.state, list(self.params.values())
            gradients = guards.in_order(state.slots, named_leaves(grads), "gradients")
            more = nested_extras(method, state, extras)
            model = InPlaceModel(self.backend, state, params, gradients, more)
            take_step([method], state, model, signals)

    @contextlib.contextmanager
    def _run(self, call: str) -> Iterator[Run]:
        with self._lock:
            methods, slots = [self.method], self.state.slots
            devices = state_devices(self.backend, methods, slots, self.params.values())
            yield Run(self.backend, methods, self.state, devices)

    def _replace_state(self, state: State) -> None:
        self.state.require_idle()
        self.state = state


def optimizer_class[**P](
    method: Callable[P, Method], backend: Backend, module: str
) -> type[InPlaceOptimizer[P]]:
    return specialize(InPlaceOptimizer, cast(type[Method], method), module, backend=backend)
