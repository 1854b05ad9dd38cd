"""JAX's compile time against `optax.adamw`'s, on distinct shapes: python -m benchmarks.compiling"""

import argparse
import time

import jax
import numpy as np
import optax

from benchmarks.timing import table
from shampoo_ref.adapters.jax import adamw_shampoo, recommended


def seconds(tx: optax.GradientTransformation, count: int) -> float:
    """To trace and compile one update."""
    shapes = [(24 + 2 * at, 25 + 2 * at) for at in range(count)]
    params = {f"p{at}": jax.ShapeDtypeStruct(shape, np.float32) for at, shape in enumerate(shapes)}
    state, start = jax.eval_shape(tx.init, params), time.perf_counter()
    jax.jit(tx.update).lower(params, state, params).compile()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", nargs="+", type=int, default=[30, 200])
    contenders = {
        "optax.adamw": optax.adamw,
        "adamw_shampoo": adamw_shampoo,
        "recommended": recommended,
    }
    seconds(optax.sgd(1.0), 1)
    rows = [
        [count, *(f"{seconds(make(1e-3), count):.1f}" for make in contenders.values())]
        for count in parser.parse_args().counts
    ]
    print(table(["seconds, by the number of shapes", *contenders], rows))


if __name__ == "__main__":
    main()
