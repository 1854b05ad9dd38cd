"""What a Torch optimizer holds: its methods, its parameters' slots, and their state.

Torch expects a flat dict of tensors for each parameter. Those dicts hold views of the state, so a
look at them moves nothing. What is assigned to them is checked and taken in before the next use.
"""

import contextlib
import copy
import weakref
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from shampoo_ref.adapters.torch import groups
from shampoo_ref.adapters.torch.backend import BACKEND
from shampoo_ref.adapters.torch.distributed.division import Divisions
from shampoo_ref.adapters.torch.distributed.ranks import check_layout, local
from shampoo_ref.algorithms.declarations import without
from shampoo_ref.algorithms.method import Method
from shampoo_ref.backend import Shape
from shampoo_ref.runtime import guards
from shampoo_ref.runtime.checkpoint import CheckpointError
from shampoo_ref.runtime.layout import Slot
from shampoo_ref.runtime.resume import check_entries, check_shape, follow_dtype, take_share
from shampoo_ref.runtime.screen import check_capacity
from shampoo_ref.runtime.signals import HeldSignals, StepLock
from shampoo_ref.runtime.stages import CARRY
from shampoo_ref.runtime.state import ParameterState, State, collect, state_device, templates

type Flat = dict[str, Any]


def has_many_processes() -> bool:
    distributed = torch.distributed
    if not (distributed.is_available() and distributed.is_initialized()):
        return False
    return distributed.get_world_size() > 1


class Store:
    """The methods, the parameters' slots and the state. Hold `lock` to use it."""

    def __init__(self, method_class: type[Method], process_group: Any = None) -> None:
        self.method_class, self.lock = method_class, StepLock()
        self.methods: list[Method] = []
        self.slots: dict[Tensor, Slot] = {}
        self.members: dict[Tensor, int] = {}
        self.divisions = Divisions(process_group)
        self._listed: list[list[Tensor]] = []  # By group.
        self._seen: list[groups.Group] = []
        self._signature: list[Any] = []
        self._capacity_checked = False
        self.replace({})

    def __getstate__(self) -> dict[str, Any]:
        """The optimizer carries the state beside this, in Torch's form."""
        return vars(self) | {"state": State(()), "flats": {}, "shown": {}}

    def replace(self, flats: Mapping[Any, Flat], state: State | None = None) -> None:
        self.state = state or State(tuple(self.slots.values()))
        self.flats: dict[Any, Flat] = dict(flats)  # With whatever a wrapper has put there.
        self.shown: dict[Tensor, _Shown] = {}
        self.deleted: set[Tensor] = set()  # From `optimizer.state`, since the last step.
        self.is_untouched = not (flats or state)
        self.consolidated: dict[str, Any] | None = None

    # The groups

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
            with HeldSignals():
                self._place(methods, groups.place(param_groups, methods, self.slots), successors)
                self._listed, self._signature, self.methods = listed, signature, methods
        self.methods = methods

    def device_of(self, param: Tensor, slot: Slot | None = None) -> Any:
        """That of its state."""
        group = (slot or self.slots[param]).group
        return state_device(BACKEND, self.methods[group], local(param).device)

    def _place(
        self,
        methods: Sequence[Method],
        slots: dict[Tensor, Slot],
        successors: Mapping[Tensor, Tensor],
    ) -> None:
        check_slots(methods, slots)
        divided = self.divisions.assign(methods, slots)
        for param, division in divided.items():
            slots[param] = slots[param]._replace(share=division.shares[division.team.rank])
        self._capacity_checked = False
        if not has_many_processes():  # With many, `distribute` may yet make the state fit.
            self._check_capacity(methods, slots)
        self.take_in()
        held = {param: self.state.held(member) for param, member in self.members.items()}
        for old, new in successors.items():
            held[new] = self._inherit(old, slots[new], new)
        state = State(tuple(slots.values()), torn=self.state.torn, logbook=self.state.logbook)
        for member, (param, slot) in enumerate(slots.items()):
            its = held.get(param)
            if its:
                state.put(member, its._replace(regions=follow_dtype(slot, its.regions)))
        self.withdraw_views()
        for old, new in successors.items():
            if held[new] and old in self.flats:
                self.flats[new] = self.flats[old]
        for param in self.slots.keys() - slots.keys():
            self.flats.pop(param, None)
        self.state, self.slots, self.consolidated = state, slots, None
        self.members = {param: member for member, param in enumerate(slots)}
        self.divisions.by_param, self.divisions.compared = divided, False

    def _inherit(self, old: Tensor, slot: Slot, param: Tensor) -> ParameterState | None:
        """The state follows weights that are resharded, as by accelerate. A new layer has none."""
        held, before = self.state.held(self.members[old]), self.slots[old]
        if not (held and held.steps and self.divisions.is_resharding(old, param)):
            return None
        if before.share == slot.share:
            return held
        if before != before.whole():
            raise RuntimeError(
                f"parameter {slot.name!r} was replaced by one that is divided in another way. Save "
                "the optimizer before you replace it, and load that into a new one"
            )
        return take_share(BACKEND, slot, held, self.device_of(param, slot))

    def _check_capacity(self, methods: Sequence[Method], slots: Mapping[Tensor, Slot]) -> None:
        if not self._capacity_checked:
            require_room(methods, slots)
            self._capacity_checked = True

    # The state

    @contextlib.contextmanager
    def for_a_step(self) -> Iterator[State]:
        """Hold signals around it."""
        self._check_capacity(self.methods, self.slots)
        self.take_in()
        self._drop_unheld_views()
        self.deleted, self.is_untouched, self.consolidated = set(), False, None
        try:
            yield self.state
        finally:
            for param in list(self.shown):
                self._put_views(param)

    def allocate(self, param: Tensor) -> None:
        """Give a trainable parameter its first state, if it has none."""
        member, slot = self.members[param], self.slots[param]
        if param.requires_grad and not self.state.held(member):
            self._check_capacity(self.methods, self.slots)
            collect(self.state, BACKEND, self.methods[slot.group], member, self.device_of(param))
            self.is_untouched = False

    def show(self, param: Any) -> Flat:
        """The parameter's flat dict, with views of any state that it has. Hold signals."""
        flat = self.flats.setdefault(param, LiveFlat())
        if param in self.members and param not in self.shown and "step" not in flat:
            self._put_views(param)
        return flat

    def release(self, param: Any) -> None:
        """Let go of the parameter's arrays. From now on, its flat dict says what its state is."""
        if param in self.members:
            self.state.require_idle()
            self.shown.pop(param, None)
            self.state.forget(self.members[param])

    def take_in(self) -> None:
        """Check what has been assigned to the flat dicts, and make it the state."""
        if not self.flats:
            return
        with HeldSignals():
            if self.shown:  # The user may have written into the views.
                self.state.forget_norms()
            for param, flat in self.flats.items():
                if param not in self.members or self._is_as_shown(param):
                    continue
                if "step" in flat:
                    slot = self.slots[param]
                    held, others = unflatten(self.methods[slot.group], slot, flat)
                    self.state.put(self.members[param], held)
                    self.shown[param] = _Shown.of(held.steps, without(flat, *others))
                elif param in self.shown:
                    self.release(param)

    def withdraw_views(self) -> None:
        """Before the state is replaced. Hold signals."""
        for param, shown in self.shown.items():
            for key in shown.views:
                self.flats[param].pop(key, None)
        self.shown = {}

    def hand_over(self) -> dict[Any, Flat]:
        """The whole state, in arrays of their own, into which no later step writes."""
        is_idle = not self.state.is_stepping
        with HeldSignals():
            if is_idle:
                self.take_in()
                self.state.drop_stacks()
            found = {key: dict(flat) for key, flat in self.flats.items()}
            for param, member in self.members.items():
                self.allocate(param)
                held = self.state.held(member)
                if not held:
                    continue
                regions = tuple(_on_their_own(entries, is_idle) for entries in held.regions)
                held = held._replace(regions=regions)
                if is_idle:  # The arrays move, so that saving takes no second copy of the state.
                    self.state.put(member, held)
                    if param in self.shown:
                        self._put_views(param)
                flat = flatten(self.slots[param], held, self.device_of(param))
                found[param] = found.get(param, {}) | flat
        return found

    def _put_views(self, param: Tensor) -> None:
        held, flat = self.state.held(self.members[param]), self.flats[param]
        if held:
            views = flatten(self.slots[param], held, self.device_of(param))
            self.shown[param] = _Shown.of(held.steps, views)
            flat.update(views)
            if isinstance(flat, LiveFlat):
                flat.store, flat.param, flat.ours = self, param, frozenset(views)

    def _drop_unheld_views(self) -> None:
        """Each step renews the views in the flat dicts, but only in those that the user holds."""
        for param in [x for x in self.shown if isinstance(self.flats[x], LiveFlat)]:
            original = weakref.ref(self.flats[param])
            self.flats[param] = LiveFlat(without(self.flats[param], *self.shown[param].views))
            still_held = original()
            if still_held is None:
                del self.shown[param]
            else:
                self.flats[param] = still_held

    def _is_as_shown(self, param: Tensor) -> bool:
        if param not in self.shown:
            return False
        (steps, views, addresses), flat = self.shown[param], self.flats[param]
        is_same = all(flat.get(key) is view for key, view in views.items())
        is_in_place = _Shown.of(steps, views).addresses == addresses
        return is_same and is_in_place and int(flat["step"]) == steps


class _Shown(NamedTuple):
    """What was put in a flat dict. Assigning to a tensor's `data` changes only its address."""

    steps: int
    views: Flat
    addresses: list[int]

    @classmethod
    def of(cls, steps: int, views: Flat) -> "_Shown":
        tensors = [view for view in views.values() if isinstance(view, Tensor)]
        return cls(steps, views, [tensor.data_ptr() for tensor in tensors])


def check_slots(methods: Sequence[Method], slots: Mapping[Tensor, Slot]) -> None:
    for param, slot in slots.items():
        check_layout(param, slot.name)
        if param.requires_grad:
            guards.check_array(BACKEND, param, slot.name)
            for entries in templates(methods[slot.group], slot):  # The method may refuse it.
                for name in sorted(entries.keys() & {"step", "shape"}):
                    raise ValueError(f"Torch's state has {name!r} already: rename that entry")


def require_room(methods: Sequence[Method], slots: Mapping[Tensor, Slot]) -> None:
    trainable = [param for param in slots if param.requires_grad]
    check_capacity(BACKEND, methods, [slots[param] for param in trainable], trainable)


def _on_their_own(entries: dict[str, Tensor], may_keep: bool) -> dict[str, Tensor]:
    """Saving a view would save its whole stack."""
    return {
        name: x if may_keep and x.untyped_storage().nbytes() == x.nbytes else x.clone()
        for name, x in entries.items()
    }


class LiveFlat(dict[str, Any]):
    """Lightning moves each tensor in turn. The old one is then freed, and offloaded state stays."""

    store: Store | None = None
    param: Tensor
    ours: frozenset[str]

    def __setitem__(self, key: str, value: Any) -> None:
        store, old = self.store, self.get(key)
        if store and key in self.ours and value is not old:
            with store.lock:
                if store.flats.get(self.param) is self:
                    is_offloaded = store.device_of(self.param) != local(self.param).device
                    if is_offloaded and isinstance(value, Tensor) and isinstance(old, Tensor):
                        value = value.to(old.device)
                    with HeldSignals():
                        store.release(self.param)
        super().__setitem__(key, value)

    def __reduce__(self) -> Any:
        """A copy is an ordinary mapping, of a type that `torch.load` accepts."""
        return OrderedDict, (), None, None, iter(self.items())

    def __deepcopy__(self, memo: dict[int, Any]) -> Flat:
        with self.store.lock if self.store else contextlib.nullcontext():
            return copy.deepcopy(dict(self), memo)


def flatten(slot: Slot, state: ParameterState, device: Any) -> dict[str, Any]:
    shape = torch.tensor(slot.tiling.shape, dtype=torch.int64, device=device)
    return {"step": torch.tensor(state.steps), "shape": shape} | {
        _key(name, number): array
        for number, region in enumerate(state.regions)
        for name, array in region.items()
    }


def unflatten(
    method: Method, slot: Slot, flat: dict[str, Any]
) -> tuple[ParameterState, dict[str, Any]]:
    """The checked state in `flat`, and whatever else a wrapping optimizer has put there."""
    check_shape(slot, saved_shape(slot, flat))
    state, rest = take_entries(method, slot, flat, len(slot.share))
    state = state._replace(regions=follow_dtype(slot, state.regions))
    check_entries(method, slot, state)
    return state, rest


def saved_shape(slot: Slot, flat: dict[str, Any]) -> Shape:
    missing = {"shape", "step"} - flat.keys()
    if missing:
        raise CheckpointError(f"the state of parameter {slot.name!r} lacks {min(missing)!r}")
    return slot.tiling.shape if flat["shape"].is_meta else tuple(flat["shape"].tolist())


def take_entries(
    method: Method, slot: Slot, flat: dict[str, Any], count: int
) -> tuple[ParameterState, dict[str, Any]]:
    """Whatever `flat` has of our entries, for this many regions, and the rest of it."""
    rest = {key: value for key, value in flat.items() if key not in ("shape", "step")}
    names = dict.fromkeys(name for entries in templates(method, slot) for name in (*entries, CARRY))
    regions = tuple(
        {name: rest.pop(_key(name, number)) for name in names if _key(name, number) in rest}
        for number in range(count)
    )
    return ParameterState(int(flat["step"]), regions), rest


def _key(name: str, region: int) -> str:
    return f"{name}:{region}" if region else name
