"""From a tree of parameters to options, by each leaf's role."""

from typing import Any

import jax

from shampoo_ref.adapters.jax import arguments
from shampoo_ref.adapters.jax.groups import arrays_of
from shampoo_ref.adapters.jax.transformation import Transformation
from shampoo_ref.backend import Tree
from shampoo_ref.methods import AdamWShampoo
from shampoo_ref.recipe import settings
from shampoo_ref.recipe.roles import Leaf, Overrides, Role, assign

_SIGNATURE = arguments.signature_of(AdamWShampoo, settings.RECOMMENDED, "roles")


def recommended(*args: Any, **options: Any) -> Transformation:
    """The transformation to train with, at the `learning_rate` that you would give AdamW.

    It is AdamW-style Shampoo on the matrices, and AdamW on the embeddings, the output layer and
    the vectors. `roles` overrides roles by name pattern, as in `{"*.mixer.kernel": "stack"}`. The
    other arguments are `adamw_shampoo`'s. `summary(params)` shows what each leaf got.
    """
    given = arguments.bind(AdamWShampoo, _SIGNATURE, args, options)
    if isinstance(given["block_size"], jax.Array):
        raise TypeError("with optax.inject_hyperparams, list block_size in static_args")
    given = settings.checked(given, options)
    overrides, has_mask = given.pop("roles"), given["mask"] is not None

    def rule(tree: Tree) -> dict[str, dict[str, Any]]:
        leaves, found = arrays_of(tree), {}
        for name, role in roles_of(tree, overrides).items():
            own = settings.recommended_options(name, leaves[name].shape, role, given)
            if has_mask:
                own.pop("weight_decay", None)
            found[name] = own | {"role": role.label}
        return found

    return arguments.transformation(AdamWShampoo, given, rule)


vars(recommended)["__signature__"] = _SIGNATURE


def roles_of(tree: Tree, overrides: Overrides) -> dict[str, Role]:
    leaves = [Leaf(name, tuple(leaf.shape)) for name, leaf in arrays_of(tree).items()]
    return assign(leaves, overrides, in_order=False)
