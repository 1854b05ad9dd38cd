"""Record a Torch run for `shampoo-ref replay`."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.parameter import is_lazy

from shampoo_ref.adapters.torch import Optimizer
from shampoo_ref.adapters.torch.groups import name_parameters
from shampoo_ref.algorithms.declarations import as_builtin
from shampoo_ref.conformance.replay.recording import BFLOAT16, FORMAT_VERSION, SCHEDULED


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
    library, it records lr, betas and weight_decay: give `replay` the other options.
    """
    if any(state.get("step", bool(state)) for state in optimizer.state.values()):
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
                np.savez(file, version=FORMAT_VERSION, **recorder.arrays)


class _Recorder:
    def __init__(
        self, optimizer: torch.optim.Optimizer, steps: int, only: Callable[[str], object]
    ) -> None:
        self.arrays: dict[str, Any] = defaultdict(list)
        self._optimizer, self._steps_left, self._only = optimizer, steps, only
        self._pending: dict[str, dict[str, Any]] = {}
        self._skipped = self._count_skipped()

    def before_step(self, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # An optimizer may overwrite the gradient, so read it now, unless a closure is to come.
        has_closure = any(map(callable, (*args, *kwargs.values())))
        self._pending = {
            name: {"params": _copy(param), "grads": None if has_closure else _copy(param.grad)}
            | {option: as_builtin(group[option]) for option in SCHEDULED if option in group}
            for name, param, group in self._parameters()
        }

    def after_step(self, *_: Any) -> None:
        skipped, self._skipped = self._skipped, self._count_skipped()
        if skipped != self._skipped:
            return
        for name, param, group in self._parameters():
            if param.grad is not None:
                entries = self._pending[name] | {"after": _copy(param)}
                if entries["grads"] is None:
                    entries["grads"] = _copy(param.grad)
                for kind, value in entries.items():
                    self.arrays[f"{kind}/{name}"].append(value)
                self.arrays.update({f"{key}/{name}": value for key, value in self._fixed(group)})
        self._steps_left -= 1

    def _parameters(self) -> Iterator[tuple[str, torch.Tensor, dict[str, Any]]]:
        groups = self._optimizer.param_groups
        for param, (number, name) in (
            name_parameters(groups).items() if self._steps_left > 0 else ()
        ):
            if param.requires_grad and not is_lazy(param) and self._only(name):
                yield name, param, groups[number]

    def _fixed(self, group: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        """The algorithm and its other options, where the optimizer is one of ours."""
        if isinstance(self._optimizer, Optimizer):
            method_class = self._optimizer.method_class
            yield "algorithm", method_class.function_name()
            for option in method_class.declarations():
                if option not in SCHEDULED and group[option] is not None:
                    yield option, as_builtin(group[option])

    def _count_skipped(self) -> int:
        return getattr(self._optimizer, "skipped_steps", 0)


def _copy(tensor: torch.Tensor | None) -> NDArray[Any] | None:
    if tensor is None:
        return None
    on_host = tensor.detach().to("cpu", copy=True)
    if on_host.dtype == torch.bfloat16:
        return on_host.view(torch.int16).numpy().view(BFLOAT16)
    return on_host.numpy()
