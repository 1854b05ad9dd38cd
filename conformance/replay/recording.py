"""Read a recorded run from an .npz file. docs/replay.md describes its keys."""

import dataclasses
import json
import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from tokenize import TokenError
from typing import Any, BinaryIO, Literal

import numpy as np
from numpy.lib.npyio import NpzFile
from numpy.typing import NDArray

from shampoo_ref import methods
from shampoo_ref.algorithms.declarations import FLAG, NONE, Options, as_builtin, one_of, option
from shampoo_ref.algorithms.method import Method
from shampoo_ref.conformance.replay.rounding import FoldingMuon

FORMAT_VERSION = 1
EPSILONS = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
# The options that may be arrays that broadcast to the parameter's shape.
BOUNDS = ("lower", "upper")
# Our optimizers fix these, but the state does not depend on them, and other libraries' may change.
_STATELESS = ("nesterov", "iterations", "scale")
# NumPy has no bfloat16, so `numpy.savez` writes one as two raw bytes.
BFLOAT16 = np.dtype("V2")

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, OSError, RuntimeError, TokenError)


class RecordingError(ValueError):
    """The file cannot be replayed."""


@dataclasses.dataclass(frozen=True)
class Conventions(Options):
    """How a right implementation may differ from ours, where no option of ours can say it."""

    decay: Literal["before", "after", "coupled"] = option(
        "before",
        one_of("before", "after", "coupled"),
        "Whether the weights decay before the step, after it, or by way of the gradient.",
    )
    maximize: bool = option(False, FLAG, "Whether the run follows the negated gradients.")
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
    """One parameter's run. The first axis of each array counts steps."""

    name: str
    before: NDArray[Any]
    after: NDArray[Any]
    grads: NDArray[Any]
    methods: list[Method]
    precision: tuple[float, float]  # The parameters' machine epsilon, and their smallest gap.
    conventions: Conventions
    unused: tuple[str, ...]  # The settings that the recorder could not translate.

    @property
    def epsilon(self) -> float:
        """The machine epsilon of the run's arithmetic."""
        state = self.methods[0].state_dtype
        return max(EPSILONS[state], EPSILONS[self.conventions.compute_dtype or state])


class Recording:
    """The file's parameters, each read when it is reached. `overrides` replace its options."""

    def __init__(self, file: BinaryIO, overrides: Mapping[str, Any]) -> None:
        try:
            self._file = NpzFile(file, allow_pickle=False)
        except _DAMAGE:
            raise RecordingError("it is truncated, or was not written by numpy.savez") from None
        self._overrides = dict(overrides)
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
            conventions = Conventions.create(**self._given(Conventions, name))
            by_step = self._methods(name, grads.shape)
        except RecordingError:
            raise
        except (TypeError, ValueError) as error:
            raise RecordingError(f"{name}: {error}" if name else str(error)) from None
        return Track(name, before, after, grads, by_step, precision, conventions, unused)

    def _methods(self, name: str, shape: tuple[int, ...]) -> list[Method]:
        """The algorithm with its options, at each step."""
        method_class = _method_class(self._setting("algorithm", name, "adamw_shampoo"))
        if method_class is methods.Muon and len(shape) > 3:
            method_class = FoldingMuon
        declared, steps = method_class.declarations(), shape[0]
        # A recording that leaves an option out means its value, and is not asked to choose one.
        unset = {key: found.unset for key, found in declared.items() if found.unset is not None}
        others = {"algorithm", *Conventions.declarations()}
        options = self._given(method_class, name)
        options |= {key: value for key, value in self._overrides.items() if key not in others}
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
                if not (declared[key].default is None and _is_nan(values[k]))
            }

        return [method_class.create(**unset | options | at_step(k)) for k in range(steps)]

    def _given(self, options: type[Options], name: str) -> dict[str, Any]:
        given = {key: self._setting(key, name) for key in options.declarations()}
        if isinstance(given.get("block_size"), str):  # An array cannot hold None, or be ragged.
            given["block_size"] = json.loads(given["block_size"])
        return {key: value for key, value in given.items() if value is not None}

    def _setting(self, option: str, name: str, default: Any = None) -> Any:
        keys = [key for key in (option, _key(option, name)) if key in self._file]
        self.unread = [key for key in self.unread if key not in keys]
        if option in self._overrides:
            return self._overrides[option]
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
    exported = (getattr(methods, name) for name in methods.__all__)
    known: dict[str, type[Method]] = {
        found.function_name(): found
        for found in exported
        if isinstance(found, type) and issubclass(found, Method) and found is not Method
    }
    if not isinstance(algorithm, str) or algorithm not in known:
        raise RecordingError(f"algorithm must be one of {', '.join(known)}; got {algorithm!r}")
    return known[algorithm]
