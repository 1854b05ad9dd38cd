"""The seams at which backends differ. The defaults suit any eager Array API library."""

from shampoo_ref.backend.aliases import Array, Entries, Shape, Tree, dtype_name
from shampoo_ref.backend.contract import Contract
from shampoo_ref.backend.tuning import Tuning

__all__ = ["Array", "Backend", "Entries", "Shape", "Tree", "dtype_name"]


class Backend(Contract, Tuning):
    """An Array API namespace, with what an adapter must get right and what it may make faster."""
