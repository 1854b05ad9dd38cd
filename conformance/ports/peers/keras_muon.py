"""`keras.optimizers.Muon`, on the backend that KERAS_BACKEND names."""

import math
from collections.abc import Iterator
from typing import Any

import keras

from shampoo_ref.conformance.model import Case, Floats
from shampoo_ref.conformance.ports.peers.muons import USUAL, Settings
from shampoo_ref.conformance.ports.wrappers import NumPyPort


def train(param: Floats, gradients: list[Floats], case: Case) -> Iterator[Any]:
    s, (rows, columns) = Settings.of(case), param.shape
    # It has only the scale "adamw", of which the others are multiples.
    rates = {"rows": math.sqrt(1 / columns), "columns": math.sqrt(1 / rows), "adamw": 0.2}
    optimizer = keras.optimizers.Muon(
        s.lr,
        weight_decay=s.weight_decay,
        momentum=s.betas[0],
        ns_steps=s.iterations,
        nesterov=s.nesterov,
        rms_rate=rates[s.scale],
    )
    variable = keras.Variable(param)
    for gradient in gradients:
        optimizer.apply([keras.ops.convert_to_tensor(gradient)], [variable])
        yield variable.numpy()


def port() -> NumPyPort:
    return NumPyPort(
        train,
        name="keras-muon",
        version=keras.__version__,
        algorithms={"muon": [*USUAL, "nesterov", "iterations=3", "scale"]},
        profiles=["float32"],
        orders=[2],
        conventions={"norm_eps_added": 1e-7, "summed_momentum": True},
    )
