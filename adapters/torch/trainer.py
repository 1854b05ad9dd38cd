"""For Hugging Face's `Trainer`, which asks only rank 0 for the optimizer's state."""

from typing import Any

from transformers import TrainerCallback


class ConsolidateState(TrainerCallback):  # type: ignore[misc]
    """With `optimizer.distribute()`, this gathers the state on rank 0 before each checkpoint."""

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if control.should_save:
            _consolidate(args, given["optimizer"])

    on_epoch_end = on_step_end

    def on_evaluate(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if args.save_strategy == "best":  # Whether it will save is decided after this.
            _consolidate(args, given["optimizer"])


def _consolidate(args: Any, optimizer: Any) -> None:
    if optimizer is not None and not (args.save_only_model or args.fsdp):
        getattr(optimizer, "optimizer", optimizer).consolidate_state_dict()  # accelerate wraps it.
