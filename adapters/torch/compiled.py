"""Under `torch.compile`: one graph for each shape of stack, for the steps between refreshes.

A step as a whole cannot be one graph, since it reads back whether it may be taken. A refresh is
nearly all `eigh`, which no compiler speeds up.
"""

import dataclasses
import threading
from collections.abc import Callable
from typing import Any

import array_api_compat.torch
import torch
from torch import Tensor

from shampoo_ref.algorithms.method import Method, Step
from shampoo_ref.backend import Backend
from shampoo_ref.backend.aliases import Entries
from shampoo_ref.runtime import run_stack as pipeline

# The plain seams take tensors for their coefficients, and leave fusion to the compiler.
_TRACING_BACKEND = Backend(array_api_compat.torch)
_graphs: dict[Any, Callable[..., Any]] = {}
_compiling = threading.Lock()


def advance(method: Method, step: Step, state: Entries) -> tuple[Tensor, Entries]:
    """As `pipeline.advance`. The numbers that a scheduler changes are inputs of the graph."""
    if method.delegate(step.shape).refreshes(step.k):
        return pipeline.advance(method, step, state)
    declarations, options = method.declarations(), method.values()
    scheduled = {
        name: torch.tensor(options.pop(name), dtype=torch.float64)
        for name, declared in declarations.items()
        if declared.traceable and not declared.saved and (name != "weight_decay" or options[name])
    }
    inputs = scheduled, torch.tensor(step.k), step.grad, step.param, state
    threads = torch.get_num_threads()  # The generated loops are for a fixed number.
    key = type(method), *options.items(), step.grad.shape, step.device, threads
    if key not in _graphs:
        with _compiling:
            if key not in _graphs:
                _graphs[key] = _compile(method, step, inputs)
    result: tuple[Tensor, Entries] = _graphs[key](*inputs)
    return result


def _compile(method: Method, step: Step, inputs: tuple[Any, ...]) -> Callable[..., Any]:
    from torch.fx.experimental.proxy_tensor import make_fx

    def between_refreshes(scheduled: Any, k: Any, grad: Any, param: Any, state: Any) -> Any:
        traced = method.delegate(step.shape).with_traced(scheduled | {"refreshes": lambda k: False})
        context = dataclasses.replace(step, backend=_TRACING_BACKEND, k=k, grad=grad, param=param)
        return pipeline.advance(traced, context, state)

    # Traced first, so that each graph has code of its own and none counts as a recompilation.
    graph = make_fx(between_refreshes, tracing_mode="fake")(*inputs)
    compiled: Callable[..., Any] = torch.compile(graph, fullgraph=True, dynamic=False)
    compiled(*inputs)
    return compiled
