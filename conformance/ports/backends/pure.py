"""The state of an optimizer that is a pair of pure functions, held for a `Run`."""

from typing import Any

from shampoo_ref import Checkpoint


class PureRun:
    def __init__(self, optimizer: Any, params: dict[str, Any]) -> None:
        self.optimizer, self.params, self.state = optimizer, params, optimizer.init(params)

    def checkpoint(self) -> Any:
        return self.optimizer.checkpoint(self.state, self.params)

    def restore(self, saved: Checkpoint) -> None:
        self.state = self.optimizer.restore(saved, self.params)
