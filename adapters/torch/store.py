"""What a Torch optimizer holds: its methods, its parameters' slots, and their state."""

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
from shampoo_ref.runtime.metrics import Logbook
from shampoo_ref.runtime.placement import state_device
from shampoo_ref.runtime.resume import take_share
from shampoo_ref.runtime.signals import HeldSignals
from shampoo_ref.runtime.state import State, collect, templates, unstack


def has_many_processes() -> bool:
    distributed = torch.distributed
    return (
        distributed.is_available()
        and distributed.is_initialized()
        and distributed.get_world_size() > 1
    )


class Store:
    """The state is in one of two forms: `stacked` for stepping, or exposed as Torch expects it."""

    def __init__(self, method_class: type[Method], process_group: Any = None) -> None:
        self.method_class = method_class
        self.methods: list[Method] = []
        self.slots: dict[Tensor, Slot] = {}
        self.divisions = Divisions(process_group)
        self._listed: list[list[Tensor]] = []  # By group.
        self._seen: list[groups.Group] = []
        self._signature: list[Any] = []
        self._capacity_checked = self.hides_state = False
        self.replace({})

    def replace(self, exposed: Mapping[Any, Any]) -> None:
        self.stacked: State | None = None
        self._torn = False
        self._exposed: dict[Any, Any] = defaultdict(dict, exposed)
        self._all_exposed = False
        self.logbook: Logbook = {}
        self.consolidated: dict[str, Any] | None = None

    def follow(self, param_groups: Sequence[groups.Group], strict: bool) -> None:
        """Catch up with the groups, which schedulers and wrappers write to directly.

        Only a step is `strict`. Anything else, such as saving, can do without a bad setting.
        """
        self._seen += [{} for _ in param_groups[len(self._seen) :]]
        for number, (method, group) in enumerate(zip(self.methods, param_groups, strict=False)):
            try:
                self.methods[number] = groups.refresh_method(method, group, self._seen[number])
            except (TypeError, ValueError):
                if strict:
                    raise
        added = param_groups[len(self.methods) :]
        methods = self.methods + [groups.read_method(self.method_class, group) for group in added]
        listed = [[x for x in group["params"] if not is_lazy(x)] for group in param_groups]
        # `Module.to` changes a parameter's dtype in place.
        signature = [(id(param), param.dtype) for params in listed for param in params]
        if signature != self._signature:
            successors = groups.successors(self._listed, listed, self.slots)
            self._place(methods, groups.place(param_groups, methods, self.slots), successors)
            self._listed, self._signature = listed, signature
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

    @property
    def is_untouched(self) -> bool:
        """Whether no state has been allocated."""
        return not (self._exposed or (self.stacked and self.stacked.steps))

    def expose(self) -> dict[Any, Any]:
        """The state in Torch's form, for every trainable parameter.

        Distributed checkpoints load into existing entries, and fake a step if there are none.
        """
        if not self._all_exposed:
            self.stack()
            self._unstack(start=True)
            self._all_exposed = True
        return self._exposed

    def device_of(self, param: Tensor, slot: Slot | None = None) -> Any:
        """That of its state."""
        group = (slot or self.slots[param]).group
        return state_device(BACKEND, self.methods[group], tensors.local(param).device)

    def require_whole(self) -> None:
        (self.stacked or State((), torn=self._torn)).require_whole()

    def has_progress(self) -> bool:
        self._unstack()
        return any(flat.get("step", 0) for flat in self._exposed.values())

    def _place(
        self,
        methods: Sequence[Method],
        slots: dict[Tensor, Slot],
        successors: Mapping[Tensor, Tensor],
    ) -> None:
        for param, slot in slots.items():
            tensors.check_layout(param, slot.name)
            if param.requires_grad:
                guards.check_array(BACKEND, param, slot.name)
                for entries in templates(methods[slot.group], slot):  # The method may refuse it.
                    if taken := entries.keys() & {"step", "shape"}:
                        raise ValueError(
                            f"Torch's state has {min(taken)!r} already: rename that entry"
                        )
        divided = self.divisions.assign(methods, slots)
        for param, division in divided.items():
            slots[param] = slots[param]._replace(share=division.shares[division.team.rank])
        self._capacity_checked = False
        # With many processes, `distribute` may yet make the state fit.
        if not has_many_processes():
            self._check_capacity(methods, slots)
        self._unstack()
        inherited = {new: self._inherit(old, slots[new], new) for old, new in successors.items()}
        for param in self.slots.keys() - slots.keys():
            self._exposed.pop(param, None)
        self._exposed.update({param: flat for param, flat in inherited.items() if flat})
        self.slots, self._all_exposed, self.consolidated = slots, False, None
        self.divisions.by_param, self.divisions.compared = divided, False

    def _inherit(self, old: Tensor, slot: Slot, param: Tensor) -> dict[str, Any]:
        """The state follows weights that are resharded, as by accelerate. A new layer has none."""
        flat: dict[str, Any] = self._exposed.get(old, {})
        before = self.slots[old]
        if not (flat.get("step", 0) and self.divisions.is_resharding(old, param)):
            return {}
        if before.share == slot.share:
            return flat
        if before != before.whole():
            raise RuntimeError(
                f"parameter {slot.name!r} was replaced by one that is divided in another way. Save "
                "the optimizer before you replace it, and load that into a new one"
            )
        whole, others = unflatten(self.methods[before.group], before, flat)
        device = self.device_of(param, slot)
        return others | flatten(slot, take_share(BACKEND, slot, whole, device), device)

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
                    device = self.device_of(param)
                    held = collect(state, BACKEND, self.methods[slot.group], member, device)
                    flat[param] = flatten(slot, held, device)
            for param, entries in flat.items():
                self._exposed[param].update(entries)
            self.stacked, self._torn = None, state.torn
