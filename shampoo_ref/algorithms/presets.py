"""Named settings of the options."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

# The usual setting of the AlgoPerf winner: AdamWShampoo(params, lr, betas, **ALGOPERF).
ALGOPERF: Mapping[str, Any] = MappingProxyType(
    {
        "block_size": 1024,
        "merge": 1024,
        "refresh_every": 100,
        "start_step": 100,
        "eps": 1e-8,
        "bias_correction": True,
        "graft": "adam",
    }
)
