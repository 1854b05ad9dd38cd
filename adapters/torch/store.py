"""What a Torch optimizer holds: its methods, its parameters' slots, and their state."""

import contextlib
import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from shampoo_ref.adapters.torch import groups
from shampoo_ref.adapters.torch.backend import BACKEND
from shampoo_ref.adapters.torch.distributed import tensors
from shampoo_ref.adapters.torch.distributed.division import Divisions
from shampoo_ref.adapters.torch.exposed import flatten, unflatten
from shampoo_ref.algorithms.method import Method
from shampoo_ref.runtime import capacity, guards
from shampoo_ref.runtime.layout import Slot
from shampoo_ref.runtime.signals import HeldSignals
from shampoo_ref.runtime.state import State, collect, templates, unstack


class Store:
    """The state is in one of two forms: `stacked` for stepping, or exposed as Torch expects it."""

    def __init__(self, method_class: type[Method], process_group: Any = None) -> None:
        self.method_class = method_class
        self.methods: list[Method] = []
        self.slots: dict[Tensor, Slot] = {}
        self.divisions = Divisions(process_group)
        self._listed: list[Tensor] = []
        self._dtypes: list[Any] = []
        self._capacity_checked = False
        self.replace({})

    def replace(self, exposed: Mapping[Any, Any]) -> None:
        self.stacked: State | None = None
        self._torn = False
        self._exposed: dict[Any, Any] = defaultdict(dict, exposed)
        self._all_exposed = False

    def follow(self, param_groups: Sequence[groups.Group], strict: bool) -> None:
        """Catch up with the groups, which schedulers and wrappers write to directly.

        Only a step is `strict`. Anything else, such as saving, can do without a bad setting.
        """
        methods = self.methods
        with contextlib.suppress(*() if strict else (TypeError, ValueError)):
            methods = list(map(groups.refresh_method, self.methods, param_groups))
        added = param_groups[len(methods) :]
        methods = methods + [groups.read_method(self.method_class, group) for group in added]
        listed = [
            param for group in param_groups for param in group["params"] if not is_lazy(param)
        ]
        dtypes = [param.dtype for param in listed]  # `Module.to` keeps the parameters themselves.
        if dtypes != self._dtypes or not all(map(operator.is_, listed, self._listed)):
            self._place(methods, groups.place(param_groups, methods, self.slots))
            self._listed, self._dtypes = listed, dtypes
        self.methods = methods

    def stack(self) -> State:
        """The state in the core's form."""
        if self.stacked is None:
            self._check_capacity(self.methods, self.slots)
            state, others = State(tuple(self.slots.values()), torn=self._torn), {}
            for member, (param, slot) in enumerate(self.slots.items()):
                flat = self._exposed.get(param, {})
                if "step" in flat:
                    held, others[param] = unflatten(self.methods[slot.group], slot, flat)
                    state.put(member, held)
            with HeldSignals():
                self._exposed.update(others)
                self.stacked, self._all_exposed = state, False
        return self.stacked

    def expose(self) -> dict[Any, Any]:
        """The state in Torch's form, for every trainable parameter.

        Distributed checkpoints load into existing entries, and fake a step if there are none.
        """
        if not self._all_exposed:
            self.stack()
            self._unstack(start=True)
            self._all_exposed = True
        return self._exposed

    def require_whole(self) -> None:
        (self.stacked or State((), torn=self._torn)).require_whole()

    def has_progress(self) -> bool:
        self._unstack()
        return any(flat.get("step", 0) for flat in self._exposed.values())

    def _place(self, methods: Sequence[Method], slots: dict[Tensor, Slot]) -> None:
        for param, slot in slots.items():
            tensors.check_layout(param, slot.name)
            if param.requires_grad:
                guards.check_array(BACKEND, param, slot.name)
                templates(methods[slot.group], slot)  # The method may refuse it.
        slots = self.divisions.assign(methods, slots)
        self._capacity_checked = False
        # With many processes, `distribute` may yet make the state fit.
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            self._check_capacity(methods, slots)
        self._unstack()
        self.slots, self._all_exposed = slots, False

    def _check_capacity(self, methods: Sequence[Method], slots: Mapping[Tensor, Slot]) -> None:
        if not self._capacity_checked:
            trainable = [param for param in slots if param.requires_grad]
            capacity.check(BACKEND, methods, [slots[param] for param in trainable], trainable)
            self._capacity_checked = True

    def _unstack(self, start: bool = False) -> None:
        """With `start`, trainable parameters that have no state yet get their first."""
        if (state := self.stacked) is None:
            return
        with HeldSignals():
            unstack(state, BACKEND)
            flat = {}
            for member, (param, slot) in enumerate(self.slots.items()):
                if member in state.steps or (start and param.requires_grad):
                    held = collect(state, BACKEND, self.methods[slot.group], member, param.device)
                    flat[param] = flatten(slot, held, param.device)
            for param, entries in flat.items():
                self._exposed[param].update(entries)
            self.stacked, self._torn = None, state.torn
