"""Everything that a variant is written with. docs/variants.md explains it."""

from shampoo_ref import grafting
from shampoo_ref.aliases import Array, Entries, Shape
from shampoo_ref.config import DEFAULT_MAX_DIM
from shampoo_ref.factors import accumulate_gram, block_norms, mode_product, rescale, unfold
from shampoo_ref.mixed import MixedMethod
from shampoo_ref.options import (
    COUNT,
    DECAY,
    FLAG,
    NON_NEGATIVE,
    NONE,
    POSITIVE,
    Rule,
    number,
    one_of,
    option,
    sequence_of,
)
from shampoo_ref.pipeline import StageError
from shampoo_ref.roots import inverse_root, normalize
from shampoo_ref.stages import Method, Step
from shampoo_ref.step import AdamWShampoo, AveragedShampoo, Shampoo

__all__ = [
    "COUNT",
    "DECAY",
    "DEFAULT_MAX_DIM",
    "FLAG",
    "NONE",
    "NON_NEGATIVE",
    "POSITIVE",
    "AdamWShampoo",
    "Array",
    "AveragedShampoo",
    "Entries",
    "Method",
    "MixedMethod",
    "Rule",
    "Shampoo",
    "Shape",
    "StageError",
    "Step",
    "accumulate_gram",
    "block_norms",
    "grafting",
    "inverse_root",
    "mode_product",
    "normalize",
    "number",
    "one_of",
    "option",
    "rescale",
    "sequence_of",
    "unfold",
]
