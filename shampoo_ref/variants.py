"""Everything that a variant is written with. docs/variants.md explains it."""

from shampoo_ref.algorithms import grafting
from shampoo_ref.algorithms.adamw_fallback import MixedMethod
from shampoo_ref.algorithms.classic_shampoo import AveragedShampoo, Shampoo
from shampoo_ref.algorithms.declarations import (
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
from shampoo_ref.algorithms.method import Cost, Method
from shampoo_ref.algorithms.refreshing import INTERVAL, Interval, interval_at
from shampoo_ref.algorithms.relatives.bases import eigenbasis
from shampoo_ref.algorithms.relatives.floor import noise_floor
from shampoo_ref.algorithms.shampoo import AdamWShampoo
from shampoo_ref.algorithms.shampoo_options import DEFAULT_MAX_DIM, has_full_factor
from shampoo_ref.algorithms.step import Step
from shampoo_ref.backend import Array, Entries, Shape
from shampoo_ref.linalg.factors import accumulate_gram, block_norms, mode_product, rescale, unfold
from shampoo_ref.linalg.roots import normalize
from shampoo_ref.linalg.solver_choice import inverse_root
from shampoo_ref.runtime.run_stack import StageError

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
    "grafting",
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
