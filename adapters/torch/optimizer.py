"""The `torch.optim.Optimizer` behind every algorithm."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Self, cast

import torch
from torch.optim.optimizer import ParamsT

from shampoo_ref.adapters.torch import groups, saving
from shampoo_ref.adapters.torch.backend import BACKEND
from shampoo_ref.adapters.torch.distributed.model import DistributedModel
from shampoo_ref.adapters.torch.distributed.ranks import is_sharded
from shampoo_ref.adapters.torch.groups import LiveGroup, unpack_copy
from shampoo_ref.adapters.torch.state import (
    LiveFlat,
    Store,
    check_slots,
    has_many_processes,
    require_room,
)
from shampoo_ref.adapters.torch.view import StateView
from shampoo_ref.algorithms.declarations import POSITIVE, specialize, without
from shampoo_ref.algorithms.method import Method
from shampoo_ref.runtime import foreign
from shampoo_ref.runtime.model import Extras, InPlaceModel
from shampoo_ref.runtime.run import Run, Stateful
from shampoo_ref.runtime.signals import HeldSignals
from shampoo_ref.runtime.state import State
from shampoo_ref.runtime.step import take_step

# As in torch.optim. The public `torch.compiler.disable` would import the whole compiler.
_not_compiled: Any = getattr(torch, "_disable_dynamo", None) or torch.compiler.disable

# A distributed checkpoint would load nothing into an empty state. For want of this key, it raises.
_EMPTY = "this state dict is empty, so load through get_state_dict"


class Optimizer[**P](Stateful, torch.optim.Optimizer):
    """Any option may differ by group. Schedulers may rewrite lr, betas and weight_decay."""

    method_class: ClassVar[type[Method]]

    def __init__(self, params: ParamsT, *args: P.args, **options: P.kwargs) -> None:
        self._store = Store(self.method_class)
        defaults = groups.defaults(self.method_class.create(*args, **options))
        lr = options.get("lr", args[0] if args else None)
        if isinstance(lr, torch.Tensor):
            defaults["lr"] = lr  # Its owner may write into it.
        super().__init__(params, defaults)
        self._current()

    @property
    def state(self) -> Any:
        return StateView(self._store, self._current)

    @state.setter
    def state(self, value: Mapping[Any, Any]) -> None:
        with self._store.lock:
            self._store.state.require_idle()
            self._store.replace(dict(value.items()))

    @property
    def skipped_steps(self) -> int:
        """How many steps `on_nonfinite="skip"` has skipped."""
        return int(self.param_groups[0]["skipped_steps"])

    @property
    def patience(self) -> float:
        """The seconds that a rank waits for the others to make the same call, before it raises."""
        return self._store.divisions.patience

    @patience.setter
    def patience(self, seconds: float) -> None:
        if not POSITIVE.accepts(seconds):
            raise ValueError(f"patience must be {POSITIVE.allowed}; got {seconds!r}")
        self._store.divisions.patience = seconds

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        unpack_copy(self.method_class, param_group)
        groups.refuse_ignored(self.method_class, param_group)
        foreign.refuse_typos(self.method_class, param_group)
        method = groups.read_method(self.method_class, self.defaults | param_group.copy())
        super().add_param_group(param_group)
        # `torch.load` refuses NumPy scalars.
        for name, value in method.values().items():
            if not isinstance(param_group[name], torch.Tensor):
                param_group[name] = value
        try:
            self._check_last_group(method)
        except Exception:
            self.param_groups.pop()
            raise

    def distribute(self, process_group: Any = None) -> Self:
        """Under DDP, divide the blocks among the group's ranks (by default, all), and return self.

        Each rank then keeps state only for its own blocks. Every rank must call `step`,
        `state_dict`, `checkpoint` and `save`. DTensor parameters are divided without this call.
        """
        if not torch.distributed.is_initialized():
            raise RuntimeError("call torch.distributed.init_process_group before distribute")
        if process_group is not None and torch.distributed.get_rank(process_group) < 0:
            raise ValueError("this rank is not in the process group: give each rank its own group")
        self._store.take_in()
        if any(self._store.state.steps.values()):
            raise RuntimeError("call distribute before the first step, and before loading state")
        patience, group = self.patience, process_group or torch.distributed.group.WORLD
        self._store = Store(self.method_class, group)
        self.patience = patience
        self._current()
        return self

    def step(
        self, closure: Callable[[], Any] | None = None, *, extras: Mapping[str, Any] | None = None
    ) -> Any:
        """Take one step, whole or not at all.

        `extras` has the further inputs that a variant asks for. Give each that is an array as a
        list in the parameters' order, or as a dict by parameter or by name.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step(extras)
        return loss

    def consolidate_state_dict(self) -> None:
        """Gather the state on rank 0's host. Every rank must call this.

        Rank 0 can then call `state_dict` alone, once, before the next step.
        """
        with self._store.lock:
            store = self._current()
            if any(map(is_sharded, store.slots)):
                raise TypeError("a DTensor's state stays sharded: call state_dict on every rank")
            if store.divisions.by_param:
                store.consolidated = None
                store.divisions.meet("consolidate_state_dict")
                gathered = self._state_dict("first")
                is_first = all(each.team.rank == 0 for each in store.divisions.by_param.values())
                store.consolidated = gathered if is_first else None

    def state_dict(self) -> dict[str, Any]:
        """State that is divided or offloaded is empty until it is first used, as AdamW's is."""
        with self._store.lock:
            store = self._current()
            store.state.require_whole()
            if store.consolidated is not None:
                ready, store.consolidated = store.consolidated, None
                return ready
            # accelerate would move a whole first state to each parameter's device.
            is_elsewhere = any(store.device_of(param) != param.device for param in store.slots)
            if store.is_untouched and (has_many_processes() or is_elsewhere):
                empty = self._state_dict(None)
                empty["param_groups"][0][_EMPTY] = True
                return empty
            store.divisions.meet("state_dict")
            return self._state_dict("shards")

    # Both go through hooks of their own, so that the user's hooks see the whole state.

    def _state_dict(self, to: str | None) -> dict[str, Any]:
        def fill(_: Any, state_dict: dict[str, Any]) -> None:
            saving.fill_state_dict(self._store, self.param_groups, state_dict, to)

        with self.register_state_dict_post_hook(fill, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As Torch's, but checked first, and with no cast to the parameters' dtype."""
        loaded: dict[Any, Any] = {}

        def take_state(_: Any, hooked: dict[str, Any]) -> dict[str, Any]:
            saved_groups, state = saving.read_state_dict(self._current(), self.param_groups, hooked)
            loaded.update(state)
            return {"param_groups": [without(group, _EMPTY) for group in saved_groups], "state": {}}

        def install(_: Any) -> None:
            with HeldSignals():
                self._store.replace({key: LiveFlat(flat) for key, flat in loaded.items()})

        with (
            self._store.lock,
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(install, prepend=True),
        ):
            self._store.state.require_idle()
            super().load_state_dict(state_dict)

    def __setattr__(self, name: str, value: Any) -> None:
        if "method_class" in vars(type(self)):  # A subclass may have attributes of its own.
            if name in self.method_class.declarations():
                raise TypeError(f"{name} is set in each of param_groups, not on the optimizer")
            foreign.refuse_ignored(self.method_class, {name: value})
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        with self._store.lock:
            store = self._current()
            store.state.require_whole()
            return super().__getstate__() | {"state": store.hand_over(), "_store": store}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: value for name, value in state.items() if name != "state"})
        self.state = state["state"]

    def _current(self) -> Store:
        """The store, caught up with the groups. It stays as it is while a step is under way."""
        with self._store.lock:
            if not self._store.state.is_stepping:
                self._follow_groups(strict=False)
            return self._store

    def _follow_groups(self, strict: bool) -> None:
        for number, group in enumerate(self.param_groups):
            if isinstance(group, LiveGroup):
                group.follow_given()
            else:
                self.param_groups[number] = LiveGroup(self.method_class, group)
        self._store.follow(self.param_groups, strict)

    def _check_last_group(self, method: Method) -> None:
        """In one process it is checked alone, so that adding many groups takes linear time."""
        if has_many_processes():
            self._current()
            return
        *earlier, last = self.param_groups
        self.param_groups[-1] = LiveGroup(self.method_class, last)
        slots = groups.place([last], [method], {}, sum(len(group["params"]) for group in earlier))
        check_slots([method], slots)
        require_room([method], slots)

    @contextlib.contextmanager
    def _run(self, call: str) -> Iterator[Run]:
        with self._store.lock:
            store = self._current()
            if call:
                store.take_in()
                store.state.require_whole()
                store.divisions.meet(call)
            store.state.skipped_steps = self.skipped_steps
            yield saving.TorchRun(store)

    def _replace_state(self, state: State) -> None:
        store = self._store
        store.state.require_idle()
        with HeldSignals():
            store.withdraw_views()
            store.replace({key: x for key, x in store.flats.items() if "step" not in x}, state)
            self.param_groups[0]["skipped_steps"] = state.skipped_steps

    @_not_compiled  # type: ignore[untyped-decorator]
    def _step(self, given: Mapping[str, Any] | None) -> None:
        store = self._store
        with HeldSignals() as signals, store.lock, torch.no_grad():
            store.state.require_idle()
            self._follow_groups(strict=True)
            extras, params = Extras.read(store.methods[0], given, self._in_order), list(store.slots)
            with store.for_a_step() as state:
                state.skipped_steps = self.skipped_steps
                if store.divisions.by_param:
                    # No signal is let through: an exception would leave the other ranks waiting.
                    shared = DistributedModel(store.methods, state, params, store.divisions, extras)
                    take_step(shared.methods, state, shared)
                else:
                    model = InPlaceModel(BACKEND, state, params, [x.grad for x in params], extras)
                    take_step(store.methods, state, model, signals)
                self.param_groups[0]["skipped_steps"] = state.skipped_steps

    def _in_order(self, arrays: Any) -> list[Any]:
        """One extra's tensors, for each parameter. One with no gradient needs none."""
        slots = self._store.slots
        if isinstance(arrays, Mapping):
            known = {*slots, *(slot.name for slot in slots.values())}
            for key in arrays:
                if isinstance(key, str) and key not in known:
                    raise ValueError(f"an extra has a tensor for {key!r}, which is not a parameter")
            return [arrays.get(param, arrays.get(slot.name)) for param, slot in slots.items()]
        is_one = isinstance(arrays, torch.Tensor) or not isinstance(arrays, Iterable)
        listed = [arrays] if is_one else list(arrays)
        if len(listed) != len(slots):
            raise ValueError(f"an extra has {len(listed)} tensors for {len(slots)} parameters")
        return listed


def from_method[**P](method: Callable[P, Method]) -> type[Optimizer[P]]:
    """A Torch optimizer class that takes the parameters, then the method's options."""
    return specialize(Optimizer, cast(type[Method], method), "shampoo_ref.adapters.torch")
