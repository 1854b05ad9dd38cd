"""On a device mesh, the state and the work on it are sharded over the block axis."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from shampoo_ref.backend import Tree


def mesh_of(tree: Tree) -> Any:
    """The mesh that the arrays are on. None for one device, and inside the user's `shard_map`."""
    for leaf in jax.tree.leaves(tree):
        mesh = jax.typeof(leaf).sharding.mesh
        if mesh.size > 1 and not mesh.manual_axes:
            return mesh
    return None


def fit(stacks: Tree, blocks: int, mesh: Any = None) -> Tree:
    """Cut the stacks to `blocks`, or repeat their last block, up to a multiple of the devices."""
    wanted = blocks + -blocks % mesh.size if mesh else blocks

    def resize(stack: Any) -> Any:
        if len(stack) >= wanted:
            return stack[:wanted]
        return jnp.pad(stack, [(0, wanted - len(stack))] + [(0, 0)] * (stack.ndim - 1), "edge")

    return jax.tree.map(resize, stacks)


def over_blocks(mesh: Any) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(mesh.axis_names))


def within_blocks(array: Any, mesh: Any, axis: int) -> Any:
    """Sharded along an axis of the blocks, counted from the last, so each device has part of each.

    Stacks then join and split with no traffic, and one all-to-all takes each block to its device.
    """
    if mesh is None or array.shape[axis] % mesh.size:
        return array
    spec = PartitionSpec(*[None] * (array.ndim + axis), mesh.axis_names)
    return jax.lax.with_sharding_constraint(array, NamedSharding(_as_set(mesh), spec))


def refuse_shard(leaf: Any, name: str) -> None:
    """Inside `shard_map`, JAX knows which arrays differ between devices, if `check_vma` is on."""
    kind = jax.typeof(leaf)
    axes = getattr(getattr(kind, "mat", None), "varying", None) or getattr(kind, "vma", None)
    if axes:
        raise TypeError(
            f"the gradient of parameter {name!r} varies over the mesh axes {sorted(axes)} inside "
            "shard_map. Taking a shard for a whole matrix would be another algorithm. Call update "
            "outside shard_map, or average the gradients with jax.lax.pmean. If each device has "
            "whole matrices of its own, count them with batch_axes"
        )


def _as_set(mesh: Any) -> Any:
    """With explicit axes, the mesh as `let_compiler_shard` has set it."""
    return jax.sharding.get_abstract_mesh() if mesh.explicit_axes else mesh


def map_blocks(function: Callable[[Any, Any], Any], mesh: Any, shared: Tree, stacks: Tree) -> Any:
    """`function(shared, stacks)`, with each device taking its own blocks of the stacks."""
    if mesh is None:
        return function(shared, stacks)
    mesh = _as_set(mesh)
    blocks = over_blocks(mesh).spec
    return jax.shard_map(
        function, mesh=mesh, in_specs=(PartitionSpec(), blocks), out_specs=blocks, check_vma=False
    )(shared, stacks)


def let_compiler_shard(function: Callable[..., Any], mesh: Any, shardings: Tree) -> Any:
    """With explicit axes, JAX would want a sharding for every reshape of a sharded array."""
    if mesh is None or not mesh.explicit_axes:
        return function
    return jax.sharding.auto_axes(function, out_sharding=shardings)


def sharding_like(tree: Tree, mesh: Any) -> Tree:
    return mesh and jax.tree.map(lambda x: NamedSharding(mesh, jax.typeof(x).sharding.spec), tree)


def place(make: Callable[[], Tree], mesh: Any) -> Tree:
    """New stacks, padded, and born sharded."""
    if mesh is None:
        return make()

    def padded() -> Tree:
        return jax.tree.map(lambda stack: fit(stack, len(stack), mesh), make())

    if mesh.explicit_axes:
        return let_compiler_shard(padded, mesh, over_blocks(mesh))()
    return jax.lax.with_sharding_constraint(padded(), over_blocks(mesh))
