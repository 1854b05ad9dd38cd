"""The pure interface: `init` and `step` on the arrays of an Array API library."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, cast, overload

import array_api_compat
import numpy as np

from shampoo_ref.algorithms.declarations import publish
from shampoo_ref.algorithms.method import Method
from shampoo_ref.backend import Array, Backend, Tree, require_array_api
from shampoo_ref.runtime import guards
from shampoo_ref.runtime.checkpoint import Checkpoint
from shampoo_ref.runtime.fork import Fork
from shampoo_ref.runtime.layout import Slot, narrow_name
from shampoo_ref.runtime.model import Extras, Model
from shampoo_ref.runtime.run import Run, Summary, summarize
from shampoo_ref.runtime.screen import check_capacity
from shampoo_ref.runtime.state import State, restack, state_devices
from shampoo_ref.runtime.step import take_step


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

    def step(
        self, params: Tree, grads: Tree, state: State, extras: Mapping[str, Any] | None = None
    ) -> tuple[Tree, State]:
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
        model = Model(backend, state, old, gradients, nested_extras(self.method, state, extras))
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
        return Run(_backend_of(named_leaves(params)), [self.method], state).checkpoint()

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
        devices = state_devices(backend, [self.method], slots, arrays.values())
        state, report = Run(backend, [self.method], State(slots), devices).restored(saved, strict)
        return state if strict else (state, report)

    def read(self, state: State, params: Tree, name: str, entry: str) -> Any:
        """A copy of an entry of the named parameter's state, in its shape or else by block."""
        arrays = named_leaves(params)
        backend, in_order = _backend_of(arrays), guards.in_order(state.slots, arrays, "arrays")
        devices = state_devices(backend, [self.method], state.slots, in_order)
        return Run(backend, [self.method], state, devices).read(name, entry)

    def metrics(self, state: State) -> dict[str, float]:
        """With `log_metrics=True`, a flat dict that describes each parameter's last step."""
        return Run(Backend(np), [self.method], state).metrics()


def from_method[**P](method: Callable[P, Method]) -> Callable[P, Optimizer]:
    """A function that takes the method's options, and returns a pure optimizer."""
    method_class = cast(type[Method], method)

    def create(*args: P.args, **options: P.kwargs) -> Optimizer:
        return Optimizer(method_class.create(*args, **options))

    publish(create, method_class)
    create.__name__ = create.__qualname__ = method_class.function_name()
    return create


def nested_extras(method: Method, state: State, given: Mapping[str, Any] | None) -> Extras:
    """Where each array is nested like the parameters."""
    return Extras.read(
        method, given, lambda tree: guards.in_order(state.slots, named_leaves(tree), "extras")
    )


def slots_of(method: Method, arrays: Mapping[str, Array]) -> tuple[Slot, ...]:
    return tuple(Slot.create(name, array, method) for name, array in arrays.items())


def start(backend: Backend, method: Method, arrays: Mapping[str, Array], in_place: bool) -> State:
    """Check the parameters, and allocate their first state."""
    for name, array in arrays.items():
        guards.check_array(backend, array, name)
    state = State(slots_of(method, arrays))
    check_capacity(backend, [method], state.slots, list(arrays.values()), in_place)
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


# Nested lists, tuples and dicts of arrays.

_LONE_ARRAY = "0"


def named_leaves(tree: Tree) -> dict[str, Any]:
    """The leaves by their dotted paths, such as "layers.0.weight". None is a leaf."""
    leaves: dict[str, Any] = {}
    for name, leaf in _walk(tree, ""):
        if name in leaves:
            raise ValueError(f"two parameters are both named {name!r}")
        leaves[name] = leaf
    return leaves


def replace_leaves(tree: Tree, leaves: Mapping[str, Any], path: str = "") -> Tree:
    """A tree shaped like `tree`, of the `leaves` with the same names."""
    if isinstance(tree, Mapping):
        return {key: replace_leaves(tree[key], leaves, f"{path}{key}.") for key in tree}
    if not isinstance(tree, list | tuple):
        return leaves[path[:-1] or _LONE_ARRAY]
    children = [replace_leaves(child, leaves, f"{path}{key}.") for key, child in _children(tree)]
    return getattr(tree, "_make", type(tree))(children)


def _children(tree: Tree) -> Iterator[tuple[Any, Tree]]:
    if isinstance(tree, Mapping):
        return iter(tree.items())
    return zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True)


def _walk(tree: Tree, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(tree, list | tuple | Mapping):
        for key, child in _children(tree):
            yield from _walk(child, f"{path}{key}.")
    else:
        yield path[:-1] or _LONE_ARRAY, tree
