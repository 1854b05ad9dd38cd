"""Read a recorded run from an .npz file. docs/replay.md describes its keys."""

import dataclasses
import json
import math
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from tokenize import TokenError
from typing import Any, BinaryIO, Literal

import array_api_compat.numpy
import numpy as np
from numpy.lib.npyio import NpzFile
from numpy.typing import NDArray

from shampoo_ref.algorithms.declarations import NONE, Options, as_builtin, one_of, option, without
from shampoo_ref.algorithms.method import Method
from shampoo_ref.backend import Backend
from shampoo_ref.conformance.conventions import CONVENTIONS, require_valid
from shampoo_ref.conformance.model import Description
from shampoo_ref.conformance.ports.backends.base import METHODS
from shampoo_ref.methods import Muon
from shampoo_ref.runtime.pure import start

FORMAT_VERSION = 1
EPSILONS = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
# The options that may be arrays that broadcast to the parameter's shape.
BOUNDS = ("lower", "upper")
# Our optimizers fix these, but the state does not depend on them, and other libraries' may change.
_STATELESS = ("nesterov", "iterations", "scale")
# The key `decay` is short for these conventions.
_DECAYS = {
    "before": (),
    "after": ("decay_after_step", "no_decay_on_first_step"),
    "coupled": ("coupled_decay",),
}
# NumPy has no bfloat16, so `numpy.savez` writes one as two raw bytes.
BFLOAT16 = np.dtype("V2")

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, OSError, RuntimeError, TokenError)


class RecordingError(ValueError):
    """The file cannot be replayed."""


@dataclasses.dataclass(frozen=True)
class Arithmetic(Options):
    """What a right run may leave to rounding."""

    compute_dtype: str | None = option(
        None,
        one_of(*EPSILONS) | NONE,
        "The narrowest dtype that the step computes in, if that is narrower than the state's.",
    )
    basis: Literal["any", "pinned"] = option(
        "any",
        one_of("any", "pinned"),
        "Whether SOAP may choose any basis of a null space, or must follow our rules.",
    )


@dataclasses.dataclass(frozen=True)
class Track:
    """One parameter's run. The first axis of each array counts steps.

    `schedule` has the options that change, as an `Observation` has them.
    """

    name: str
    before: NDArray[Any]
    after: NDArray[Any]
    grads: NDArray[Any]
    description: Description
    schedule: list[dict[str, Any]]
    precision: tuple[float, float]  # The parameters' machine epsilon, and their smallest gap.
    arithmetic: Arithmetic
    unused: tuple[str, ...]  # The settings that the recorder could not translate.

    @property
    def state_dtype(self) -> str:
        return str(self.description.options.get("state_dtype", "float64"))

    @property
    def epsilon(self) -> float:
        """The machine epsilon of the run's arithmetic."""
        narrow = [self.description.precision] * (self.description.precision != "float32")
        dtypes = [self.state_dtype, self.arithmetic.compute_dtype, *narrow]
        return max(EPSILONS[dtype] for dtype in dtypes if dtype)


class Recording:
    """The file's parameters, each read when it is reached.

    `like` replaces its settings, but for the shape of a schedule of `lr`. `overrides` replace both.
    """

    def __init__(
        self, file: BinaryIO, overrides: Mapping[str, Any], like: Description | None = None
    ) -> None:
        try:
            self._file = NpzFile(file, allow_pickle=False)
        except _DAMAGE:
            raise RecordingError("it is truncated, or was not written by numpy.savez") from None
        self._overrides, self._like = dict(overrides), like
        self.unread = list(self._file)

    def __iter__(self) -> Iterator[Track]:
        with self._file:
            if (version := self._setting("version", "", FORMAT_VERSION)) != FORMAT_VERSION:
                raise RecordingError(
                    f"it has format version {version!r}; this release reads {FORMAT_VERSION}"
                )
            keys = (key.partition("/") for key in self._file)
            names = dict.fromkeys(name for kind, _, name in keys if kind in ("params", "grads"))
            yield from map(self._track, names or [""])

    def _track(self, name: str) -> Track:
        params_key, grads_key, after_key = (_key(k, name) for k in ("params", "grads", "after"))
        params, precision = self._floats(params_key)
        grads, _ = self._floats(grads_key)
        if after_key in self._file:
            before, (after, precision) = params, self._floats(after_key)
            _expect_shape(params_key, params, grads.shape, "one entry before each step")
            _expect_shape(after_key, after, grads.shape, "one entry after each step")
        else:
            before, after = params[:-1], params[1:]
            shape = (len(grads) + 1, *grads.shape[1:])
            _expect_shape(params_key, params, shape, "the start, then one entry after each step")
        # They are kept for the reader of the file. The options above are their translation.
        self.unread = [key for key in self.unread if key != _key("settings", name)]
        unused = tuple(map(str, np.atleast_1d(self._setting("unused", name, ()))))
        try:
            settings = self._settings(name)
            arithmetic = Arithmetic.create(**_taken(settings, Arithmetic.declarations()))
            description, schedule = self._describe(settings, name, grads.shape)
        except RecordingError:
            raise
        except (TypeError, ValueError, MemoryError) as error:
            raise RecordingError(f"{name}: {error}" if name else str(error)) from None
        return Track(
            name, before, after, grads, description, schedule, precision, arithmetic, unused
        )

    def _settings(self, name: str) -> dict[str, Any]:
        """The algorithm, its options and its conventions, and the arithmetic."""
        algorithm = self._setting("algorithm", name, "adamw_shampoo")
        if not self._like:
            algorithm = self._overrides.get("algorithm", algorithm)
        keys = [*_method_class(algorithm).declarations(), *Arithmetic.declarations(), *CONVENTIONS]
        stored = {key: self._setting(key, name) for key in [*keys, "decay"]}
        settings = _spelled_out({key: x for key, x in stored.items() if x is not None})
        for key in ("block_size", "fixed"):  # An array cannot hold None, or be ragged.
            if isinstance(settings.get(key), str):
                settings[key] = json.loads(settings[key])
        settings["algorithm"] = algorithm
        if like := self._like:
            rates = settings.get("lr")
            settings = _taken(settings, Arithmetic.declarations()) | like.options | like.conventions
            settings = {"algorithm": like.algorithm, "compute_dtype": "float32"} | settings
            if isinstance(rates, tuple) and max(rates) > 0:
                settings["lr"] = [settings.get("lr", 1e-3) * x / max(rates) for x in rates]
        return settings | _spelled_out(self._overrides)

    def _describe(
        self, settings: dict[str, Any], name: str, shape: tuple[int, ...]
    ) -> tuple[Description, list[dict[str, Any]]]:
        """The description holds the first value of each schedule, and the largest `lr`."""
        algorithm, conventions = settings.pop("algorithm"), _taken(settings, CONVENTIONS)
        try:
            require_valid(conventions)
        except ValueError as error:
            raise ValueError(f"it has {error}") from None
        by_step = _methods(_method_class(algorithm), settings, shape)
        _require_fit(by_step[0], name or "params", shape[1:])
        values = [{key: _listed(x) for key, x in method.values().items()} for method in by_step]
        declared, rate = by_step[0].declarations(), max(step["lr"] for step in values) or 1.0
        options = {
            key: x for key, x in values[0].items() if x != _listed(declared[key].recorded_default)
        }
        options = {key: x for key, x in options.items() if x is not None or key == "scale"}
        changing = [key for key in declared if any(step[key] != values[0][key] for step in values)]
        schedule = [
            {key: step[key] for key in changing} | {"lr": step["lr"] / rate} for step in values
        ]
        description = Description(
            algorithm=algorithm,
            options={"lr": rate} | without(options, "lr"),
            conventions={key: x for key, x in conventions.items() if x is not False},
            mistakes=self._like.mistakes if self._like else [],
            precision=self._like.precision if self._like else "float32",
        )
        return description, schedule

    def _setting(self, option: str, name: str, default: Any = None) -> Any:
        keys = [key for key in (option, _key(option, name)) if key in self._file]
        self.unread = [key for key in self.unread if key not in keys]
        if not keys:
            return default
        value = self._read(keys[-1])
        return as_builtin(value.astype(float) if value.dtype.kind == "f" else value)

    def _floats(self, key: str) -> tuple[NDArray[Any], tuple[float, float]]:
        array = self._read(key)
        if array.ndim == 0:
            raise RecordingError(f"{key!r} is one value; its first axis must count the steps")
        if array.dtype == BFLOAT16:
            widened = array.view(np.uint16).astype(np.uint32) << 16
            return widened.view(np.float32), (EPSILONS["bfloat16"], 2.0**-133)
        if array.dtype.kind != "f":
            raise RecordingError(f"{key!r} has dtype {array.dtype}; it must hold floats")
        limits = np.finfo(array.dtype if array.itemsize < 8 else np.float64)
        return array, (float(limits.eps), float(limits.smallest_subnormal))

    def _read(self, key: str) -> NDArray[Any]:
        if key not in self._file:
            held = ", ".join(map(repr, list(self._file)[:12])) or "nothing"
            raise RecordingError(f"it has no key {key!r}. It holds {held}")
        self.unread = [other for other in self.unread if other != key]
        try:
            return np.asarray(self._file[key])
        except MemoryError:
            raise RecordingError(f"{key!r} is too large for this machine's memory") from None
        except _DAMAGE as error:
            if "allow_pickle" not in str(error):
                raise RecordingError(f"{key!r} is truncated or damaged: {error}") from None
            raise RecordingError(
                f"{key!r} is an object array, which is never unpickled. Save numbers, and leave "
                "out what is None. Parameters of different shapes each need keys of their own, "
                "such as 'params/w' and 'grads/w'"
            ) from None


def _methods(
    method_class: type[Method], options: dict[str, Any], shape: tuple[int, ...]
) -> list[Method]:
    """The algorithm with its options, at each step."""
    declared, steps = method_class.declarations(), shape[0]
    # A recording that leaves an option out means its value, and is not asked to choose one.
    unset = {key: found.unset for key, found in declared.items() if found.unset is not None}
    axes = {"betas": 1} | dict.fromkeys(BOUNDS, max(len(shape) - 1, 1))
    schedules = {
        key: options.pop(key)
        for key, found in declared.items()
        if (found.traceable or not found.saved or key in _STATELESS)
        and np.ndim(options.get(key, 0)) > axes.get(key, 0)
    }
    for key, values in schedules.items():
        if len(values) != steps:
            raise ValueError(f"{key} has {len(values)} values for {steps} steps")

    def at_step(k: int) -> dict[str, Any]:
        return {
            key: values[k]
            for key, values in schedules.items()
            if k < steps and not (declared[key].default is None and _is_nan(values[k]))
        }

    return [method_class.create(**unset | options | at_step(k)) for k in range(max(steps, 1))]


def _require_fit(method: Method, name: str, shape: tuple[int, ...]) -> None:
    """A recorded Muon folds a tensor unasked, as in the vectors, though our optimizer will not."""
    if isinstance(method, Muon) and method.merge is None:
        method = dataclasses.replace(method, merge="first")
    start(Backend(array_api_compat.numpy), method, {name: np.zeros(shape)}, in_place=False)


def _spelled_out(settings: dict[str, Any]) -> dict[str, Any]:
    if "decay" not in settings:
        return dict(settings)
    if (decay := settings["decay"]) not in tuple(_DECAYS):
        raise ValueError(f"decay must be one of {', '.join(_DECAYS)}; got {decay!r}")
    flags = {name: name in _DECAYS[decay] for names in _DECAYS.values() for name in names}
    return flags | without(settings, "decay")


def _taken(settings: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    """These are removed from the settings."""
    return {key: settings.pop(key) for key in keys if key in settings}


def _listed(value: Any) -> Any:
    return list(map(_listed, value)) if isinstance(value, tuple) else value


def _key(kind: str, name: str) -> str:
    return f"{kind}/{name}" if name else kind


def _is_nan(value: Any) -> bool:
    """In a schedule, NaN stands for None."""
    if isinstance(value, tuple):
        return all(map(_is_nan, value))
    return isinstance(value, float) and math.isnan(value)


def _expect_shape(key: str, array: NDArray[Any], shape: tuple[int, ...], layout: str) -> None:
    if array.shape != shape:
        raise RecordingError(
            f"{key!r} has shape {array.shape}, but the gradients need {shape}: {layout}"
        )


def _method_class(algorithm: Any) -> type[Method]:
    if not isinstance(algorithm, str) or algorithm not in METHODS:
        raise RecordingError(f"algorithm must be one of {', '.join(METHODS)}; got {algorithm!r}")
    return METHODS[algorithm]
