"""The `torch.optim.Optimizer` behind every algorithm."""

import operator
import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Generic, ParamSpec, cast

import torch
from torch.optim.optimizer import ParamsT

from shampoo_ref import engine, guards
from shampoo_ref.adapters.torch import groups
from shampoo_ref.adapters.torch.backend import TorchBackend
from shampoo_ref.adapters.torch.exposed import StateView, flatten, unflatten
from shampoo_ref.adapters.torch.updates import add_updates
from shampoo_ref.checkpoint import Checkpoint, CheckpointError, capture, check_finite, restore
from shampoo_ref.options import specialize
from shampoo_ref.stages import Method
from shampoo_ref.state import Slot, State, initial_state, unstack
from shampoo_ref.summary import Summary, summarize

P = ParamSpec("P")

_BACKEND = TorchBackend()


class Optimizer(torch.optim.Optimizer, Generic[P]):
    """Any option may differ by group. Schedulers may rewrite lr, betas and weight_decay.

    The state is in one of two forms: stacked in `_stacked` while stepping, or per parameter in
    `_exposed` once something has looked at `state`.
    """

    method_class: ClassVar[type[Method]]

    def __init__(self, params: ParamsT, *args: P.args, **options: P.kwargs) -> None:
        self._methods: list[Method] = []
        self._listed: list[torch.Tensor] = []
        self._slots: dict[torch.Tensor, Slot] = {}
        super().__init__(params, groups.defaults(self.method_class.create(*args, **options)))

    @property
    def state(self) -> Any:
        return StateView(self._expose)

    @state.setter
    def state(self, value: Mapping[Any, Any]) -> None:
        self._exposed: dict[Any, Any] = defaultdict(dict, value)
        self._stacked: State | None = None
        self._all_exposed = False

    @property
    def skipped_steps(self) -> int:
        """How many steps `on_nonfinite="skip"` has skipped."""
        return int(self.param_groups[0]["skipped_steps"])

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        groups.check_for_typos(self.method_class, param_group)
        method = groups.read_method(self.method_class, self.defaults | param_group)
        super().add_param_group(param_group)
        # `torch.load` refuses NumPy scalars. A tensor lr stays, as its owner may write into it.
        for name, value in method.values().items():
            if not isinstance(param_group[name], torch.Tensor):
                param_group[name] = value
        try:
            self._follow_groups()
        except Exception:
            self.param_groups.pop()
            raise

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step. If it raises, no parameter and no state has changed."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step()
        return loss

    def summary(self) -> Summary:
        """Each trainable parameter's blocks, factor sizes and state memory."""
        self._follow_groups()
        trainable = [slot for param, slot in self._slots.items() if param.requires_grad]
        return summarize(self._methods, trainable)

    def checkpoint(self) -> Checkpoint:
        """A copy of the state, which any backend can restore."""
        self._expose()
        return capture(_BACKEND, self._methods, self._stack())

    def restore(self, saved: Checkpoint) -> None:
        slots, devices = self._stack().slots, [param.device for param in self._slots]
        self._commit(restore(_BACKEND, self._methods, slots, devices, saved))

    def save(self, path: str | os.PathLike[str]) -> None:
        self.checkpoint().save(path)

    def load(self, path: str | os.PathLike[str]) -> None:
        self.restore(Checkpoint.load(path))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As Torch's, but checked first, and with no cast to the parameters' dtype."""
        loaded: dict[Any, Any] = {}

        def take_state(_: Any, hooked: dict[str, Any]) -> dict[str, Any]:
            loaded.update(self._read_state(hooked))
            saved_groups = [self.defaults | group for group in hooked["param_groups"]]
            return {"param_groups": saved_groups, "state": {}}

        def give_state(_: Any) -> None:
            self.state = loaded

        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(give_state, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        state = dict(self._expose())
        kept = {name: vars(self)[name] for name in ("_methods", "_listed", "_slots")}
        return super().__getstate__() | kept | {"state": state}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.state = state["state"]
        super().__setstate__({name: value for name, value in state.items() if name != "state"})

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.no_grad()
    def _step(self) -> None:
        state = self._stack()
        params = list(self._slots)
        grads = [param.grad for param in params]
        state = self._stacked = engine.prepare(_BACKEND, self._methods, state, params, grads)
        staged = engine.stage(_BACKEND, self._methods, state, params, grads)
        if staged.error:
            self._commit(engine.refuse(self._methods, state, staged.error))
        else:
            self._commit(staged.state)
            add_updates(_BACKEND, state.slots, params, staged.regions)

    def _commit(self, state: State) -> None:
        self._stacked = state
        self.param_groups[0]["skipped_steps"] = state.skipped_steps

    def _follow_groups(self) -> None:
        """Catch up with `param_groups`, which schedulers and wrappers write to directly."""
        methods = list(map(groups.refresh_method, self._methods, self.param_groups))
        added = self.param_groups[len(methods) :]
        methods += [groups.read_method(self.method_class, group) for group in added]
        listed = [param for group in self.param_groups for param in group["params"]]
        if len(listed) != len(self._listed) or not all(map(operator.is_, listed, self._listed)):
            slots = groups.place(self.param_groups, methods, self._slots)
            trainable = {param: slot for param, slot in slots.items() if param.requires_grad}
            for param, slot in trainable.items():
                guards.check_array(_BACKEND, param, slot.name)
            devices = [param.device for param in trainable]
            guards.check_capacity(_BACKEND, methods, list(trainable.values()), devices)
            self._unstack()
            self._slots, self._listed, self._all_exposed = slots, listed, False
        self._methods = methods

    def _stack(self) -> State:
        """The state in the core's form."""
        self._follow_groups()
        if self._stacked is None:
            loose, others = {}, {}
            for member, (param, slot) in enumerate(self._slots.items()):
                flat = self._exposed.get(param, {})
                if "step" in flat:
                    loose[member], others[param] = unflatten(self._methods[slot.group], slot, flat)
            self._exposed.update(others)
            self._all_exposed = False
            self._stacked = State(tuple(self._slots.values()), (), loose, self.skipped_steps)
        return self._stacked

    def _unstack(self) -> None:
        if self._stacked is not None:
            params = list(self._slots)
            for member, held in unstack(_BACKEND, self._stacked).items():
                self._exposed[params[member]].update(flatten(self._stacked.slots[member], held))
            self._stacked = None

    def _expose(self) -> dict[Any, Any]:
        """The state in Torch's form, for every trainable parameter.

        Distributed checkpoints load into existing entries, and fake a step if there are none.
        """
        if not self._all_exposed:
            self._follow_groups()
            self._unstack()
            for param, slot in self._slots.items():
                if param.requires_grad and "step" not in self._exposed[param]:
                    fresh = initial_state(_BACKEND, self._methods[slot.group], slot, param.device)
                    self._exposed[param].update(flatten(slot, fresh))
            self._all_exposed = True
        return self._exposed

    def _read_state(self, state_dict: dict[str, Any]) -> dict[Any, Any]:
        """A checked copy of the saved state, on each parameter's device."""
        if missing := {"param_groups", "state"} - state_dict.keys():
            raise CheckpointError(
                f"this is not an optimizer's state dict: it lacks {min(missing)!r}"
            )
        self._follow_groups()
        params = groups.match_saved(self.param_groups, self._methods, state_dict["param_groups"])
        loaded = dict(state_dict["state"])
        for key, param in params.items():
            if flat := loaded.pop(key, None):
                slot = self._slots[param]
                saved, others = unflatten(self._methods[slot.group], slot, flat)
                regions = tuple(
                    {name: _BACKEND.move(array, param.device) for name, array in region.items()}
                    for region in saved.regions
                )
                check_finite(_BACKEND, slot, regions)
                loaded[param] = others | flatten(slot, saved._replace(regions=regions))
        return loaded


def from_method(method: Callable[P, Method]) -> type[Optimizer[P]]:
    """A Torch optimizer class that takes the parameters, then the method's options."""
    return specialize(Optimizer, cast(type[Method], method), "shampoo_ref.adapters.torch")
