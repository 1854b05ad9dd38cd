"""The pure interface: `init` and `step` on the arrays of an Array API library."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal, cast, overload

import array_api_compat

from shampoo_ref.algorithms.declarations import publish
from shampoo_ref.algorithms.method import Method
from shampoo_ref.backend import Array, Backend, Tree
from shampoo_ref.backend.requirements import require_array_api
from shampoo_ref.runtime import capacity, guards, metrics, reading
from shampoo_ref.runtime.checkpoint import Checkpoint, capture
from shampoo_ref.runtime.fork import Fork, fork
from shampoo_ref.runtime.layout import Slot, narrow_name
from shampoo_ref.runtime.model import Model
from shampoo_ref.runtime.placement import state_device, state_devices
from shampoo_ref.runtime.resume import restore
from shampoo_ref.runtime.run_step import take_step
from shampoo_ref.runtime.state import State, restack
from shampoo_ref.runtime.summary import Summary, summarize
from shampoo_ref.runtime.tree import named_leaves, replace_leaves


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """A pure optimizer. Parameters are an array, or nested lists, tuples and dicts of arrays.

    >>> import numpy as np, shampoo_ref as sr
    >>> opt = sr.adamw_shampoo(lr=0.5, betas=(0.0, 0.0))
    >>> params = {"w": np.zeros((2, 2))}
    >>> params, state = opt.step(params, {"w": np.diag([3.0, -0.1])}, opt.init(params))
    >>> params["w"].diagonal().round(6).tolist()
    [-0.5, 0.5]
    """

    method: Method

    def init(self, params: Tree) -> State:
        arrays = named_leaves(params)
        return start(_checked_backend_of(arrays), self.method, arrays, in_place=False)

    def step(self, params: Tree, grads: Tree, state: State) -> tuple[Tree, State]:
        """The next parameters and state. A parameter whose gradient is None stands still."""
        arrays = named_leaves(params)
        backend = _backend_of(arrays)
        old = guards.in_order(state.slots, arrays, "arrays")
        gradients = guards.in_order(state.slots, named_leaves(grads), "gradients")
        pairs = zip(state.slots, old, strict=True)
        if any(slot.narrow != narrow_name(getattr(x, "dtype", None)) for slot, x in pairs):
            in_order = {slot.name: x for slot, x in zip(state.slots, old, strict=True)}
            state = self.restore(self.checkpoint(state, params), in_order)
        state = state.copy()
        model = Model(backend, state, old, gradients)
        take_step([self.method], state, model)
        new = {slot.name: param for slot, param in zip(state.slots, model.params, strict=True)}
        return replace_leaves(params, new), state

    def replace(self, **options: Any) -> "Optimizer":
        """The same optimizer with another lr, betas or weight decay, for the same state."""
        return Optimizer(self.method.updated(options))

    def summary(self, params: Tree) -> Summary:
        """Each parameter's blocks, factor sizes, state memory and flops. It allocates nothing."""
        return summarize([self.method], slots_of(self.method, named_leaves(params)))

    def checkpoint(self, state: State, params: Tree) -> Checkpoint:
        return capture(_backend_of(named_leaves(params)), [self.method], state)

    @overload
    def restore(self, saved: Checkpoint, params: Tree, strict: Literal[True] = True) -> State: ...
    @overload
    def restore(
        self, saved: Checkpoint, params: Tree, strict: Literal[False]
    ) -> tuple[State, Fork]: ...
    def restore(self, saved: Checkpoint, params: Tree, strict: bool = True) -> Any:
        """The state. Without `strict`, it forks another run, and gives the report too."""
        arrays = named_leaves(params)
        backend, slots = _checked_backend_of(arrays), slots_of(self.method, arrays)
        if not strict:
            saved, report = fork([self.method], slots, saved)
            return self.restore(saved, params), report
        devices = state_devices(backend, [self.method], slots, arrays.values())
        return restore(backend, [self.method], slots, devices, saved)

    def read(self, state: State, params: Tree, name: str, entry: str) -> Any:
        """A copy of an entry of the named parameter's state, in its shape or else by block."""
        backend = _backend_of(arrays := named_leaves(params))
        devices = {
            key: state_device(backend, self.method, backend.device(x)) for key, x in arrays.items()
        }
        return reading.read(backend, [self.method], state, name, entry, devices.get(name))

    def metrics(self, state: State) -> dict[str, float]:
        """With `log_metrics=True`, a flat dict that describes each parameter's last step."""
        return metrics.read([self.method], state.logbook, state.slots, state.steps)


def from_method[**P](method: Callable[P, Method]) -> Callable[P, Optimizer]:
    """A function that takes the method's options, and returns a pure optimizer."""
    method_class = cast(type[Method], method)

    def create(*args: P.args, **options: P.kwargs) -> Optimizer:
        return Optimizer(method_class.create(*args, **options))

    publish(create, method_class)
    create.__name__ = create.__qualname__ = method_class.function_name()
    return create


def slots_of(method: Method, arrays: Mapping[str, Array]) -> tuple[Slot, ...]:
    return tuple(Slot.create(name, array, method) for name, array in arrays.items())


def start(backend: Backend, method: Method, arrays: Mapping[str, Array], in_place: bool) -> State:
    """Check the parameters, and allocate their first state."""
    for name, array in arrays.items():
        guards.check_array(backend, array, name)
    state = State(slots_of(method, arrays))
    capacity.check(backend, [method], state.slots, list(arrays.values()), in_place)
    devices = state_devices(backend, [method], state.slots, arrays.values())
    restack(state, backend, [method], dict(enumerate(devices)))
    return state


def _checked_backend_of(arrays: Mapping[str, Array]) -> Backend:
    """For a new state. Each step then has no need to check the library again."""
    backend = _backend_of(arrays)
    require_array_api(backend.xp, next(iter(arrays.values())))
    return backend


def _backend_of(arrays: Mapping[str, Array]) -> Backend:
    if not arrays:
        raise ValueError("there are no parameters to optimize")
    name, first = next(iter(arrays.items()))
    if not array_api_compat.is_array_api_obj(first):
        raise TypeError(f"parameter {name!r} must be a dense array; got {type(first).__name__}")
    return Backend(array_api_compat.array_namespace(first))
