"""What the pure core needs of an array library: these parts of the Array API."""

from typing import Any

from shampoo_ref.backend.aliases import Array

_FUNCTIONS = """__array_namespace_info__ abs all any arange argsort asarray asin astype bool
    broadcast_to clip concat copysign cos cumulative_sum empty expm1 eye finfo float32 floor
    full_like iinfo int32 isdtype isfinite isinf isnan log log1p log2 max maximum min minimum
    nonzero ones_like permute_dims pi reshape sign sin sqrt stack sum take take_along_axis uint8
    where zeros zeros_like"""
_LINEAR_ALGEBRA = "diagonal eigh eigvalsh matrix_norm qr solve svd vector_norm"
_ATTRIBUTES = "device mT"


def require_array_api(xp: Any, array: Array) -> None:
    """Refuse a library that a step would fail on, with all that it lacks."""
    linalg = getattr(xp, "linalg", None)
    missing = [f"linalg.{name}" for name in _LINEAR_ALGEBRA.split() if not hasattr(linalg, name)]
    missing += [name for name in _FUNCTIONS.split() if not hasattr(xp, name)]
    # By `dir`, since reading mT raises for a vector.
    missing += [f"array.{name}" for name in _ATTRIBUTES.split() if name not in dir(array)]
    if missing:
        library = xp.__name__.removeprefix("array_api_compat.")
        raise TypeError(
            f"{library} lacks these parts of the Array API, which a step needs: "
            f"{', '.join(missing)}. Convert the arrays, for example to NumPy's"
        )
