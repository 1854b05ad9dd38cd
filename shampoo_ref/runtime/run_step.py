"""One step over all the parameters, for every eager backend. It is all or nothing.

Nothing is written until nothing can be refused. A stack that the screen vouches for is computed
only then, and written in place at once. Any other is staged: computed and checked beforehand.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from shampoo_ref.algorithms.method import Method
from shampoo_ref.algorithms.step import Step
from shampoo_ref.backend import Array, Entries
from shampoo_ref.runtime import capacity, guards, metrics, screen
from shampoo_ref.runtime.blocks import gather, scatter
from shampoo_ref.runtime.carry import advance_with_carry
from shampoo_ref.runtime.layout import identities
from shampoo_ref.runtime.model import Model
from shampoo_ref.runtime.run_stack import is_out_of_memory
from shampoo_ref.runtime.state import TORN, State, restack

_LOGGING = threading.Lock()


class _Result(NamedTuple):
    update: Array
    entries: Entries
    # Of the update, and of each entry that is new. None is unmeasured.
    norms: dict[str, Array]
    logs: Entries


def take_step(methods: Sequence[Method], state: State, model: Model) -> None:
    """Advance `state` and the model. Where they are the user's own, hold signals around this."""
    state.require_whole()
    model.backend.solver_message = ""
    step = _WholeStep(methods, state, model)
    try:
        devices = model.check()
        with model.together():
            step.prepare(model.offload(methods, devices))
        step.commit()
    except Exception as error:
        if state.torn:
            if is_out_of_memory(error):
                raise MemoryError(f"memory ran out during the step, so {TORN}") from error
            raise RuntimeError(f"the step failed part of the way through, so {TORN}") from error
        skips = all(method.on_nonfinite == "skip" for method in methods)
        if not (skips and isinstance(error, guards.BadStepError)):
            raise
        state.skipped_steps += 1


class _WholeStep:
    """A stack is known by its place in the state, so that nothing here keeps old entries alive."""

    def __init__(self, methods: Sequence[Method], state: State, model: Model) -> None:
        self.methods, self.state, self.model, self.backend = methods, state, model, model.backend
        self.staged: dict[int, _Result] = {}
        self.is_large = False

    def prepare(self, devices: Mapping[int, Any]) -> None:
        """All that can refuse the step."""
        state, model = self.state, self.model
        restack(state, self.backend, self.methods, devices)
        self.is_large = model.in_place and state.is_large
        for device, numbers in self._by_device(list(range(len(state.stacks)))):
            staged = (
                screen.unvouched(self.methods, state, model, numbers) if self.is_large else numbers
            )
            results = self._checked(staged, self._map(self._compute, staged, device))
            self.staged.update(zip(staged, results, strict=True))
            if self.is_large:
                capacity.reserve(
                    model, [state.stacks[n] for n in numbers if n not in self.staged], device
                )

    def commit(self) -> None:
        state, model = self.state, self.model
        with model.together(needed=self.is_large):
            for wave in model.waves():
                for device, numbers in self._by_device(wave):
                    if self.is_large:
                        self._map(self._write, numbers, device)
                        continue
                    costs = [state.stacks[number].flops[0] for number in numbers]
                    with self.backend.between_maps(costs, device):
                        for number in numbers:
                            self._write(number)
        state.torn = model.in_place
        model.finish()
        model.bring_back()
        for member in state.devices:
            state.steps[member] += 1
        state.torn = False

    def _write(self, number: int) -> None:
        if number in self.staged:
            update, entries, norms, logs = self.staged.pop(number)
        else:
            update, entries, norms, logs = self._compute_in_place(number)
        held = self.state.stacks[number]
        self.state.torn = self.model.in_place
        known = {name: x for name, x in {**held.norms, **norms}.items() if x is not None}
        self.state.stacks[number] = held._replace(entries=entries, norms=known)
        for piece, rows in scatter(self.backend, held.stack, update):
            self.model.receive(piece, rows)
        if logs:
            with _LOGGING:
                metrics.record(self.backend, self.state.logbook, self.state.slots, held.stack, logs)
        elif self.state.logbook:  # What was logged earlier may no longer hold.
            for piece in held.stack.pieces:
                self.state.logbook.pop(self.state.slots[piece.member].name, None)

    def _compute_in_place(self, number: int) -> _Result:
        """The screen has vouched for all but the solver.

        So where a look at the result would wait for the device, only a refresh takes one.
        """
        method, k = self._method_and_k(number)
        entries = self.state.stacks[number].entries.values()
        if method.refreshes(k) or all(map(self.backend.looks_freely, entries)):
            return self._checked([number], [self._compute(number, in_place=True)])[0]
        return self._compute(number, in_place=True, measures=False)

    def _compute(self, number: int, in_place: bool = False, measures: bool = True) -> _Result:
        backend, (stack, device, old, *_) = self.backend, self.state.stacks[number]
        method, k = self._method_and_k(number)
        dtype = getattr(backend.xp, method.state_dtype)
        grad = gather(backend, stack, self.model.grads, dtype)
        reads_param = method.needs_params or stack.narrow
        param = gather(backend, stack, self.model.params, dtype) if reads_param else None
        if not screen.has_ceiling(method, stack.block):  # A variant may keep either as its state.
            grad, param = (None if x is None else backend.move(x, device) for x in (grad, param))
        step = Step(backend, stack.blocks, stack.block, dtype, device, k, grad, param)
        step.identities = lambda: backend.move(identities(self.state.slots, stack), device)
        norms = {}

        def store(result: Entries) -> None:
            """Keeping the new arrays in place of the old would leave the heap full of holes."""
            for name, array in result.items():
                if name in old and array is not old[name]:
                    if guards.is_real(backend.xp, array.dtype):
                        norms[name] = backend.magnitude(array) if measures else None
                    if in_place:
                        self.state.torn = True
                        old[name][...] = array
                        result[name] = old[name]

        update, entries = advance_with_carry(method, step, old, stack.narrow, store=store)
        logs = metrics.take_logs(entries) if method.log_metrics else {}
        norms["update"] = backend.magnitude(update) if measures else None
        return _Result(update, entries, norms, logs)

    def _checked(self, numbers: Sequence[int], results: Sequence[_Result]) -> list[_Result]:
        """The results with their norms on the host, from one read. Most need no closer look."""
        read = iter(self.backend.read([x for result in results for x in result.norms.values()]))
        for number, (update, entries, norms, _) in zip(numbers, results, strict=True):
            norms.update(zip(list(norms), read, strict=False))
            stack = self.state.stacks[number].stack
            if not screen.is_plainly_sound(self.model, stack, norms):
                method, _ = self._method_and_k(number)
                screen.examine(method, self.model, stack, entries | {"update": update})
        return list(results)

    def _map(self, function: Callable[[int], Any], numbers: list[int], device: Any) -> list[Any]:
        costs = []
        for number in numbers:
            method, k = self._method_and_k(number)
            costs.append(self.state.stacks[number].flops[bool(method.refreshes(k))])
        return self.backend.map(function, numbers, costs, device)

    def _method_and_k(self, number: int) -> tuple[Method, int]:
        member = self.state.stacks[number].stack.pieces[0].member
        return self.methods[self.state.slots[member].group], self.state.steps[member] + 1

    def _by_device(self, numbers: list[int]) -> Iterator[tuple[Any, list[int]]]:
        """Each device with its stacks. The loop's body runs in the step's scope, on that device."""
        devices = [held.device for held in self.state.stacks]
        while numbers:
            device = devices[numbers[0]]
            with self.backend.scope(), self.backend.on_device(device):
                yield device, [number for number in numbers if devices[number] == device]
            numbers = [number for number in numbers if devices[number] != device]
