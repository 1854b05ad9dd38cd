"""The portable checkpoint: one form for every backend, stored as a safetensors file."""

import dataclasses
import json
import math
import os
import re
import tempfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from shampoo_ref.algorithms.method import Method
from shampoo_ref.backend import Entries, Shape
from shampoo_ref.runtime.layout import Slot
from shampoo_ref.runtime.transposition import transpose

FORMAT_VERSION = 2  # Version 1 has no checksum.
_HEADER_KEY, _CHECKSUM_KEY = "shampoo_ref", "crc32"


class CheckpointError(ValueError):
    """A checkpoint is damaged, or belongs to another optimizer. The optimizer is unchanged."""


class SavedParameter(NamedTuple):
    """One parameter's state, as NumPy arrays. It has no regions if it has never had state."""

    algorithm: str
    options: dict[str, Any]
    shape: Shape
    steps: int
    regions: tuple[Entries, ...]

    @classmethod
    def of(cls, method: Method, slot: Slot, steps: int, regions: Sequence[Entries]) -> Self:
        options = recorded_options(method)
        return cls(type(method).__name__, options, slot.tiling.shape, steps, tuple(regions))


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """An optimizer's state by parameter name. It holds no parameters, lr, betas or weight decay."""

    parameters: dict[str, SavedParameter]
    skipped_steps: int = 0
    # The name under which a renamed parameter was saved, or "" once `transposed` has placed it.
    _origins: dict[str, str] = dataclasses.field(default_factory=dict, repr=False, compare=False)

    def renamed(self, names: Mapping[str, str]) -> "Checkpoint":
        """Only the parameters in `names`, which maps each saved name to its new one."""
        self._require(names)
        if len(set(names.values())) < len(names):
            raise CheckpointError("two parameters would get the same name")
        parameters = {new: self.parameters[old] for old, new in names.items()}
        origins = {new: self._origins.get(old, old) for old, new in names.items()}
        return Checkpoint(parameters, self.skipped_steps, origins)

    def transposed(self, *names: str | Sequence[str] | Mapping[str, Sequence[int]]) -> "Checkpoint":
        """The same run, for a model that stores these parameters with their axes in another order.

        A name swaps that parameter's last two axes. A mapping gives each name its own order, as
        NumPy's `transpose` takes it: `{"conv.weight": (2, 3, 1, 0)}` goes from Torch to Flax.
        """
        orders: dict[str, Sequence[int] | None] = {}
        for each in names:
            orders |= each if isinstance(each, Mapping) else dict.fromkeys(_listed(each))
        self._require(orders)
        parameters = dict(self.parameters)
        for name, axes in orders.items():
            saved = parameters[name]
            try:
                options, shape, regions = transpose(*saved[:3], saved.regions, axes)
            except ValueError as error:
                raise CheckpointError(f"cannot transpose parameter {name!r}: {error}") from None
            parameters[name] = saved._replace(options=options, shape=shape, regions=regions)
        return Checkpoint(parameters, self.skipped_steps, self._origins | dict.fromkeys(orders, ""))

    def require_oriented(self) -> None:
        """Torch's `weight` is Flax's `kernel` transposed, which a square's shape cannot show."""
        for name, origin in self._origins.items():
            shape = self.parameters[name].shape
            leaves = {re.split("[./]", each)[-1] for each in (name, origin)}
            if leaves == {"weight", "kernel"} and len(shape) > 1 and shape[-1] == shape[-2]:
                raise CheckpointError(
                    f"parameter {name!r} was saved as {origin!r}, and so probably the other way "
                    f"round. Call transposed({name!r}), or if both are stored in the same way, "
                    f"transposed({{{name!r}: {tuple(range(len(shape)))}}})"
                )

    def _require(self, names: Mapping[str, Any]) -> None:
        unknown = names.keys() - self.parameters.keys()
        if unknown:
            raise CheckpointError(f"the checkpoint has no parameter {min(unknown)!r}")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file. One that is already there is replaced only once the new one is whole."""
        from safetensors import SafetensorError
        from safetensors.numpy import save_file

        self.require_oriented()
        if not Path(path).parent.is_dir():
            raise FileNotFoundError(f"cannot write {path}: its folder does not exist")
        arrays, described = {}, []
        for index, (name, saved) in enumerate(self.parameters.items()):
            entries = [list(region) for region in saved.regions]
            described.append(saved._asdict() | {"name": name, "regions": entries})
            for number, region in enumerate(saved.regions):
                for entry, array in region.items():
                    arrays[f"{index}/{number}/{entry}"] = array.astype(array.dtype, "C", copy=False)
        header = {
            "version": FORMAT_VERSION,
            "skipped_steps": self.skipped_steps,
            "parameters": described,
        }
        text = json.dumps(header)
        metadata = {_HEADER_KEY: text, _CHECKSUM_KEY: _crc(text, arrays)}
        with tempfile.TemporaryDirectory(dir=Path(path).parent) as folder:
            draft = Path(folder, "checkpoint")
            draft.touch()
            mode = draft.stat().st_mode  # safetensors would make it private, whatever the umask.
            try:
                save_file(arrays, draft, metadata)
            except SafetensorError as error:
                raise OSError(f"cannot write {path}: {error}") from None
            with draft.open("rb+") as file:
                os.fsync(file.fileno())  # Or else a crash could leave neither file whole.
            draft.chmod(mode)
            draft.replace(path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Checkpoint":
        from safetensors import SafetensorError, safe_open

        try:
            with safe_open(Path(path), framework="numpy") as file:
                metadata, keys = file.metadata() or {}, file.keys()
                text = metadata[_HEADER_KEY]
                header = json.loads(text)
                check_version(header["version"], FORMAT_VERSION)
                arrays = {key: file.get_tensor(key) for key in keys}
            has_checksum = header["version"] > 1 or _CHECKSUM_KEY in metadata
            if has_checksum and metadata[_CHECKSUM_KEY] != _crc(text, arrays):
                raise ValueError("its checksum does not match")
            parameters = {
                described["name"]: _read_parameter(arrays, index, described)
                for index, described in enumerate(header["parameters"])
            }
            return cls(parameters, int(header["skipped_steps"]))
        except CheckpointError:
            raise
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise CheckpointError(
                f"{path} is truncated, damaged or not a shampoo-ref checkpoint: {error}"
            ) from None


def recorded_options(method: Method) -> dict[str, Any]:
    return {name: as_json(value) for name, value in method.settings().items()}


def check_version(version: Any, newest: int) -> None:
    if version not in range(1, newest + 1):
        raise CheckpointError(
            f"the checkpoint has format version {version!r}, but this release of shampoo-ref "
            f"reads only up to version {newest}"
        )


def _listed(names: str | Sequence[str]) -> Sequence[str]:
    return [names] if isinstance(names, str) else names


def _crc(header: str, arrays: Entries) -> str:
    crc = zlib.crc32(header.encode())
    for key, array in sorted(arrays.items()):
        crc = zlib.crc32(f"{key} {array.dtype} {list(array.shape)}".encode(), crc)
        crc = zlib.crc32(array.reshape(-1), crc)
    return f"{crc:08x}"


def _read_parameter(arrays: Entries, index: int, described: Mapping[str, Any]) -> SavedParameter:
    regions = tuple(
        {entry: arrays[f"{index}/{number}/{entry}"] for entry in entries}
        for number, entries in enumerate(described["regions"])
    )
    options, shape = dict(described["options"]), tuple(described["shape"])
    return SavedParameter(described["algorithm"], options, shape, int(described["steps"]), regions)


def as_json(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [as_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value if isinstance(value, str | int | float | None) else repr(value)
