"""A method's options as the arguments of an optax factory."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, cast

import jax
import optax

from shampoo_ref.adapters.jax.transformation import Transformation
from shampoo_ref.algorithms.declarations import describe
from shampoo_ref.algorithms.method import Method

P = ParamSpec("P")

_OPTAX_NAMES = {"lr": ("learning_rate",), "betas": ("b1", "b2")}


class Factory(Protocol[P]):
    """`b1` and `b2` exist only where the method has `betas`."""

    def __call__(
        self,
        learning_rate: optax.ScalarOrSchedule = ...,
        b1: float = ...,
        b2: float = ...,
        *args: P.args,
        **options: P.kwargs,
    ) -> Transformation: ...


@dataclasses.dataclass(frozen=True)
class _Untouched:
    """A default that `optax.inject_hyperparams` leaves alone. It traces every plain number."""

    value: Any

    def __repr__(self) -> str:
        return repr(self.value)


def from_method(method: Callable[P, Method]) -> Factory[P]:
    """A function that takes the method's options, and returns an optax transformation."""
    method_class = cast(type[Method], method)
    signature = _signature(method_class)

    def create(*args: Any, **options: Any) -> Transformation:
        for name in options.keys() - signature.parameters.keys():
            if name in _OPTAX_NAMES and name in method_class.declarations():
                raise TypeError(f"in optax, {name} is spelled {' and '.join(_OPTAX_NAMES[name])}")
            method_class.create(**{name: None})  # It raises, and lists the options.
        bound = signature.bind(*args, **options)
        bound.apply_defaults()
        given = {n: v.value if isinstance(v, _Untouched) else v for n, v in bound.arguments.items()}
        given["lr"] = given.pop("learning_rate")
        if "b1" in given:
            given["betas"] = given.pop("b1"), given.pop("b2")
        return _transformation(method_class, given)

    create.__name__ = create.__qualname__ = method_class.function_name()
    create.__doc__ = (
        describe(method_class, list(inspect.signature(method_class).parameters.values()))
        .replace("    lr: ", "    learning_rate: A schedule, or a number. ")
        .replace("    betas: ", "    b1, b2: ")
    )
    vars(create)["__signature__"] = signature
    return create


def _signature(method_class: type[Method]) -> inspect.Signature:
    parameters = []
    for name, parameter in inspect.signature(method_class).parameters.items():
        default, declaration = parameter.default, method_class.declarations()[name]
        if name == "betas":
            spelled = zip(_OPTAX_NAMES[name], default, strict=True)
            parameters += [
                parameter.replace(name=n, default=d, annotation=float) for n, d in spelled
            ]
        elif name == "lr":
            parameters.append(
                parameter.replace(name="learning_rate", annotation="ScalarOrSchedule")
            )
        elif (declaration.saved or not declaration.traceable) and type(default) in (int, float):
            parameters.append(parameter.replace(default=_Untouched(default)))
        else:
            parameters.append(parameter)
    return inspect.Signature(parameters)


def _transformation(method_class: type[Method], given: dict[str, Any]) -> Transformation:
    """Part the options into the fixed ones, and those that are arrays or schedules."""
    varying, checkable = {}, {}
    for name, value in given.items():
        leaves = jax.tree.leaves(value)
        is_schedule = callable(value) and name in ("lr", "weight_decay")
        if is_schedule or any(isinstance(leaf, jax.Array) for leaf in leaves):
            if not method_class.declarations()[name].traceable:
                raise TypeError(
                    f"{name} shapes the computation, so it cannot be a JAX array. With "
                    f"optax.inject_hyperparams, list it in static_args"
                )
            varying[name] = value
        if not is_schedule and not any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            checkable[name] = value
    method_class.create(**checkable)
    fixed = {name: value for name, value in given.items() if name not in varying}
    return Transformation.create(method_class.create(**fixed), varying)
