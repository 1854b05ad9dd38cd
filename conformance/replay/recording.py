"""Read a recorded run from an .npz file. docs/porting.md describes its keys."""

import dataclasses
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from tokenize import TokenError
from typing import Any, BinaryIO

import numpy as np
from numpy.lib.npyio import NpzFile
from numpy.typing import NDArray

from shampoo_ref import methods
from shampoo_ref.algorithms.declarations import as_builtin
from shampoo_ref.algorithms.method import Method

FORMAT_VERSION = 1
# The options that may have a value for each step, and how many axes one value has.
SCHEDULED = {"lr": 0, "weight_decay": 0, "betas": 1}
# NumPy has no bfloat16, so `numpy.savez` writes one as two raw bytes.
BFLOAT16 = np.dtype("V2")

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, OSError, RuntimeError, TokenError)


class RecordingError(ValueError):
    """The file cannot be replayed."""


@dataclasses.dataclass(frozen=True)
class Track:
    """One parameter's run. The first axis of each array counts steps."""

    name: str
    before: NDArray[Any]
    after: NDArray[Any]
    grads: NDArray[Any]
    methods: list[Method]
    precision: tuple[float, float]  # The parameters' machine epsilon, and their smallest gap.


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
        return Track(name, before, after, grads, self._methods(name, len(grads)), precision)

    def _methods(self, name: str, steps: int) -> list[Method]:
        """The algorithm with its options, at each step."""
        method_class = _method_class(self._setting("algorithm", name, "adamw_shampoo"))
        given = {option: self._setting(option, name) for option in method_class.declarations()}
        # A recording that leaves an option out means its value, and is not asked to choose one.
        options = {name: found.unset for name, found in method_class.declarations().items()}
        options = {key: value for key, value in options.items() if value is not None}
        options |= {key: value for key, value in given.items() if value is not None}
        options |= {key: value for key, value in self._overrides.items() if key != "algorithm"}
        try:
            schedules = {
                key: options.pop(key)
                for key, axes in SCHEDULED.items()
                if np.ndim(options.get(key, 0)) > axes
            }
            for key, values in schedules.items():
                if len(values) != steps:
                    raise ValueError(f"{key} has {len(values)} values for {steps} steps")
            return [
                method_class.create(**options, **{key: of[k] for key, of in schedules.items()})
                for k in range(steps)
            ]
        except (TypeError, ValueError) as error:
            raise RecordingError(f"{name}: {error}" if name else str(error)) from None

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
            return widened.view(np.float32), (2.0**-7, 2.0**-133)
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
