"""What the adapters assume of a CUDA GPU."""

import math

# A GPU wants few, large kernels. This keeps the root solver's scratch under 2 GB in float64.
STACK_ENTRIES = 2**24
# A screened step waits for the GPU once for each stack, where a staged one waits once in all.
SMALL_MODEL = 2**26

# NVIDIA's compute capabilities with half-rate float64. The others have 1/32 or 1/64.
_FAST_FLOAT64 = ("6.0", "7.0", "8.0", "9.0", "10.0")

# Up to 32, cuSOLVER decomposes a whole stack in one call. Above 2048, one matrix fills the GPU.
_SLOW_EIGH_SIZES = range(33, 2049)


def eigh_cost(compute_capability: str, bits: int, size: int) -> float:
    """Any number of batched products should beat an `eigh` call for each matrix, or none."""
    fast_products = bits == 32 or compute_capability in _FAST_FLOAT64
    return math.inf if fast_products and size in _SLOW_EIGH_SIZES else 0
