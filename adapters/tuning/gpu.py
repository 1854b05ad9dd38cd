"""What the adapters assume of a CUDA GPU."""

import math

# A GPU wants few, large kernels. This keeps the root solver's scratch under 2 GB in float64.
STACK_ENTRIES = 2**24
# A screened step waits for the GPU once for each stack, where a staged one waits once in all.
SMALL_MODEL = 2**26

# NVIDIA's compute capabilities with half-rate float64. The others have 1/32 or 1/64.
_FAST_FLOAT64 = ("6.0", "7.0", "8.0", "9.0", "10.0")

# Up to this size, every library decomposes a whole stack in one quick call.
MOST_FOR_JACOBI = 32
_FILLS_THE_GPU = 2048


def eigh_cost(compute_capability: str, bits: int, size: int) -> float:
    """In batched products. Where those are fast, the longest iteration beats `eigh`."""
    fast_products = bits == 32 or compute_capability in _FAST_FLOAT64
    return math.inf if fast_products and MOST_FOR_JACOBI < size <= _FILLS_THE_GPU else 0
