"""The runs that each release's files are from. Old releases import this too, to write them.

So it uses only documented calls, and a case must never change once a release has written it.
"""

from typing import NamedTuple

import numpy as np

FIRST_RELEASE = "b2932f6"
STEPS = 3  # The files are from after these. The next step uses their stale roots.

_SHARED = {"lr": 0.1, "weight_decay": 0.1, "block_size": 2}
_KRONECKER = _SHARED | {"eps": 1e-3, "refresh_every": 3, "graft": "adam"}
_LINEAR = {"fc.bias": (3,), "fc.weight": (4, 2)}
_CONVOLUTION = {"conv.weight": (3, 2, 2, 2)}
_NETWORK = {"embed.weight": (5, 2), "fc.bias": (4,), "fc.weight": (4, 2), "head.weight": (5, 4)}


class Case(NamedTuple):
    algorithm: str
    options: dict
    shapes: dict = _LINEAR
    grouping: str = ""
    dtype: str = ""  # By default, float64 in Torch and float32 in JAX.
    roles: dict | None = None


CASES = {
    "adamw_shampoo": Case("AdamWShampoo", _KRONECKER),
    "shampoo": Case("Shampoo", _KRONECKER),
    "full_matrix_adagrad": Case("FullMatrixAdaGrad", _SHARED | {"delta": 0.1}),
    "soap": Case("SOAP", _SHARED | {"refresh_every": 2}),
    "kl_shampoo": Case("KLShampoo", _KRONECKER),
    "muon": Case("Muon", _SHARED),
    "muon_convolution": Case("Muon", {"lr": 0.1, "merge": "first"}, _CONVOLUTION),
    "bfloat16": Case("Muon", {"lr": 0.1}, {"fc.weight": (4, 2)}, dtype="bfloat16"),
    "mixed": Case("Muon", {"lr": 0.1}, _NETWORK, "mixed"),
    "recommended": Case("AdamWShampoo", {"lr": 0.1}, _NETWORK, "recommended"),
}


def cases_of(commit):
    """The cases as that release's users would have written them."""
    cases = dict(CASES)
    if commit == FIRST_RELEASE:
        del cases["recommended"]
        cases["muon_convolution"] = Case("Muon", {"lr": 0.1}, _CONVOLUTION)
    return cases


def drawn(case, step):
    """The gradients of a step, or for step 0 the parameters. They are exact in any dtype."""
    rng = np.random.RandomState(step)  # NumPy promises never to change this generator.
    return {name: rng.randint(-99, 100, shape) / 64 for name, shape in case.shapes.items()}


class TorchRun:
    def __init__(self, case):
        import torch
        from torch import nn

        from shampoo_ref.adapters import torch as adapter

        self.case, self.dtype = case, getattr(torch, case.dtype or "float64")
        layers = {  # Their types give the roles. Their parameters are replaced below.
            "embed": nn.Embedding(1, 1),
            "fc": nn.Linear(1, 1, bias=False),
            "head": nn.Linear(1, 1, bias=False),
            "conv": nn.Conv2d(1, 1, 1, bias=False),
        }
        self.model = nn.ModuleDict()
        for name, value in drawn(case, 0).items():
            layer, own = name.split(".")
            self.model[layer] = layers[layer]
            setattr(self.model[layer], own, nn.Parameter(torch.tensor(value, dtype=self.dtype)))
        if case.grouping == "recommended":
            self.optimizer = adapter.recommended(self.model, **case.options)
            return
        params = self.model.named_parameters()
        if case.grouping == "mixed":
            roles = {"roles": case.roles} if case.roles else {}
            params = adapter.mixed_groups(self.model, lr=0.01, **roles)
        self.optimizer = getattr(adapter, case.algorithm)(params, **case.options)

    def step(self, number):
        """The update of a step that is taken from the first parameters."""
        import torch

        start, grads = drawn(self.case, 0), drawn(self.case, number)
        params = dict(self.model.named_parameters())
        with torch.no_grad():
            for name, param in params.items():
                param.copy_(torch.tensor(start[name]))
                param.grad = torch.tensor(grads[name], dtype=self.dtype)
        self.optimizer.step()
        return {name: x.detach().double().numpy() - start[name] for name, x in params.items()}

    def distributed_state(self, flattened):
        from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

        options = StateDictOptions(flatten_optimizer_state_dict=flattened)
        model, optimizer = get_state_dict(self.model, self.optimizer, options=options)
        return {"model": model, "optimizer": optimizer}


class JaxRun:
    def __init__(self, case):
        import shampoo_ref as sr
        from shampoo_ref.adapters import jax as adapter

        self.case, self.dtype = case, case.dtype or "float32"
        options = dict(case.options)
        options["learning_rate"] = options.pop("lr")
        build = adapter.from_method(getattr(sr.methods, case.algorithm))
        if case.grouping == "recommended":
            self.tx = adapter.recommended(**options)
        elif case.grouping == "mixed":
            roles = {"roles": case.roles} if case.roles else {}
            self.tx = adapter.mixed(build(**options), build(0.01, diagonal=True), **roles)
        else:
            self.tx = build(**options)
        self.params = self.arrays(0)
        self.state = self.tx.init(self.params)

    def arrays(self, step):
        import jax.numpy as jnp

        return {name: jnp.asarray(x, self.dtype) for name, x in drawn(self.case, step).items()}

    def step(self, number):
        updates, self.state = self.tx.update(self.arrays(number), self.state, self.params)
        return {name: np.asarray(update, np.float64) for name, update in updates.items()}
