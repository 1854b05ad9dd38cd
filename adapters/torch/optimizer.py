"""The `torch.optim.Optimizer` behind every algorithm."""

import os
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self, cast

import torch
from torch.optim.optimizer import ParamsT

from shampoo_ref.adapters.torch import groups, inspection, saving
from shampoo_ref.adapters.torch.backend import BACKEND
from shampoo_ref.adapters.torch.distributed.model import DistributedModel
from shampoo_ref.adapters.torch.distributed.tensors import is_sharded
from shampoo_ref.adapters.torch.exposed import StateView
from shampoo_ref.adapters.torch.group_format import LiveGroup, unpack_copy
from shampoo_ref.adapters.torch.store import Store, has_many_processes
from shampoo_ref.algorithms.declarations import POSITIVE, specialize, without
from shampoo_ref.algorithms.method import Method
from shampoo_ref.runtime import foreign
from shampoo_ref.runtime.checkpoint import Checkpoint
from shampoo_ref.runtime.fork import Fork, fork
from shampoo_ref.runtime.model import InPlaceModel
from shampoo_ref.runtime.resume import restore
from shampoo_ref.runtime.run_step import take_step
from shampoo_ref.runtime.signals import HeldSignals
from shampoo_ref.runtime.summary import Summary, summarize

# A distributed checkpoint would load nothing into an empty state. For want of this key, it raises.
_EMPTY = "this state dict is empty, so load through get_state_dict"


class Optimizer[**P](torch.optim.Optimizer):
    """Any option may differ by group. Schedulers may rewrite lr, betas and weight_decay."""

    method_class: ClassVar[type[Method]]

    def __init__(self, params: ParamsT, *args: P.args, **options: P.kwargs) -> None:
        self._store = Store(self.method_class)
        defaults = groups.defaults(self.method_class.create(*args, **options))
        if isinstance(lr := options.get("lr", args[0] if args else None), torch.Tensor):
            defaults["lr"] = lr  # Its owner may write into it.
        super().__init__(params, defaults)

    @property
    def state(self) -> Any:
        return {} if self._store.hides_state else StateView(lambda: self._current().expose())

    @state.setter
    def state(self, value: Mapping[Any, Any]) -> None:
        self._store.replace(dict(value))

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
            self._current()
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
        if self._store.has_progress():
            raise RuntimeError("call distribute before the first step, and before loading state")
        patience, group = self.patience, process_group or torch.distributed.group.WORLD
        self._store = Store(self.method_class, group)
        self.patience = patience
        self._current()
        return self

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step, whole or not at all. Signal handlers wait until it has ended."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step()
        return loss

    def summary(self) -> Summary:
        """Each trainable parameter's blocks, factor sizes and state memory, in this process."""
        store = self._current()
        return summarize(
            store.methods, [s for param, s in store.slots.items() if param.requires_grad]
        )

    def checkpoint(self) -> Checkpoint:
        """A copy of the state, which any backend can restore."""
        return saving.checkpoint(self._current(), self.skipped_steps)

    def restore(self, saved: Checkpoint, strict: bool = True) -> Fork | None:
        """Without `strict`, fork a run that had other options, and report what was kept."""
        store, report = self._current(), None
        if not strict:
            saved, report = fork(store.methods, list(store.slots.values()), saved)
        devices = list(map(store.device_of, store.slots))
        store.stacked = restore(BACKEND, store.methods, store.stack().slots, devices, saved)
        self.param_groups[0]["skipped_steps"] = saved.skipped_steps
        store.consolidated, store.logbook = None, {}
        return report

    def save(self, path: str | os.PathLike[str]) -> None:
        self.checkpoint().save(path)

    def load(self, path: str | os.PathLike[str], strict: bool = True) -> Fork | None:
        return self.restore(Checkpoint.load(path), strict)

    def read(self, name: str, entry: str) -> Any:
        """A copy of an entry of the named parameter's state, in its shape or else by block."""
        return inspection.read(self._current(), name, entry)

    def metrics(self) -> dict[str, float]:
        """With `log_metrics=True`, a flat dict that describes each parameter's last step."""
        return inspection.metrics(self._current())

    def consolidate_state_dict(self) -> None:
        """Gather the state on rank 0's host. Every rank must call this.

        Rank 0 can then call `state_dict` alone, once, before the next step.
        """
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
        store = self._current()
        store.require_whole()
        if (ready := store.consolidated) is not None:
            store.consolidated = None
            return ready
        # accelerate would move a whole first state to each parameter's device.
        is_elsewhere = any(store.device_of(param) != param.device for param in store.slots)
        if not (store.is_untouched and (has_many_processes() or is_elsewhere)):
            store.divisions.meet("state_dict")
            return self._state_dict("shards")
        store.hides_state = True
        try:
            empty = self._state_dict("shards")
        finally:
            store.hides_state = False
        empty["param_groups"][0][_EMPTY] = True
        return empty

    # Both go through hooks of their own, so that the user's hooks see the whole state.

    def _state_dict(self, to: str) -> dict[str, Any]:
        def gather(_: Any, state_dict: dict[str, Any]) -> None:
            saving.gather_state_dict(self._store, self.param_groups, state_dict, to)

        with self.register_state_dict_post_hook(gather, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As Torch's, but checked first, and with no cast to the parameters' dtype."""
        loaded: dict[Any, Any] = {}

        def take_state(_: Any, hooked: dict[str, Any]) -> dict[str, Any]:
            saved_groups, state = saving.read_state_dict(self._current(), self.param_groups, hooked)
            loaded.update(state)
            return {"param_groups": [without(group, _EMPTY) for group in saved_groups], "state": {}}

        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(
                lambda _: self._store.replace(loaded), prepend=True
            ),
        ):
            super().load_state_dict(state_dict)

    def __setattr__(self, name: str, value: Any) -> None:
        if "method_class" in vars(type(self)):  # A subclass may have attributes of its own.
            if name in self.method_class.declarations():
                raise TypeError(f"{name} is set in each of param_groups, not on the optimizer")
            foreign.refuse_ignored(self.method_class, {name: value})
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        self._store.require_whole()
        return super().__getstate__() | {"state": dict(self.state), "_store": self._store}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: value for name, value in state.items() if name != "state"})
        self.state = state["state"]

    def _current(self, strict: bool = False) -> Store:
        for number, group in enumerate(self.param_groups):
            if isinstance(group, LiveGroup):
                group.follow_given()
            else:
                self.param_groups[number] = LiveGroup(self.method_class, group)
        self._store.follow(self.param_groups, strict)
        return self._store

    # As in torch.optim. `torch.compiler.disable` would import the whole compiler.
    @torch._disable_dynamo  # type: ignore[attr-defined]
    def _step(self) -> None:
        with HeldSignals(), torch.no_grad():
            store = self._current(strict=True)
            state, params = store.stack(), list(store.slots)
            state.skipped_steps, store.consolidated = self.skipped_steps, None
            state.logbook = store.logbook
            if store.divisions.by_param:
                shared = DistributedModel(store.methods, state, params, store.divisions)
                take_step(shared.methods, state, shared)
            else:
                grads = [param.grad for param in params]
                take_step(store.methods, state, InPlaceModel(BACKEND, state, params, grads))
            self.param_groups[0]["skipped_steps"] = state.skipped_steps


def from_method[**P](method: Callable[P, Method]) -> type[Optimizer[P]]:
    """A Torch optimizer class that takes the parameters, then the method's options."""
    return specialize(Optimizer, cast(type[Method], method), "shampoo_ref.adapters.torch")
