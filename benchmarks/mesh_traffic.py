"""The bytes that a JAX step sends between devices, read from its compiled collectives.

python -m benchmarks.mesh_traffic
"""

import math
import os
import re

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from benchmarks.timing import table
from shampoo_ref.adapters.jax import adamw_shampoo

_COLLECTIVE = re.compile(
    r"= (.*?) (all-gather|all-to-all|all-reduce|reduce-scatter|collective-permute)(?:-start)?\((.*)"
)
MODELS = {
    "whole matrices": ([(64, 64)] * 8 + [(128, 64)] * 8, {}),
    "blocks": ([(256, 64), (64, 256), (192, 64), (64, 64)] * 2, {"block_size": 64}),
    "experts": ([(8, 64, 32), (8, 32, 64)] * 2, {"batch_axes": (0,)}),
}


def bytes_per_weight(shapes: list[tuple[int, ...]], options: dict, devices: int) -> float:
    """Over all devices, for float32 parameters that are sharded along their first axis."""
    mesh = jax.make_mesh((devices,), ("x",), (AxisType.Auto,), devices=jax.devices()[:devices])
    sharding = NamedSharding(mesh, PartitionSpec("x"))
    params = [jax.device_put(np.zeros(shape, np.float32), sharding) for shape in shapes]
    tx = adamw_shampoo(weight_decay=0.1, on_nonfinite="skip", solver="eigh", **options)
    step = jax.jit(tx.update, out_shardings=(sharding, None))
    program = step.lower(params, tx.init(params), params).compile().as_text()
    sent = sum(_bytes(*found, devices) for found in _COLLECTIVE.findall(program))
    return sent / sum(map(math.prod, shapes))


def _bytes(result: str, kind: str, rest: str, devices: int) -> float:
    """What a ring would send, from the size of each device's result."""
    size = sum(
        int(bits or 8) // 8 * math.prod(map(int, filter(None, lengths.split(","))))
        for bits, lengths in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", result)
    )
    if kind == "collective-permute":
        return size * sum(a != b for a, b in re.findall(r"\{(\d+),(\d+)\}", rest))
    return size * (devices - 1) * {"all-reduce": 2, "reduce-scatter": devices}.get(kind, 1)


def main() -> None:
    counts = (2, 4, 8)
    rows = [
        [name, *(f"{bytes_per_weight(*model, devices):.1f}" for devices in counts)]
        for name, model in MODELS.items()
    ]
    print(table(["bytes for each weight", *(f"{count} devices" for count in counts)], rows))


if __name__ == "__main__":
    os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=8"
    main()
