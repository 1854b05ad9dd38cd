"""One way to step an optimizer, whichever interface it has.

The backends' ports, the tests and the benchmarks all go through these. Parameters and gradients
are the framework's own arrays, and no framework is imported until it is used.
"""

from collections.abc import Mapping
from typing import Any

from shampoo_ref.backend import Tree


class Driver:
    """An optimizer with its parameters. This base is for one that changes them in place."""

    def __init__(self, optimizer: Any, params: Tree) -> None:
        self.optimizer, self.params = optimizer, params

    def take(self, grads: Tree, **extras: Any) -> None:
        self.optimizer.step(grads, extras)

    def schedule(self, options: Mapping[str, Any]) -> None:
        """Set these options for the next steps."""
        for name, value in options.items():
            setattr(self.optimizer, name, value)

    def checkpoint(self) -> Any:
        return self.optimizer.checkpoint()

    def restore(self, saved: Any) -> None:
        self.optimizer.restore(saved)

    def fork(self, saved: Any) -> Any:
        return self.optimizer.restore(saved, strict=False)

    def read(self, name: str, entry: str) -> Any:
        return self.optimizer.read(name, entry)


class TorchDriver(Driver):
    """Any Torch optimizer. The parameters and gradients are dicts."""

    def take(self, grads: Tree, **extras: Any) -> None:
        for name, param in self.params.items():
            param.grad = grads[name]
        if extras:
            self.optimizer.step(extras=extras)
        else:
            self.optimizer.step()

    def schedule(self, options: Mapping[str, Any]) -> None:
        for group in self.optimizer.param_groups:
            group.update(options)


class PureDriver(Driver):
    """The pure core. The driver holds the state."""

    def __init__(self, optimizer: Any, params: Tree) -> None:
        super().__init__(optimizer, params)
        self.state = optimizer.init(params)

    def take(self, grads: Tree, **extras: Any) -> None:
        self.params, self.state = self.optimizer.step(self.params, grads, self.state, extras)

    def schedule(self, options: Mapping[str, Any]) -> None:
        if options:
            self.optimizer = self.optimizer.replace(**options)

    def checkpoint(self) -> Any:
        return self.optimizer.checkpoint(self.state, self.params)

    def restore(self, saved: Any) -> None:
        self.state = self.optimizer.restore(saved, self.params)

    def fork(self, saved: Any) -> Any:
        self.state, report = self.optimizer.restore(saved, self.params, strict=False)
        return report

    def read(self, name: str, entry: str) -> Any:
        return self.optimizer.read(self.state, self.params, name, entry)


class OptaxDriver(PureDriver):
    """Any optax transformation. It runs eagerly, until `compile` is called."""

    compiled: Any = None

    def compile(self) -> None:
        """As users do: one program, with donated buffers, takes the whole step."""
        import jax

        self.compiled = jax.jit(self._advance, donate_argnums=(0, 1))

    def take(self, grads: Tree, **extras: Any) -> None:
        advance = self.compiled or self._advance
        self.params, self.state = advance(self.params, self.state, grads, **extras)

    def schedule(self, options: Mapping[str, Any]) -> None:
        if options:
            raise TypeError("a transformation's options are fixed when it is made")

    def _advance(self, params: Tree, state: Any, grads: Tree, **extras: Any) -> tuple[Tree, Any]:
        import optax

        updates, state = self.optimizer.update(grads, state, params, **extras)
        return optax.apply_updates(params, updates), state
