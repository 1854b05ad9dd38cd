"""The parameters and gradients of one step, and how the updates reach the parameters."""

import contextlib
import functools
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from shampoo_ref.algorithms.method import Method
from shampoo_ref.backend import Array, Backend
from shampoo_ref.runtime import guards
from shampoo_ref.runtime.blocks import arrange, as_box, assemble, by_region, slab
from shampoo_ref.runtime.layout import Piece
from shampoo_ref.runtime.state import State, state_device


class Extras(NamedTuple):
    """A step's extra inputs by name. One that is an array is listed for each parameter."""

    numbers: Mapping[str, float]
    arrays: Mapping[str, Sequence[Array]]

    @classmethod
    def read(
        cls, method: Method, given: Mapping[str, Any] | None, in_order: Callable[[Any], list[Array]]
    ) -> "Extras":
        """`in_order` lists the arrays of one extra, from the form that the user gives them in."""
        if not (given or method.extras):
            return NO_EXTRAS
        given = given or {}
        guards.check_extras(method, given)
        numbers, arrays = {}, {}
        for name, kind in method.extras.items():
            if kind == "array":
                arrays[name] = in_order(given[name])
            else:
                guards.check_number(given[name], name)
                numbers[name] = float(_detached(given[name]))
        return cls(numbers, arrays)


NO_EXTRAS = Extras({}, {})


def _detached(number: Any) -> Any:
    return number.item() if hasattr(number, "item") else number


def parts_of(array: Array) -> list[Array]:
    """A whole array, or this process's rows of each of its regions."""
    return [part for part in array if part is not None] if isinstance(array, list) else [array]


class Model:
    """It changes no array: `finish` puts new ones in `params`. A gradient may be None."""

    in_place = False

    def __init__(
        self,
        backend: Backend,
        state: State,
        params: Sequence[Array],
        grads: Sequence[Array],
        extras: Extras = NO_EXTRAS,
    ) -> None:
        self.backend, self.state, self.slots = backend, state, state.slots
        self.params, self.grads = list(params), list(grads)
        self.numbers = extras.numbers
        self.extras = {name: list(arrays) for name, arrays in extras.arrays.items()}
        self.dtypes = [getattr(param, "dtype", None) for param in params]
        self.at_home: dict[int, Array] = {}  # The parameters that `params` has copies of.
        self.waiting: dict[int, list[tuple[Piece, Array]]] = defaultdict(list)

    def check(self) -> dict[int, Any]:
        """Refuse bad input, and return the device of each parameter that has a gradient."""
        devices = {}
        for member, slot in enumerate(self.slots):
            param, grad = self.params[member], self.grads[member]
            if grad is not None:
                devices[member] = guards.check_pair(self.backend, slot, param, grad)
                for name, arrays in self.extras.items():
                    guards.check_pair(self.backend, slot, param, arrays[member], f"extra {name!r}")
        return devices

    def require_finite_extras(self, member: int) -> None:
        for name, number in self.numbers.items():
            guards.require_finite(self.backend, self.backend.xp.asarray(number), name)
        for name, arrays in self.extras.items():
            for part in parts_of(arrays[member]):
                guards.require_finite(self.backend, part, name, self.slots[member].name)

    def offload(self, methods: Sequence[Method], devices: dict[int, Any]) -> dict[int, Any]:
        """Each state's device. Where that is another, the step works on copies that are there."""
        found, last = {}, None
        for member, device in devices.items():
            group = self.slots[member].group
            if (group, device) != last:
                last, target = (group, device), state_device(self.backend, methods[group], device)
            found[member] = target
            if target != device:
                self.copy_to(member, target)
        return found

    def copy_to(self, member: int, device: Any) -> None:
        self.at_home[member] = self.params[member]
        for arrays in (self.params, self.grads, *self.extras.values()):
            arrays[member] = self.backend.move(arrays[member], device)

    def bring_back(self) -> None:
        for member, param in self.at_home.items():
            self.params[member] = self.backend.move(self.params[member], self.backend.device(param))

    def together(self, needed: bool = True) -> contextlib.AbstractContextManager[Any]:
        """The context of work that must fail on every process if it fails on one."""
        return contextlib.nullcontext()

    def waves(self) -> Iterable[list[int]]:
        """The stacks, by their places in the state, in the batches in which to write them."""
        return [list(range(len(self.state.stacks)))]

    def waits(self, member: int) -> bool:
        """Whether this parameter's update is kept until `finish`."""
        return True

    def sharers(self, member: int) -> int:
        """At most how many updates are added to an entry of this parameter."""
        return 1

    def receive(self, piece: Piece, rows: Array) -> None:
        self.waiting[piece.member].append((piece, rows))

    def finish(self) -> None:
        """Add the updates that are still waiting."""
        xp = self.backend.xp
        for member in sorted(self.waiting):
            tiling = self.slots[member].tiling
            device = self.backend.device(self.params[member])
            with self.backend.scope(), self.backend.on_device(device):
                regions = by_region(xp, tiling, self.waiting.pop(member))
                self.add(member, assemble(xp, tiling, regions))

    def add(self, member: int, update: Array) -> None:
        """The sum is taken in the wider dtype, and rounded once."""
        total = self.backend.xp.astype(
            self.params[member] + update, self.dtypes[member], copy=False
        )
        self.params[member] = total if total.ndim else total[...]  # NumPy's would be a scalar.


class InPlaceModel(Model):
    """It adds each piece of an update as it arrives, wherever that is safe."""

    in_place = True
    _writing = threading.Lock()  # For a write that spans other threads' blocks.

    def check(self) -> dict[int, Any]:
        devices = super().check()
        for member in devices:
            guards.check_writable(self.backend, self.params[member], self.slots[member].name)
        return devices

    def copy_to(self, member: int, device: Any) -> None:
        if member in self._shared:
            name = self.slots[member].name
            raise ValueError(
                f"parameter {name!r} shares memory, so its state must be on its device"
            )
        super().copy_to(member, device)

    def bring_back(self) -> None:
        for member, param in self.at_home.items():
            device = self.backend.device(param)
            with self.backend.on_device(device):
                param[...] = self.backend.move(self.params[member], device)

    def waits(self, member: int) -> bool:
        """A large model's arrays are still being read, so a write must not reach any of them."""
        return self.state.is_large and member in self._shared

    def sharers(self, member: int) -> int:
        return len(self._shared) if member in self._shared else 1

    @functools.cached_property
    def _shared(self) -> set[int]:
        """The parameters whose memory overlaps another's, or a gradient's."""
        spans = sorted(
            (*self._span(array), owner)
            for member, grad in enumerate(self.grads)
            if grad is not None
            for array, owner in ((self.params[member], member), (grad, -1))
        )
        shared, reach, owner = set(), -math.inf, -1
        for start, end, member in spans:
            if start < reach:
                shared |= {member, owner}
            if end > reach:
                reach, owner = end, member
        return shared - {-1}

    def receive(self, piece: Piece, rows: Array) -> None:
        xp = self.backend.xp
        param = arrange(xp, piece.tiling, self.params[piece.member])
        if self.waits(piece.member):
            super().receive(piece, rows)
        elif piece.slices is None:
            self.add(
                piece.member, rows if piece.is_verbatim else assemble(xp, piece.tiling, [rows])
            )
        elif piece.tiling.merged == param.shape:
            view = param[piece.slices]
            view += as_box(xp, rows, piece.box)
        else:  # Merging the parameter's axes might copy it, so the update takes its shape instead.
            view, slices = slab(param, piece)
            padded = xp.zeros(view.shape, dtype=rows.dtype, device=self.backend.device(rows))
            xp.reshape(padded, (-1, *piece.tiling.merged[1:]))[slices] = as_box(xp, rows, piece.box)
            with self._writing:
                view += padded

    def add(self, member: int, update: Array) -> None:
        self.params[member] += update

    def _span(self, array: Array) -> tuple[int, int]:
        """The first address of an array, and the one after its last."""
        address, strides = self.backend.address(array), self.backend.strides(array)
        moves = [(size - 1) * stride for size, stride in zip(array.shape, strides, strict=True)]
        back = sum(move for move in moves if move < 0)
        return address + back, address + sum(moves) - back + array.itemsize
