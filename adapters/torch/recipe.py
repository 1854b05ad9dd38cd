"""From a Torch model to parameter groups, by each parameter's role."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from shampoo_ref.adapters.torch.optimizer import Optimizer, from_method
from shampoo_ref.algorithms.declarations import as_builtin
from shampoo_ref.methods import AdamWShampoo
from shampoo_ref.recipe import settings
from shampoo_ref.recipe.roles import Leaf, Overrides, Role, assign

_LAYERS: list[tuple[Any, str]] = [
    ((nn.Embedding, nn.EmbeddingBag), "embedding"),
    ((nn.LayerNorm, nn.RMSNorm), "vector"),
    (nn.modules.conv._ConvNd, "convolution"),
    ((nn.Linear, nn.Bilinear), "matrix"),
]
_LAZY_WEIGHT = (2, 2)  # Stands for a shape that is not known yet.


def recommended(
    model: nn.Module, lr: float = 1e-3, *, roles: Overrides = None, **options: Any
) -> Optimizer[...]:
    """The optimizer to train `model` with, at the `lr` that you would give AdamW.

    It is AdamW-style Shampoo on the matrices, and AdamW on the embeddings, the output layer and
    the vectors. `roles` overrides roles by name pattern, as in `{"*.mixer.weight": "stack"}`.
    `options` are any of `AdamWShampoo`'s. `summary()` shows what each parameter got.
    """
    options = settings.checked(dict(settings.RECOMMENDED) | options | {"lr": lr}, options)
    AdamWShampoo.create(**options)  # It names a bad option.

    def options_of(name: str, param: nn.Parameter, role: Role) -> dict[str, Any]:
        if is_lazy(param):
            raise ValueError(f"parameter {name!r} has no shape yet: run the model once first")
        own = settings.recommended_options(name, tuple(param.shape), role, options)
        return own | {"role": role.label}

    return from_method(AdamWShampoo)(_groups(model, roles, options_of), **options)


def mixed_groups(
    model: nn.Module, *, roles: Overrides = None, **diagonal_options: Any
) -> list[dict[str, Any]]:
    """Groups for any algorithm: the weights, then the rest with `diagonal=True`, then any stacks.

    The rest are the embeddings, the output layer and the vectors. `diagonal_options`, such as
    `lr`, apply to them alone. `roles` is as in `recommended`. An empty group is left out.
    """

    def options_of(name: str, param: nn.Parameter, role: Role) -> dict[str, Any]:
        return {"diagonal": True} if role.is_diagonal else settings.mixed_options(role)

    groups = _groups(model, roles, options_of)
    groups.sort(key=lambda group: (group.keys() != {"params"}, "diagonal" not in group))
    return [group | diagonal_options if "diagonal" in group else group for group in groups]


def _groups(
    model: nn.Module,
    overrides: Overrides,
    options_of: Callable[[str, nn.Parameter, Role], dict[str, Any]],
) -> list[dict[str, Any]]:
    """One group for each set of options, with those of the weights first."""
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"pass the model itself, whose layers give the roles; got {type(model).__name__}"
        )
    named = list(model.named_parameters(remove_duplicate=False))
    found = assign(list(_leaves(model, named)), overrides, in_order=True)
    roles: dict[nn.Parameter, list[Role]] = {}
    for name, param in named:
        roles.setdefault(param, []).append(found[name])
    groups: dict[Any, dict[str, Any]] = {}
    for name, param in model.named_parameters():
        # An output layer that is tied to an embedding goes with it.
        role = max(
            roles[param], key=lambda r: (r.given is not None, r.kind == "embedding", r.is_diagonal)
        )
        options = options_of(name, param, role)
        group = groups.setdefault(as_builtin(list(options.items())), options | {"params": []})
        group["params"].append((name, param))
    return sorted(groups.values(), key=lambda group: "diagonal" in group)


def _leaves(model: nn.Module, named: list[tuple[str, nn.Parameter]]) -> Iterator[Leaf]:
    modules = dict(model.named_modules(remove_duplicate=False))
    outputs = [getattr(module, "get_output_embeddings", None) for module in modules.values()]
    output = next(filter(None, (find() for find in outputs if find)), None)  # Hugging Face's.
    for name, param in named:
        path, _, own = name.rpartition(".")
        module = modules[f".{path}".partition(".parametrizations.")[0][1:]]
        layer = next((role for kinds, role in _LAYERS if isinstance(module, kinds)), "")
        if module is output and own == "weight":
            layer = "output"
        if is_lazy(param):
            yield Leaf(name, _LAZY_WEIGHT if layer else (1,), layer)
        else:
            yield Leaf(name, tuple(param.shape), layer)
