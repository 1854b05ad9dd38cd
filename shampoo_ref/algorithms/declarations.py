"""How an option or an entry of the state is declared once, for all that needs to know of it."""

import dataclasses
import difflib
import functools
import importlib
import inspect
import math
import re
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self, cast

from shampoo_ref.backend import Array, Entries

_SPECIALIZED: dict[tuple[str, type], type[Any]] = {}


class Rule(NamedTuple):
    """The values that an option accepts, in words and as a test."""

    allowed: str
    accepts: Callable[[Any], bool]

    def __or__(self, other: "Rule") -> "Rule":
        return Rule(
            f"{self.allowed}, or {other.allowed}",
            lambda value: self.accepts(value) or other.accepts(value),
        )


def number(allowed: str, test: Callable[[float], bool]) -> Rule:
    return Rule(allowed, lambda value: type(value) in (int, float) and test(value))


def one_of(*choices: object) -> Rule:
    return Rule(
        " or ".join(map(repr, choices)),
        lambda value: any(type(value) is type(choice) and value == choice for choice in choices),
    )


def sequence_of(rule: Rule, length: int | None = None) -> Rule:
    return Rule(
        f"a sequence of {length or 'one or more'} values, each {rule.allowed}",
        lambda value: (
            type(value) is tuple
            and len(value) == (length or max(len(value), 1))
            and all(map(rule.accepts, value))
        ),
    )


NONE = one_of(None)
FLAG = one_of(True, False)
COUNT = Rule("an integer >= 1", lambda value: type(value) is int and value >= 1)
POSITIVE = number("a finite number > 0", lambda value: 0 < value < math.inf)
NON_NEGATIVE = number("a finite number >= 0", lambda value: 0 <= value < math.inf)
DECAY = number("a number in [0, 1)", lambda value: 0 <= value < 1)


class Declaration(NamedTuple):
    default: Any
    rule: Rule
    doc: str
    traceable: bool
    saved: bool
    unset: Any = None

    @property
    def recorded_default(self) -> Any:
        return self.unset if self.default is None else self.default

    @property
    def is_fixed(self) -> bool:
        """Whether the option shapes the state, and so cannot change during a run."""
        return self.saved and not self.traceable


def option[T](
    default: T,
    rule: Rule,
    doc: str,
    *,
    traceable: bool = False,
    saved: bool = True,
    unset: Any = None,
) -> T:
    """Declare an option, as the default of a dataclass field.

    A `traceable` option may change between steps, and may be an array under `jit`: a stage must
    not branch on it. A `saved` option is recorded in checkpoints, and must match on loading.
    There, None counts as `unset`: the value that it stands for wherever it is not refused.
    """
    declaration = Declaration(default, rule, doc, traceable, saved, unset)
    return dataclasses.field(default=default, metadata={"option": declaration})


class Entry(NamedTuple):
    """What an entry of the state is. Forks, transposition, metrics and the summary go by this.

    `kind` says how it comes about. An "average" with its `decay`, or a "sum", accumulates the
    quantity that `of` names, and a "derived" entry is what the `roots` stage makes of those. A
    "basis" is derived too, but other entries lie in it, so it is never made anew.

    With an `axis`, it is a factor: a matrix along that axis of the block, or its diagonal. An
    `axis` of "flat" runs along all the block's entries. With none, it is shaped like the block, or
    is one number. `rotated` lists its own axes that run along a basis, and not along the block.
    """

    kind: Literal["average", "sum", "derived", "basis"]
    of: str
    decay: Any = None
    axis: int | Literal["flat"] | None = None
    rotated: tuple[int, ...] = ()

    @property
    def is_factor(self) -> bool:
        return self.axis is not None and self.kind in ("average", "sum")

    def weight(self, steps: int) -> float:
        """What a quantity that is always 1 has added up to, after so many steps."""
        return float(steps if self.kind == "sum" else 1 - self.decay**steps)


# The quantities whose size says how large the gradients are.
GRADIENT, SQUARES, GRAM = "gradient", "squares", "gram"


class Watched(dict[str, Array]):
    """Entries that note in `reads` which of them a stage reads."""

    def __init__(self, entries: Entries, reads: set[str]) -> None:
        super().__init__(dict.items(entries))
        self.reads = reads

    def __getitem__(self, name: str) -> Array:
        self.reads.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Array:
        self.reads.add(name)
        return super().get(name, default)

    def __iter__(self) -> Iterator[str]:
        """With this overridden, `dict(state)` and `{**state}` read every entry."""
        return super().__iter__()

    def items(self) -> Any:
        return dict(self).items()

    def values(self) -> Any:
        return dict(self).values()

    def copy(self) -> "Watched":
        return Watched(self, self.reads)

    def __or__(self, other: Any) -> Any:
        return Watched(dict(dict.items(self)) | other, self.reads)


def without[T](values: Mapping[str, T], *names: str) -> dict[str, T]:
    return {name: value for name, value in values.items() if name not in names}


def as_builtin(value: Any) -> Any:
    """`value` in Python's own types, which every backend promotes in the same way."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    return tuple(map(as_builtin, value)) if is_sequence(value) else value


def is_sequence(value: Any) -> bool:
    """Such as a list, or one of Hydra's."""
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _with_scalars(value: Any) -> Any:
    """An array of one entry stands for that number, whatever its shape, as in Torch's AdamW."""
    if is_sequence(value):
        return tuple(map(_with_scalars, value))
    if hasattr(value, "item") and math.prod(value.shape) == 1:
        return value.item()
    return as_builtin(value)


@dataclasses.dataclass(frozen=True)
class Options:
    """A frozen dataclass whose fields are checked against their declarations."""

    def __post_init__(self) -> None:
        for name in self.declarations():
            object.__setattr__(self, name, self.checked(name, getattr(self, name)))

    @classmethod
    def checked(cls, name: str, value: Any) -> Any:
        rule = cls.declarations()[name].rule
        for convert in (as_builtin, _with_scalars):
            converted = convert(value)
            if rule.accepts(converted):
                return converted
        raise ValueError(f"{name} must be {rule.allowed}; got {as_builtin(value)!r}")

    @classmethod
    @functools.cache
    def declarations(cls) -> dict[str, Declaration]:
        unchecked = Declaration(None, Rule("any value", lambda _: True), "", False, True)
        return {
            field.name: field.metadata.get("option", unchecked)._replace(default=field.default)
            for field in dataclasses.fields(cls)
        }

    @classmethod
    def create(cls, *args: Any, **options: Any) -> Self:
        """The constructor, with a helpful message for an unknown name."""
        known = list(cls.declarations())
        for name in options:
            if name not in known:
                near = difflib.get_close_matches(name, known, n=1)
                hint = f" Did you mean {near[0]!r}?" if near else ""
                raise TypeError(
                    f"{cls.__name__} has no option {name!r}.{hint} It takes: {', '.join(known)}"
                )
        return cls(*args, **options)

    @classmethod
    def function_name(cls) -> str:
        """The class's name in snake case."""
        name = cls.__name__.replace("AdamW", "Adamw").replace("AdaGrad", "Adagrad")
        return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()

    def updated(self, values: Mapping[str, Any]) -> Self:
        """A copy for the same state, so only options that do not shape the state may differ."""
        changed = self.create(**(self.values() | dict(values)))
        declarations, before = self.declarations(), self.settings()
        for name, value in changed.settings().items():
            if value != before[name] and not declarations[name].traceable:
                raise ValueError(
                    f"{name} cannot change from {before[name]!r} to {value!r} once the optimizer "
                    "is built"
                )
        return changed

    def values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.declarations()}

    def fixed_options(self) -> dict[str, Any]:
        declarations = self.declarations()
        return {name: x for name, x in self.values().items() if declarations[name].is_fixed}

    def settings(self) -> dict[str, Any]:
        """The options that a checkpoint records."""
        settings = {}
        for name, declaration in self.declarations().items():
            if declaration.saved:
                value = getattr(self, name)
                settings[name] = declaration.unset if value is None else value
        return settings

    def with_traced(self, values: Mapping[str, Any]) -> Self:
        """A copy in which some traceable options are arrays, which cannot be validated."""
        traced = object.__new__(type(self))
        vars(traced).update(vars(self), **values)
        return traced


def describe(options: type[Options], parameters: Sequence[inspect.Parameter]) -> str:
    """The class's docstring, followed by those of its options that are among `parameters`."""
    declarations = options.declarations()
    paragraphs = []
    for parameter in parameters:
        if parameter.name in declarations:
            declared = declarations[parameter.name]
            text = f"{parameter.name}: {declared.doc} Must be {declared.rule.allowed}."
            paragraphs.append(
                textwrap.fill(text, 92, initial_indent=" " * 4, subsequent_indent=" " * 8)
            )
    return "\n".join([f"{inspect.getdoc(options)}\n\nArgs:", *paragraphs])


def publish(function: Any, options: type[Options], *leading: str) -> None:
    """Show `options` as `function`'s own arguments, after `leading`, to `help()` and editors."""
    parameters = [
        *(inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in leading),
        *inspect.signature(options).parameters.values(),
    ]
    function.__signature__ = inspect.Signature(parameters)
    function.__doc__ = describe(options, parameters)


def specialize[T](base: type[T], options: type[Options], module: str, **attributes: Any) -> type[T]:
    """A subclass of an optimizer class, whose constructor takes `params` and then `options`."""

    if (module, options) in _SPECIALIZED:
        return _SPECIALIZED[module, options]

    def __init__(self: Any, params: Any, *args: Any, **kwargs: Any) -> None:
        cast(Any, base).__init__(self, params, *args, **kwargs)

    def __reduce_ex__(self: Any, protocol: int) -> Any:
        """pickle finds a class by its name, and one that `from_method` made has none."""
        create, args, *rest = cast(Any, base).__reduce_ex__(self, max(protocol, 2))
        if type(self) is made:
            create, args = _blank, (module, options)
        return create, args, *rest

    publish(__init__, options, "self", "params")
    attributes |= {"method_class": options, "__init__": __init__, "__module__": module}
    attributes |= {"__doc__": __init__.__doc__, "__reduce_ex__": __reduce_ex__}
    made = _SPECIALIZED[module, options] = type(options.__name__, (base,), attributes)
    return made


def _blank(module: str, options: type[Options]) -> Any:
    return object.__new__(importlib.import_module(module).from_method(options))
