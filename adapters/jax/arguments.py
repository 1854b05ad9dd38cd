"""A method's options as the arguments of an optax factory."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Protocol, cast

import optax

from shampoo_ref.adapters.jax import groups
from shampoo_ref.adapters.jax.groups import OPTAX_NAMES, Options, Rule
from shampoo_ref.adapters.jax.transformation import Transformation
from shampoo_ref.algorithms.declarations import describe
from shampoo_ref.algorithms.method import Method

_BY_LEAF = """
    mask: Which leaves have weight decay, as in `optax.adamw`. It wins over `per_leaf`.
    per_leaf: Options that differ by leaf: a dict from name patterns to options, or a function
        from a leaf's dotted name and value to its options."""


class Factory[**P](Protocol):
    """`b1` and `b2` exist only where the method has `betas`. `mask` and `per_leaf` always do."""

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


def from_method[**P](method: Callable[P, Method]) -> Factory[P]:
    """A function that takes the method's options, and returns an optax transformation."""
    method_class = cast(type[Method], method)
    signature = signature_of(method_class, {})

    def create(*args: Any, **options: Any) -> Transformation:
        return transformation(method_class, bind(method_class, signature, args, options))

    create.__name__ = create.__qualname__ = method_class.function_name()
    create.__doc__ = (
        describe(method_class, list(inspect.signature(method_class).parameters.values()))
        .replace("    lr: ", "    learning_rate: A schedule, or a number. ")
        .replace("    betas: ", "    b1, b2: ")
        + _BY_LEAF
    )
    vars(create)["__signature__"] = signature
    return create


def bind(
    method_class: type[Method], signature: inspect.Signature, args: Any, options: Mapping[str, Any]
) -> dict[str, Any]:
    groups.refuse_unknown(method_class, options.keys() - signature.parameters.keys())
    bound = signature.bind(*args, **options)
    bound.apply_defaults()
    return {n: v.value if isinstance(v, _Untouched) else v for n, v in bound.arguments.items()}


def transformation(
    method_class: type[Method], given: dict[str, Any], *rules: Rule
) -> Transformation:
    per_leaf, mask = given.pop("per_leaf"), given.pop("mask")
    if per_leaf is not None:
        rules += (groups.by_name(per_leaf),)
    if mask is not None:  # Last, so that it wins.
        rules += (groups.by_mask(mask),)
    return Transformation.create(Options(method_class, given, *rules))


def signature_of(
    method_class: type[Method], defaults: Mapping[str, Any], *more: str
) -> inspect.Signature:
    """The options as optax spells them, with some other `defaults`, and `more` keywords."""
    parameters = []
    for name, parameter in inspect.signature(method_class).parameters.items():
        default = defaults.get(name, parameter.default)
        declaration = method_class.declarations()[name]
        if name == "betas":
            spelled = zip(OPTAX_NAMES[name], default, strict=True)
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
            parameters.append(parameter.replace(default=default))
    keywords = (
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY)
        for name in ("mask", "per_leaf", *more)
    )
    return inspect.Signature([*parameters, *(each.replace(default=None) for each in keywords)])
