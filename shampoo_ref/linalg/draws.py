"""Normal draws that depend on a key and a counter alone, so that every backend gets the same.

The bits are Threefry-2x32's (Salmon and others, 2011). They are computed in int32, the one
integer dtype that every backend has, and whose sums wrap round.
"""

import hashlib
import math
from typing import Any

from shampoo_ref.backend import Array, Backend, Shape

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA
_FRACTION_BITS = 23  # So that float32 holds each uniform number exactly.


def fingerprint(text: str) -> int:
    """An int32 that stands for the text."""
    digest = hashlib.blake2b(text.encode(errors="replace"), digest_size=4).digest()
    return int.from_bytes(digest, "little", signed=True)


def normal(backend: Backend, keys: Array, k: Array, shape: Shape, dtype: Any) -> Array:
    """A stack of draws, for a pair of int32 `keys` for each block, by Box and Muller's method."""
    xp, size, device = backend.xp, math.prod(shape), backend.device(keys)
    places = xp.arange((size + 1) // 2, dtype=xp.int32, device=device)
    step = xp.asarray(k, dtype=xp.int32, device=device)
    length, turn = (
        (xp.astype(bits & (2**_FRACTION_BITS - 1), dtype) + 0.5) / 2**_FRACTION_BITS
        for bits in threefry((keys[:, :1], keys[:, 1:]), (places, step))
    )
    radius, angle = xp.sqrt(-2 * xp.log(length)), 2 * math.pi * turn
    draws = xp.concat([radius * xp.cos(angle), radius * xp.sin(angle)], axis=1)
    return xp.reshape(draws[:, :size], (keys.shape[0], *shape))


def threefry(key: tuple[Array, Array], counter: tuple[Array, Array]) -> tuple[Array, Array]:
    keys = (*key, key[0] ^ key[1] ^ _PARITY)
    x, y = counter[0] + keys[0], counter[1] + keys[1]
    for number in range(1, 6):
        for bits in _ROTATIONS[(number - 1) % 2]:
            x = x + y
            y = ((y << bits) | ((y >> (32 - bits)) & (2**bits - 1))) ^ x
        x, y = x + keys[number % 3], y + (keys[(number + 1) % 3] + number)
    return x, y
