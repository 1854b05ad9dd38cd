"""For Hugging Face's `Trainer`, which asks only rank 0 for the optimizer's state."""

import functools
import signal
from typing import Any

import torch
from accelerate.state import AcceleratorState
from transformers import TrainerCallback

from shampoo_ref.adapters.torch.state import has_many_processes

# In each of these, the callback of `enable_jit_checkpoint` saves if its own rank has had SIGTERM.
_PREEMPTION_EVENTS = ("on_step_begin", "on_pre_optimizer_step", "on_step_end", "on_epoch_end")


class ConsolidateState(TrainerCallback):  # type: ignore[misc]
    """With `optimizer.distribute()`, this gathers the state on rank 0 before each checkpoint."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        """The pre-emption callback runs before this one, so its own events must gather."""
        # Callbacks are not given the trainer, but the owner of its signal handler has it.
        manager: Any = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
        if not (hasattr(manager, "execute_jit_checkpoint") and has_many_processes()):
            return
        for callback in manager.trainer.callback_handler.callbacks:
            if getattr(callback, "jit_manager", None) is manager:
                for event in _PREEMPTION_EVENTS:
                    setattr(callback, event, functools.partial(_preempt_together, callback, event))

    on_init_end = on_train_begin  # The program may put a handler of its own in front after this.

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if control.should_save:
            _consolidate(args, given["optimizer"])

    on_epoch_end = on_step_end

    def on_evaluate(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if args.save_strategy == "best":  # Whether it will save is decided after this.
            _consolidate(args, given["optimizer"])


def _preempt_together(callback: Any, event: str, args: Any, *more: Any, **given: Any) -> None:
    """The signal reaches each rank at its own time. All save as soon as one of them would."""
    manager = callback.jit_manager
    requests = torch.tensor(int(manager.is_checkpoint_requested), device=args.device)
    torch.distributed.all_reduce(requests)
    if requests:
        _consolidate(args, given["optimizer"])
        manager.is_checkpoint_requested = True
        getattr(type(callback), event)(callback, args, *more, **given)


def _consolidate(args: Any, optimizer: Any) -> None:
    # As `Trainer` decides it. With FSDP, every rank calls `state_dict`.
    uses_fsdp = getattr(AcceleratorState(), "fsdp_plugin", None) is not None
    if optimizer is not None and not (args.save_only_model or uses_fsdp):
        getattr(optimizer, "optimizer", optimizer).consolidate_state_dict()  # accelerate wraps it.
