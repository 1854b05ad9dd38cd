"""One step over all the parameters, for every eager backend. It is all or nothing.

Nothing is written until nothing can be refused. A stack that the screen vouches for is computed
only then, and written in place at once. Any other is staged: computed and checked beforehand.
"""

import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from shampoo_ref.algorithms.method import Method, Step
from shampoo_ref.backend import Array, Entries
from shampoo_ref.runtime import guards, screen
from shampoo_ref.runtime.blocks import gather, scatter
from shampoo_ref.runtime.layout import identities
from shampoo_ref.runtime.model import Model
from shampoo_ref.runtime.run import record_logs, take_logs
from shampoo_ref.runtime.signals import HeldSignals
from shampoo_ref.runtime.stages import advance_with_carry, is_out_of_memory
from shampoo_ref.runtime.state import (
    TORN,
    State,
    is_part_of_a_region,
    restack,
    take_over,
    view_of_part,
)

_LOGGING = threading.Lock()


class _Result(NamedTuple):
    update: Array
    entries: Entries
    # Of the update, and of each entry that is new. None is unmeasured.
    norms: dict[str, Array]
    logs: Entries


def take_step(
    methods: Sequence[Method], state: State, model: Model, signals: HeldSignals | None = None
) -> None:
    """Advance `state` and the model. Where they are the user's own, hold signals around this.

    Those `signals` are let through while a stage computes beforehand, so that one can be stopped.
    """
    state.require_whole()
    state.require_idle()
    model.backend.solver_message = ""
    step = _WholeStep(list(methods), state, model, signals)
    try:
        state.is_stepping = True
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
    finally:
        state.is_stepping = False


class _WholeStep:
    """A stack is known by its place in the state."""

    def __init__(
        self, methods: Sequence[Method], state: State, model: Model, signals: HeldSignals | None
    ) -> None:
        self.methods, self.state, self.model, self.backend = methods, state, model, model.backend
        self.signals = signals
        self.staged: dict[int, _Result] = {}
        self.is_large = False

    def prepare(self, devices: Mapping[int, Any]) -> None:
        """All that can refuse the step."""
        state, model = self.state, self.model
        restack(state, self.backend, self.methods, devices)
        self.is_large = model.in_place and state.is_large
        for device, numbers in self._by_device(list(range(len(state.stacks)))):
            staged = numbers
            if self.is_large:
                staged = screen.unvouched(self.methods, state, model, numbers)
            results = self._checked(staged, self._map(self._compute, staged, device))
            self.staged.update(zip(staged, results, strict=True))
            if self.is_large:
                screened = [state.stacks[n] for n in numbers if n not in self.staged]
                screen.reserve(self.methods, model, screened, device)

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
        if not model.in_place:
            self._let_the_regions_follow()
        state.torn = model.in_place
        model.finish()
        model.bring_back()
        for member in state.devices:
            state.steps[member] += 1
        state.torn = False

    def _write(self, number: int) -> None:
        state, held = self.state, self.state.stacks[number]
        result = self.staged.pop(number, None) or self._compute_in_place(number)
        state.torn = self.model.in_place
        if self.model.in_place:
            for name, array in result.entries.items():
                if array is not held.entries[name]:
                    held.entries[name][...] = array
        entries = held.entries if self.model.in_place else result.entries
        norms = {name: x for name, x in {**held.norms, **result.norms}.items() if x is not None}
        state.stacks[number] = held._replace(entries=entries, norms=norms)
        for piece, rows in scatter(self.backend, held.stack, result.update):
            self.model.receive(piece, rows)
        if result.logs:
            with _LOGGING:
                record_logs(self.backend, state.logbook, state.slots, held.stack, result.logs)
        elif state.logbook:  # What was logged earlier may no longer hold.
            for piece in held.stack.pieces:
                state.logbook.pop(state.slots[piece.member].name, None)

    def _let_the_regions_follow(self) -> None:
        """A pure step leaves the old arrays alone, and so has given each stack new ones."""
        state = self.state
        take_over(state, self.backend, [(held.stack, held.entries) for held in state.stacks])
        for number, held in enumerate(state.stacks):
            if is_part_of_a_region(state, held.stack):
                state.stacks[number] = held._replace(entries=view_of_part(state, held.stack))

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
        method, _ = self._method_and_k(number)
        # A stage may hand on an old entry, or the user's own array, which is about to change.
        may_alias = not method.delegate(stack.block).is_built_in
        norms = {}

        def store(result: Entries) -> None:
            """Measure a stage's new entries, and in place write them, while they are cached."""
            for name, array in result.items():
                if name in old and array is not old[name]:
                    if guards.is_real(backend.xp, array.dtype):
                        norms[name] = backend.magnitude(array) if measures else None
                    if in_place:
                        self.state.torn = True
                        old[name][...] = array
                        result[name] = old[name]

        step = self._step(number)
        stages = functools.partial(advance_with_carry, method, step, old, stack.narrow, store=store)
        update, entries = (
            self.signals.let_through(stages) if self.signals and not in_place else stages()
        )
        logs = take_logs(entries) if method.log_metrics else {}
        if may_alias:
            update = backend.move(update, device)
            for name in entries:
                if entries[name] is not old[name]:
                    entries[name] = backend.move(entries[name], device)
        norms["update"] = backend.magnitude(update) if measures else None
        return _Result(update, entries, norms, logs)

    def _step(self, number: int) -> Step:
        backend, model, (stack, device, *_) = self.backend, self.model, self.state.stacks[number]
        method, k = self._method_and_k(number)
        dtype = getattr(backend.xp, method.state_dtype)
        step = Step(backend, stack.blocks, stack.block, dtype, device, k)
        step.grad = gather(backend, stack, model.grads, dtype)
        if method.needs_params or stack.narrow:
            step.param = gather(backend, stack, model.params, dtype)
        step.identities = lambda: backend.move(identities(self.state.slots, stack), device)
        if method.extras:
            step.extras = {
                name: gather(backend, stack, arrays, dtype) for name, arrays in model.extras.items()
            } | {
                name: backend.xp.asarray(value, dtype=dtype, device=device)
                for name, value in model.numbers.items()
            }
        return step

    def _checked(self, numbers: Sequence[int], results: Sequence[_Result]) -> list[_Result]:
        """The results with their norms on the host, from one read. Most need no closer look."""
        read = iter(self.backend.read([x for result in results for x in result.norms.values()]))
        for number, (update, entries, norms, _) in zip(numbers, results, strict=True):
            for name in norms:
                norms[name] = next(read)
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
