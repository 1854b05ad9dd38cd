"""Parameter groups that give embeddings, biases and norms AdamW's update."""

from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

_DIAGONAL_MODULES = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)


def mixed_groups(model: nn.Module, **diagonal_options: Any) -> list[dict[str, Any]]:
    """Two named groups: the weights, then embeddings, biases and norms with `diagonal=True`.

    An output layer that is tied to an embedding goes with it. `diagonal_options`, such as `lr`,
    apply to the second group alone. An empty group is left out.
    """
    chosen = {
        param
        for module in model.modules()
        for name, param in module.named_parameters(recurse=False)
        if _is_vector(module, name, param) or isinstance(module, _DIAGONAL_MODULES)
    }
    named = list(model.named_parameters())
    weights = {"params": [(name, param) for name, param in named if param not in chosen]}
    others = {"params": [(name, param) for name, param in named if param in chosen]}
    groups: list[dict[str, Any]] = [weights, others | {"diagonal": True} | diagonal_options]
    return [group for group in groups if group["params"]]


def _is_vector(module: nn.Module, name: str, param: nn.Parameter) -> bool:
    if is_lazy(param):  # It has no shape yet. Of Torch's lazy layers, only the norms have `affine`.
        return name == "bias" or hasattr(module, "affine")
    return param.ndim < 2
