"""Run a case through an oracle: merge the axes, cut blocks, and step each block on its own."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shampoo_ref.conformance.model import Case
from shampoo_ref.conformance.oracle.arithmetic import Arithmetic, Exact, exact, zeros
from shampoo_ref.conformance.oracle.primitives import PRIMITIVES


@dataclasses.dataclass
class Block:
    """One block on step k. `state` is empty before step 1, and the oracle writes into it.

    `options` holds only what the case lists, with each float as an mpmath number.
    """

    algorithm: str
    options: dict[str, Any]
    k: int
    param: Exact
    grad: Exact
    state: dict[str, Exact]

    def refuse_all_but(self, *known: str) -> None:
        """An option that was passed over would make the expected values wrong."""
        if lacking := self.options.keys() - {"lr", "weight_decay", "merge", *known}:
            names = ", ".join(sorted(lacking))
            raise ValueError(f"the mpmath oracle of {self.algorithm} lacks {names}")


# Takes one step, and returns the update Δ.
Oracle = Callable[[Arithmetic, Block], Exact]


def run(oracle: Oracle, ar: Arithmetic, case: Case) -> list[dict[str, Exact]]:
    """Each step's outputs. A step case also gives the state after its last step."""
    options = {
        n: _option(ar, x) for n, x in case.options.items() if n not in ("batch_axes", "block_size")
    }
    if case.tier == "primitive":
        operands = {name: exact(array.numpy()) for name, array in case.operands.items()}
        primitive: Callable[..., Exact] = PRIMITIVES[case.algorithm]
        return [{"result": ar.stored(primitive(ar, **operands, **options))}]

    shape = case.start().shape
    param = exact(case.start()).ravel()
    given = {name: exact(array.numpy()) for name, array in case.state.items()}
    blocks = [(index, dict(given)) for index in block_indices(shape, case.options)]
    outputs = []
    for k, gradient in enumerate(case.gradients, case.steps_taken + 1):
        grad, update = exact(gradient.numpy()).ravel(), zeros(len(param))
        for index, state in blocks:
            block = Block(case.algorithm, options, k, param[index], ar.stored(grad[index]), state)
            update[index] = ar.stored(oracle(ar, block))
            state.update({name: ar.stored(exact(entry)) for name, entry in state.items()})
        # Most ports can only read the update as a difference of two rounded parameters.
        before, param = param, np.where(update == 0, param, ar.stored_param(param + update))
        outputs.append({"update": np.reshape(param - before, shape)})
    if case.tier == "step":
        ((_, state),) = blocks
        outputs[-1] |= state
    return outputs


def merged_shape(shape: tuple[int, ...], merge: int | str | None) -> tuple[int, ...]:
    if merge == "first" and len(shape) > 2:
        return shape[0], math.prod(shape[1:])
    if merge == "last" and len(shape) > 2:
        return math.prod(shape[:-1]), shape[-1]
    if isinstance(merge, int):
        rest, shape = [length for length in shape if length != 1], ()
        while rest:
            length = rest.pop()
            while rest and rest[-1] * length <= merge:
                length *= rest.pop()
            shape = (length, *shape)
    return shape or (1,)


def array_shape(shape: tuple[int, ...], options: Mapping[str, Any]) -> tuple[int, ...]:
    """The merged shape of each of the arrays that the batch axes count."""
    batch = [axis % len(shape) for axis in options.get("batch_axes") or ()]
    rest = tuple(length for axis, length in enumerate(shape) if axis not in batch)
    return merged_shape(rest, options.get("merge"))


def block_indices(shape: tuple[int, ...], options: Mapping[str, Any]) -> list[NDArray[np.intp]]:
    """For each block, where its entries lie in the flattened parameter."""
    batch, merged = options.get("batch_axes") or [], array_shape(shape, options)
    places = np.moveaxis(np.arange(math.prod(shape)).reshape(shape), batch, range(len(batch)))
    sizes = options.get("block_size")
    pieces = list(map(_pieces, merged, sizes if isinstance(sizes, list) else [sizes] * len(merged)))
    arrays = places.reshape(math.prod(places.shape[: len(batch)]), *merged)
    return [array[index] for array in arrays for index in itertools.product(*pieces)]


def _pieces(length: int, size: int | list[int] | None) -> list[slice]:
    if isinstance(size, list):
        return [slice(sum(size[:at]), sum(size[: at + 1])) for at in range(len(size))]
    size = size or max(length, 1)
    return [slice(at, at + size) for at in range(0, length, size)]


def _option(ar: Arithmetic, value: Any) -> Any:
    if isinstance(value, list):
        return [_option(ar, item) if isinstance(item, list) else ar.option(item) for item in value]
    return ar.option(value) if isinstance(value, float) else value
