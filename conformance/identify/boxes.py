"""An optimizer as a black box: parameters and gradients go in, and parameters come out."""

import abc
import contextlib
import dataclasses
import functools
import inspect
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from shampoo_ref.conformance.model import (
    ALL_PROFILES,
    Array,
    Case,
    Floats,
    Option,
    Outputs,
    Profile,
)
from shampoo_ref.conformance.port import Capabilities, NotCovered, Port, PortError, PortStopped
from shampoo_ref.conformance.ports.backends.base import METHODS
from shampoo_ref.conformance.ports.plain import Shape

# The runs that an optimizer is put through, and what is seen of them.

FLOAT32_EPSILON = 2.0**-23
# With gradients this large, every ε drops out of the step.
LOUD = 2.0**10


@dataclasses.dataclass(frozen=True, eq=False)
class Probe:
    """A parameter that is zero, as its gradients are, outside a few indices on each axis.

    `start` and `grads` hold the entries at those indices, so a model of a large shape stays small.
    The run begins with `quiet` zero gradients, which are not looked at.
    """

    shape: Shape
    support: tuple[Floats, ...]
    start: Floats
    grads: Floats
    quiet: int = 0

    @classmethod
    def corner(cls, shape: Shape, grads: Floats, start: Any = 0, quiet: int = 0) -> Self:
        support = [np.arange(length) for length in grads.shape[1:]]
        return cls.scattered(shape, support, grads, start, quiet)

    @classmethod
    def scattered(
        cls, shape: Shape, support: Sequence[Floats], grads: Floats, start: Any = 0, quiet: int = 0
    ) -> Self:
        start = np.broadcast_to(start, grads.shape[1:])
        return cls(shape, tuple(support), _single(start), _single(grads), quiet)

    @property
    def steps(self) -> int:
        return self.quiet + len(self.grads)

    @functools.cached_property
    def index(self) -> tuple[Floats, ...]:
        return np.ix_(*self.support)

    def whole(self, entries: Floats) -> Floats:
        """A new float32 array of the parameter's shape."""
        array = np.zeros(self.shape, np.float32)
        array[self.index] = entries
        return array

    def gradients(self) -> Iterator[Floats]:
        for _ in range(self.quiet):
            yield np.zeros(self.shape, np.float32)
        yield from map(self.whole, self.grads)

    def first(self, count: int) -> Self:
        """With only so many of the gradients that are looked at."""
        return dataclasses.replace(self, grads=self.grads[:count])


@dataclasses.dataclass(frozen=True, eq=False)
class Observation:
    """The parameter before each step of a probe, and its update. Each row is flat.

    `epsilon` is that of the parameter's dtype. `schedule` has each step's own options, in which
    `lr` is a multiple of the description's, and None takes an option away.
    """

    probe: Probe
    before: Floats
    updates: Floats
    epsilon: float = FLOAT32_EPSILON
    schedule: Sequence[dict[str, Any]] = ()

    def first(self, count: int) -> Self:
        return dataclasses.replace(
            self,
            probe=self.probe.first(count),
            before=self.before[:count],
            updates=self.updates[:count],
        )


def mixed(random: np.random.Generator, steps: int, shape: Shape, swing: float = 0.5) -> Floats:
    """Dense gradients of varying size, each well-conditioned, with stronger and weaker slices."""
    grads = random.standard_normal((steps, *shape))
    if len(shape) == 2:
        left, values, right = np.linalg.svd(grads, full_matrices=False)
        # Distinct singular values leave a solver no choice of basis.
        spectrum = np.linspace(1, 0.4, values.shape[1]) * math.sqrt(max(shape))
        grads = left * spectrum @ right
    for axis, length in enumerate(shape, 1):
        strengths = random.permutation(np.geomspace(1, 0.4, length))
        grads = grads * strengths.reshape(length, *[1] * (len(shape) - axis))
    sizes = np.exp(swing * random.standard_normal(steps))
    return np.asarray(grads * sizes.reshape(steps, *[1] * len(shape)))


def diagonal(random: np.random.Generator, steps: int, strengths: Sequence[float]) -> Floats:
    """Diagonal gradients, which any solver decomposes exactly, however weak an entry is."""
    signs = random.choice([-1.0, 1.0], (steps, len(strengths)), p=[0.25, 0.75])
    entries = signs * strengths * random.uniform(0.9, 1.1, signs.shape)
    entries *= np.exp(0.4 * random.standard_normal((steps, 1)))
    return np.asarray(entries[:, :, None] * np.eye(len(strengths)))


def single_entry(random: np.random.Generator, steps: int) -> Floats:
    """Gradients of one entry, on which no layout and no basis has an effect."""
    signs = random.choice([-1.0, 1.0], steps, p=[0.3, 0.7])
    return np.asarray(signs * np.exp(0.8 * random.standard_normal(steps))).reshape(-1, 1, 1)


def shape_text(shape: Shape) -> str:
    return "×".join(map(str, shape))


def _single(array: Floats) -> Floats:
    """The nearest numbers that float32 holds."""
    return np.asarray(array, np.float32).astype(float)


# A probe that is set to take longer than this is given up, and the reach is then smaller.
PATIENCE_SECONDS = 60
# A port's reply holds each entry of each update, and may be at most 16 MiB long.
_PORT_ENTRIES = 2_500_000
ALWAYS_GIVEN: dict[str, dict[str, Option]] = {
    "adamw_shampoo": {"betas": [0.95, 0.95], "eps": 1e-12},
    "kl_shampoo": {"betas": [0.95, 0.95], "eps": 1e-12},
    "shampoo": {"eps": 1e-12},
    "soap": {"betas": [0.95, 0.95], "eps": 1e-8},
    "muon": {"betas": [0.95, 0.95]},
    "full_matrix_adagrad": {"delta": 0.0},
}


class Unanswered(Exception):
    """The optimizer gave no answer to a probe."""


class TooCostly(Unanswered):
    """The probe is too slow or too large to put to this optimizer."""


class Box(abc.ABC):
    # Whether a run can be left early, so that only the steps that are read cost time.
    is_lazy = True

    @abc.abstractmethod
    def train(self, param: Floats, gradients: Iterable[Floats]) -> Iterable[Any]:
        """From a fresh optimizer, the parameter after each step."""

    def run(self, probe: Probe) -> Iterator[Floats]:
        """The supported entries of the parameter, at the start and after each step that counts."""
        began, taken = 0.0, 0
        if not probe.quiet:
            yield probe.start
        try:
            for param in self.train(probe.whole(probe.start), probe.gradients()):
                taken += 1
                if np.shape(param) != probe.shape:
                    raise Unanswered(f"it returned the shape {np.shape(param)}")
                if taken >= probe.quiet:
                    yield np.asarray(param)[probe.index].astype(float)
                began = began or time.monotonic()  # The first step may compile.
                share = (time.monotonic() - began) / PATIENCE_SECONDS
                if self.is_lazy and share > max(0.05, taken / probe.steps):
                    raise TooCostly(f"{probe.steps} steps take over {PATIENCE_SECONDS} s")
        except (Unanswered, PortStopped):
            raise
        except Exception as error:  # It is other people's code, and may raise anything.
            raise Unanswered(f"{type(error).__name__}: {error}") from error
        if taken != probe.steps:
            raise Unanswered(f"it returned {taken} parameters for {probe.steps} gradients")

    def observe(self, probe: Probe) -> Observation:
        params = np.array(list(self.run(probe))).reshape(len(probe.grads) + 1, -1)
        with np.errstate(all="ignore"):
            return Observation(probe, params[:-1], np.diff(params, axis=0))


class FunctionBox(Box):
    def __init__(self, train: Callable[..., Iterable[Any]]) -> None:
        self._train = train

    def train(self, param: Floats, gradients: Iterable[Floats]) -> Iterable[Any]:
        return self._train(param, gradients)


class TorchBox(Box):
    def __init__(self, build: Callable[..., Any]) -> None:
        self._build = build

    def train(self, param: Floats, gradients: Iterable[Floats]) -> Iterator[Floats]:
        import torch

        tensor = torch.nn.Parameter(torch.from_numpy(param))
        optimizer = self._build([tensor])
        if not callable(getattr(optimizer, "step", None)):
            is_optax = hasattr(optimizer, "update")
            hint = ". Give optax's function its arguments, such as learning_rate" * is_optax
            raise Unanswered(f"it built a {type(optimizer).__name__}, and no Torch optimizer{hint}")
        for gradient in gradients:
            tensor.grad = torch.from_numpy(gradient)
            # Compiling for each probe's shape would take minutes, and changes only the rounding.
            with torch.compiler.set_stance("force_eager"):
                optimizer.step()
            yield tensor.detach().numpy()


class OptaxBox(Box):
    def __init__(self, transformation: Any) -> None:
        import jax

        def step(param: Any, gradient: Any, state: Any) -> Any:
            updates, state = transformation.update({"w": gradient}, state, {"w": param})
            return (param + updates["w"]).astype(param.dtype), state

        self._init, self._step = transformation.init, jax.jit(step)

    def train(self, param: Floats, gradients: Iterable[Floats]) -> Iterator[Any]:
        import jax

        array = jax.numpy.asarray(param)
        state = self._init({"w": array})
        for gradient in gradients:
            array, state = self._step(array, gradient, state)
            yield array


class PortBox(Box):
    """A port of the suite, which is asked for one algorithm with the same options every time."""

    is_lazy = False

    def __init__(self, port: Port, settings: dict[str, Any]) -> None:
        claims, options = port.capabilities(), dict(settings)
        claimed = [name for name in claims.algorithms if name in ALWAYS_GIVEN]
        algorithm = options.pop("algorithm", claimed[0] if len(claimed) == 1 else None)
        if algorithm not in ALWAYS_GIVEN:
            raise ValueError(
                f"the port has {', '.join(claimed) or 'no algorithm'}: choose with algorithm=NAME"
            )
        self._port, self._algorithm = port, algorithm
        METHODS[algorithm].create(**options)  # It raises if one is unknown, or has a bad value.
        self._options = {"lr": 1e-3} | ALWAYS_GIVEN[algorithm] | options
        self._profile = next(name for name in ALL_PROFILES if name in claims.profiles)

    def run(self, probe: Probe) -> Iterator[Floats]:
        if probe.steps * math.prod(probe.shape) > _PORT_ENTRIES:
            raise TooCostly("its reply would be too long")
        return super().run(probe)

    def train(self, param: Floats, gradients: Iterable[Floats]) -> Iterator[Floats]:
        case = Case(
            id=f"{self._algorithm}/probe/{'x'.join(map(str, param.shape))}",
            tier="trajectory",
            algorithm=self._algorithm,
            options=self._options,
            param=Array.of(param),
            gradients=list(map(Array.of, gradients)),
        )
        moved = param.astype(float)
        for step in self._port.answer(case, self._profile):
            update = np.asarray(step["update"])
            moved = moved + update if update.shape == moved.shape else update
            yield moved


class BoxPort(Port):
    """A black box as a port. It keeps its own settings, whatever a case says."""

    def __init__(self, optimizer: Any, name: str, version: str = "") -> None:
        self.box, self._name, self._version = box_of(optimizer), name, version

    def capabilities(self) -> Capabilities:
        algorithms: dict[str, list[str] | None] = dict.fromkeys(ALWAYS_GIVEN)
        return Capabilities(
            name=self._name, version=self._version, algorithms=algorithms, profiles=["float32"]
        )

    def answer(self, case: Case, profile: Profile) -> Outputs:
        if case.param is None:
            raise NotCovered("several parameters")
        grads = np.array([gradient.numpy() for gradient in case.gradients])
        try:
            seen = self.box.observe(Probe.corner(case.param.shape, grads, case.start()))
        except Unanswered as error:
            raise PortError(str(error)) from None
        return [{"update": update.reshape(case.param.shape)} for update in seen.updates]


def box_of(optimizer: Any, settings: dict[str, Any] | None = None) -> Box:
    """`optimizer` is any of the things that `identify` takes. Only a port takes `settings`."""
    if isinstance(optimizer, BoxPort):
        return optimizer.box
    if isinstance(optimizer, Port):
        return PortBox(optimizer, settings or {})
    if settings:
        raise ValueError("only a port takes settings: give the others to the optimizer itself")
    if all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
        return OptaxBox(optimizer)
    if inspect.isgeneratorfunction(optimizer) or _needs_two_arguments(optimizer):
        return FunctionBox(optimizer)
    if callable(optimizer):
        return TorchBox(optimizer)
    raise TypeError(
        "expected a function from parameters to a new Torch optimizer, an optax transformation, or "
        f"a generator train(param, gradients); got a {type(optimizer).__name__}"
    )


def _needs_two_arguments(function: Any) -> bool:
    """A class that needs two is an optimizer whose learning rate is missing."""
    with contextlib.suppress(TypeError, ValueError):
        parameters = inspect.signature(function).parameters.values()
        positional = [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        needed = sum(each.default is each.empty for each in positional)
        return needed == 2 and not inspect.isclass(getattr(function, "func", function))
    return False
