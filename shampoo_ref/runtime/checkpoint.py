"""The portable checkpoint: one form for every backend, stored as a safetensors file."""

import dataclasses
import json
import math
import os
import tempfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shampoo_ref.algorithms.method import Method
from shampoo_ref.backend import Backend, Entries, Shape
from shampoo_ref.linalg.factors import concat
from shampoo_ref.runtime import guards
from shampoo_ref.runtime.layout import Slot
from shampoo_ref.runtime.state import ParameterState, Run, State, templates, unstack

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


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """An optimizer's state by parameter name. It holds no parameters, lr, betas or weight decay."""

    parameters: dict[str, SavedParameter]
    skipped_steps: int = 0

    def renamed(self, names: Mapping[str, str]) -> "Checkpoint":
        """Only the parameters in `names`, which maps each saved name to its new one."""
        if unknown := names.keys() - self.parameters.keys():
            raise CheckpointError(f"the checkpoint has no parameter {min(unknown)!r}")
        if len(set(names.values())) < len(names):
            raise CheckpointError("two parameters would get the same name")
        parameters = {new: self.parameters[old] for old, new in names.items()}
        return Checkpoint(parameters, self.skipped_steps)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file. One that is already there is replaced only once the new one is whole."""
        from safetensors import SafetensorError
        from safetensors.numpy import save_file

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
        metadata = {_HEADER_KEY: (text := json.dumps(header)), _CHECKSUM_KEY: _crc(text, arrays)}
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
                header = json.loads(text := metadata[_HEADER_KEY])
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


def capture(backend: Backend, methods: Sequence[Method], state: State) -> Checkpoint:
    state.require_whole()
    state = state.copy()
    unstack(state, backend)
    parameters = {}
    for member, slot in enumerate(state.slots):
        regions = [state.loose.get((member, number), []) for number in range(len(slot.share))]
        started = [sum(blocks for blocks, _ in runs) for runs in regions] == [*map(len, slot.share)]
        on_host = tuple(_on_host(backend, runs) for runs in regions) if started else ()
        method, steps = methods[slot.group], state.steps.get(member, 0)
        parameters[slot.name] = SavedParameter(
            type(method).__name__, recorded_options(method), slot.tiling.shape, steps, on_host
        )
    return Checkpoint(parameters, state.skipped_steps)


def restore(
    backend: Backend,
    methods: Sequence[Method],
    slots: Sequence[Slot],
    devices: Sequence[Any],
    checkpoint: Checkpoint,
) -> State:
    """The state that `checkpoint` holds, with each parameter's part on that parameter's device."""
    check_names([slot.name for slot in slots], checkpoint)
    state = State(tuple(slots), skipped_steps=checkpoint.skipped_steps)
    for member, slot in enumerate(slots):
        saved = checkpoint.parameters[slot.name]
        method = methods[slot.group]
        check_options(method, saved.algorithm, saved.options, f"parameter {slot.name!r}")
        check_shape(slot, saved.shape)
        if saved.regions or saved.steps:
            whole = ParameterState(saved.steps, saved.regions)
            check_entries(method, slot.whole(), whole)
            state.put(member, take_share(backend, slot, whole, devices[member]))
    return state


def recorded_options(method: Method) -> dict[str, Any]:
    return {name: _as_json(value) for name, value in method.settings().items()}


def check_names(names: Sequence[str], checkpoint: Checkpoint) -> None:
    try:
        guards.check_names(names, checkpoint.parameters, "saved states")
    except ValueError as error:
        raise CheckpointError(f"{error}. Checkpoint.renamed maps one name to another") from None


def check_version(version: Any, newest: int) -> None:
    if version not in range(1, newest + 1):
        raise CheckpointError(
            f"the checkpoint has format version {version!r}, but this release of shampoo-ref "
            f"reads only up to version {newest}"
        )


def check_options(method: Method, algorithm: Any, saved: Mapping[str, Any], where: str) -> None:
    if algorithm != type(method).__name__:
        raise CheckpointError(
            f"{where} was saved by {algorithm}, but this optimizer is {type(method).__name__}"
        )
    # An option that the checkpoint lacks is newer than it, so the run had the default.
    declarations = method.declarations()
    defaults = {name: found.recorded_default for name, found in declarations.items()}
    differences = [
        f"{name}={old!r} in the checkpoint, {new!r} here"
        for name, new in recorded_options(method).items()
        if (old := _as_json(saved.get(name, defaults[name]))) != new
    ]
    differences += [f"{name} is unknown here" for name in saved if name not in declarations]
    if differences:
        raise CheckpointError(f"{where} was saved with other options: {'; '.join(differences)}")


def check_shape(slot: Slot, shape: Sequence[int]) -> None:
    if tuple(shape) != slot.tiling.shape:
        raise CheckpointError(
            f"parameter {slot.name!r} has shape {slot.tiling.shape}, but its saved state is for "
            f"shape {tuple(shape)}"
        )


def check_entries(method: Method, slot: Slot, saved: ParameterState) -> None:
    """The saved arrays, of any backend, must be the ones that the method would keep."""
    if saved.steps < 0:
        raise CheckpointError(f"parameter {slot.name!r} has a saved step count of {saved.steps}")
    expected = {
        (number, name): f"{method.state_dtype} {(len(held), *array.shape[1:])}"
        for number, (held, entries) in enumerate(
            zip(slot.share, templates(method, slot), strict=True)
        )
        for name, array in entries.items()
    }
    found = {
        (number, name): f"{str(array.dtype).rpartition('.')[2]} {tuple(array.shape)}"
        for number, entries in enumerate(saved.regions)
        for name, array in entries.items()
    }
    for key in expected | found:
        if expected.get(key) != found.get(key):
            raise CheckpointError(
                f"the saved {key[1]} of parameter {slot.name!r} is {found.get(key, 'missing')}; "
                f"expected {expected.get(key, 'none')}"
            )


def take_share(backend: Backend, slot: Slot, whole: ParameterState, device: Any) -> ParameterState:
    """A copy, on `device`, of the saved blocks that this process holds. All must be finite."""
    regions: tuple[Entries, ...] = tuple({} for _ in slot.share)
    for held, entries, taken in zip(slot.share, whole.regions, regions, strict=True):
        for name, saved in entries.items():
            array = backend.move(saved, device)
            if not guards.is_finite(backend, array):
                raise CheckpointError(f"the saved {name} of parameter {slot.name!r} has NaN or inf")
            is_all = len(held) == array.shape[0]
            taken[name] = array if is_all else backend.move(array[held.start : held.stop], device)
    return ParameterState(whole.steps, regions)


def _on_host(backend: Backend, runs: Sequence[Run]) -> Entries:
    parts = [entries for _, entries in runs]
    return {name: concat(np, [backend.to_numpy(part[name]) for part in parts]) for name in parts[0]}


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


def _as_json(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_as_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value if isinstance(value, str | int | float | None) else repr(value)
