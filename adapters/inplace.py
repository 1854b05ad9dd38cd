"""The in-place optimizer that NumPy and CuPy share."""

import os
from collections.abc import Callable
from typing import Any, ClassVar, cast

from shampoo_ref.algorithms.declarations import specialize
from shampoo_ref.algorithms.method import Method
from shampoo_ref.backend import Backend, Tree
from shampoo_ref.runtime import foreign, guards, metrics, reading
from shampoo_ref.runtime.checkpoint import Checkpoint, capture
from shampoo_ref.runtime.fork import Fork, fork
from shampoo_ref.runtime.model import InPlaceModel
from shampoo_ref.runtime.placement import state_devices
from shampoo_ref.runtime.pure import start
from shampoo_ref.runtime.resume import restore
from shampoo_ref.runtime.run_step import take_step
from shampoo_ref.runtime.signals import HeldSignals
from shampoo_ref.runtime.summary import Summary, summarize
from shampoo_ref.runtime.tree import named_leaves


class InPlaceOptimizer[**P]:
    """Updates an array, or nested lists, tuples and dicts of arrays, in place.

    Options read as attributes. Assign to `lr`, `betas` or `weight_decay` to follow a schedule.
    """

    method_class: ClassVar[type[Method]]
    backend: ClassVar[Backend]

    def __init__(self, params: Tree, *args: P.args, **options: P.kwargs) -> None:
        self.method = self.method_class.create(*args, **options)
        self.params = named_leaves(params)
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

    def step(self, grads: Tree) -> None:
        """Take gradients nested like the parameters. Where one is None, nothing moves."""
        params = list(self.params.values())
        gradients = guards.in_order(self.state.slots, named_leaves(grads), "gradients")
        with HeldSignals():
            model = InPlaceModel(self.backend, self.state, params, gradients)
            take_step([self.method], self.state, model)

    def summary(self) -> Summary:
        """Each parameter's blocks, factor sizes and state memory."""
        return summarize([self.method], self.state.slots)

    def checkpoint(self) -> Checkpoint:
        """A copy of the state, which any backend can restore."""
        return capture(self.backend, [self.method], self.state)

    def restore(self, saved: Checkpoint, strict: bool = True) -> Fork | None:
        """Without `strict`, fork a run that had other options, and report what was kept."""
        saved, report = (saved, None) if strict else fork([self.method], self.state.slots, saved)
        self.state = restore(self.backend, [self.method], self.state.slots, self._devices(), saved)
        return report

    def save(self, path: str | os.PathLike[str]) -> None:
        self.checkpoint().save(path)

    def load(self, path: str | os.PathLike[str], strict: bool = True) -> Fork | None:
        return self.restore(Checkpoint.load(path), strict)

    def read(self, name: str, entry: str) -> Any:
        """A copy of an entry of the named parameter's state, in its shape or else by block."""
        device = dict(zip(self.params, self._devices(), strict=True)).get(name)
        return reading.read(self.backend, [self.method], self.state, name, entry, device)

    def metrics(self) -> dict[str, float]:
        """With `log_metrics=True`, a flat dict that describes each parameter's last step."""
        return metrics.read([self.method], self.state.logbook, self.state.slots, self.state.steps)

    def _devices(self) -> list[Any]:
        return state_devices(self.backend, [self.method], self.state.slots, self.params.values())


def optimizer_class[**P](
    method: Callable[P, Method], backend: Backend, module: str
) -> type[InPlaceOptimizer[P]]:
    return specialize(InPlaceOptimizer, cast(type[Method], method), module, backend=backend)
