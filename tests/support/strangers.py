"""Optimizers that the vocabulary cannot describe, so that `identify` must match none."""

import pytorch_optimizer
import torch


def _of(optimizer, **options):
    return lambda params: optimizer(params, **options)


def importable():
    names = ["Lion", "AdaFactor", "LaProp", "AdaBelief", "Lamb", "NovoGrad", "SM3", "Kron", "SPlus"]
    found = {name: _of(getattr(pytorch_optimizer, name)) for name in names}
    for name in ("AdaMuon", "NorMuon", "AdaGO"):
        muon = getattr(pytorch_optimizer, name)
        found[name] = lambda params, muon=muon: muon([{"params": params, "use_muon": True}])
    for name in ("NAdam", "RAdam", "Adamax", "Adafactor", "Adagrad", "RMSprop", "Adadelta"):
        found[f"torch {name}"] = _of(getattr(torch.optim, name))
    found["torch SGD"] = _of(torch.optim.SGD, momentum=0.9)
    found["torch AMSGrad"] = _of(torch.optim.AdamW, amsgrad=True)
    return found
