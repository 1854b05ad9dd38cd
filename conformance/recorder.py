"""Record a Torch run for `shampoo-ref replay`."""

import contextlib
import json
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.parameter import is_lazy

from shampoo_ref.adapters.torch import Optimizer
from shampoo_ref.adapters.torch.groups import name_parameters
from shampoo_ref.algorithms.declarations import as_builtin
from shampoo_ref.conformance.replay.recording import BFLOAT16, BOUNDS, FORMAT_VERSION
from shampoo_ref.conformance.replay.translation import ATTRIBUTES, Settings, translate
from shampoo_ref.methods import SOAP


@contextlib.contextmanager
def record(
    optimizer: torch.optim.Optimizer,
    path: str | os.PathLike[str],
    *,
    steps: int = 50,
    only: Callable[[str], object] = lambda name: True,
) -> Iterator[None]:
    """Record an optimizer's first `steps` steps, and write them on leaving, even by an error.

    Each step holds three copies of every parameter in host memory. `only` picks parameters by
    name, or by position as a string if the optimizer has no names. Of an optimizer from another
    library, it keeps every setting, translates those that it knows, and warns of the rest.
    """
    if any(_has_stepped(param, state) for param, state in optimizer.state.items()):
        raise ValueError("this optimizer has already stepped, but a replay starts from zero state")
    recorder = _Recorder(optimizer, steps, only)
    # Opened first, so that a bad path fails before the run. Appending keeps an older file so far.
    with (
        open(path, "ab"),
        optimizer.register_step_pre_hook(recorder.before_step),
        optimizer.register_step_post_hook(recorder.after_step),
    ):
        try:
            yield
        finally:
            with open(path, "wb") as file:
                np.savez(file, version=FORMAT_VERSION, **recorder.arrays())
    if recorder.unused:
        warnings.warn(
            f"replay cannot use these settings of {type(optimizer).__name__}: "
            f"{', '.join(recorder.unused)}. If one changes the step, give replay its equivalent "
            "with --set",
            stacklevel=3,
        )


def _has_stepped(param: torch.Tensor, state: dict[str, Any]) -> bool:
    """A constructor may fill the state with flags, constants, identities or the parameter."""
    if "step" in state:
        return bool(state["step"])
    return any(
        value.unique().numel() > min(2, value.numel() - 1)
        and not torch.equal(value.to(param), param)
        for value in state.values()
        if torch.is_tensor(value) and value.shape == param.shape and value.any()
    )


class _Recorder:
    def __init__(
        self, optimizer: torch.optim.Optimizer, steps: int, only: Callable[[str], object]
    ) -> None:
        self.unused: dict[str, None] = {}
        self._optimizer, self._steps_left, self._only = optimizer, steps, only
        self._taken: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
        self._pending: dict[str, dict[str, Any]] = {}
        self._skipped = self._count_skipped()

    def before_step(
        self, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """An optimizer may overwrite the gradient, so read it now, and again after any closure."""

        def watched(closure: Any) -> Any:
            def call() -> Any:
                loss = closure()
                self._read()
                return loss

            return call if callable(closure) else closure

        self._read()
        # The first argument is the optimizer itself.
        return (*args[:1], *map(watched, args[1:])), {k: watched(v) for k, v in kwargs.items()}

    def after_step(self, *_: Any) -> None:
        skipped, self._skipped = self._skipped, self._count_skipped()
        if skipped != self._skipped:
            return
        for name, param, _group in self._parameters():
            if self._pending[name]["grads"] is not None:
                for kind, value in (self._pending[name] | {"after": _copy(param)}).items():
                    self._taken[name][kind].append(value)
        self._steps_left -= 1

    def arrays(self) -> dict[str, Any]:
        """What the file holds."""
        arrays: dict[str, Any] = {}
        for name, taken in self._taken.items():
            entries: dict[str, Any] = dict(taken)
            options, sample = entries.pop("settings"), taken["params"][0]
            if not isinstance(self._optimizer, Optimizer):
                entries["settings"] = [json.dumps(s, default=repr, skipkeys=True) for s in options]
                dtype = "bfloat16" if sample.dtype == BFLOAT16 else sample.dtype.name
                options, unused = translate(type(self._optimizer), options, dtype)
                entries |= {"unused": unused} if unused else {}
                self.unused |= dict.fromkeys(unused)
            for key in options[0]:
                values = [step.get(key) for step in options]
                if any(value is not None for value in values):
                    entries[key] = _by_step(key, values, sample.ndim)
            arrays |= {f"{key}/{name}": value for key, value in entries.items()}
        return arrays

    def _read(self) -> None:
        self._pending = {
            name: {"params": _copy(param), "grads": _copy(param.grad), "settings": self._of(group)}
            for name, param, group in self._parameters()
        }

    def _parameters(self) -> Iterator[tuple[str, torch.Tensor, dict[str, Any]]]:
        groups = self._optimizer.param_groups
        for param, (number, name) in (
            name_parameters(groups).items() if self._steps_left > 0 else ()
        ):
            if param.requires_grad and not is_lazy(param) and self._only(name):
                yield name, param, groups[number]

    def _of(self, group: dict[str, Any]) -> Settings:
        """The group's settings now. Of one of our optimizers, they are the options themselves."""
        optimizer = self._optimizer
        if not isinstance(optimizer, Optimizer):
            settings = {key: vars(optimizer)[key] for key in ATTRIBUTES if key in vars(optimizer)}
            settings |= {key: group[key] for key in group if key not in ("params", "param_names")}
            return {str(key): as_builtin(value) for key, value in settings.items()}
        method_class = optimizer.method_class
        options = {key: as_builtin(group[key]) for key in method_class.declarations()}
        options["algorithm"] = method_class.function_name()
        return options | ({"basis": "pinned"} if issubclass(method_class, SOAP) else {})

    def _count_skipped(self) -> int:
        return getattr(self._optimizer, "skipped_steps", 0)


def _by_step(option: str, values: Sequence[Any], ndim: int) -> Any:
    """One value if it never changed, or else one for each step, with NaN for None."""
    if all(value == values[0] for value in values):
        is_ragged = option == "block_size" and isinstance(values[0], tuple)
        return json.dumps(values[0]) if is_ragged else values[0]
    filled = [np.nan if value is None else value for value in values]
    if option in BOUNDS:  # Only an axis more than the parameter has can tell steps from entries.
        return np.broadcast_arrays(np.zeros((1,) * max(ndim, 1)), *filled)[1:]
    return filled


def _copy(tensor: torch.Tensor | None) -> NDArray[Any] | None:
    if tensor is None:
        return None
    on_host = tensor.detach().to("cpu", copy=True)
    if on_host.dtype == torch.bfloat16:
        return on_host.view(torch.int16).numpy().view(BFLOAT16)
    return on_host.numpy()
