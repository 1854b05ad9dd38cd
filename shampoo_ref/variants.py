"""Everything that a variant is written with. docs/variants.md explains it."""

from shampoo_ref.algorithms.adamw_fallback import MixedMethod
from shampoo_ref.algorithms.declarations import (
    COUNT,
    DECAY,
    FLAG,
    NON_NEGATIVE,
    NONE,
    POSITIVE,
    Entry,
    Rule,
    number,
    one_of,
    option,
    sequence_of,
)
from shampoo_ref.algorithms.method import Cost, Method, Step, noise_floor
from shampoo_ref.algorithms.shampoo import AdamWShampoo, AveragedShampoo, Shampoo
from shampoo_ref.algorithms.shampoo_options import (
    DEFAULT_MAX_DIM,
    INTERVAL,
    Interval,
    has_full_factor,
    interval_at,
)
from shampoo_ref.algorithms.soap import eigenbasis
from shampoo_ref.backend import Array, Entries, Shape
from shampoo_ref.linalg.factors import accumulate_gram, block_norms, mode_product, rescale, unfold
from shampoo_ref.linalg.roots import inverse_root, normalize
from shampoo_ref.runtime.stages import StageError

__all__ = [
    "COUNT",
    "DECAY",
    "DEFAULT_MAX_DIM",
    "FLAG",
    "INTERVAL",
    "NONE",
    "NON_NEGATIVE",
    "POSITIVE",
    "AdamWShampoo",
    "Array",
    "AveragedShampoo",
    "Cost",
    "Entries",
    "Entry",
    "Interval",
    "Method",
    "MixedMethod",
    "Rule",
    "Shampoo",
    "Shape",
    "StageError",
    "Step",
    "accumulate_gram",
    "block_norms",
    "eigenbasis",
    "has_full_factor",
    "interval_at",
    "inverse_root",
    "mode_product",
    "noise_floor",
    "normalize",
    "number",
    "one_of",
    "option",
    "rescale",
    "sequence_of",
    "unfold",
]
