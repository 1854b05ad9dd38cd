"""Type aliases. The Array API has no static array type yet, so arrays are `Any`."""

import functools
from typing import Any

type Array = Any
type Shape = tuple[int, ...]

# An array, or nested lists, tuples and dicts of arrays.
type Tree = Any

# The named arrays that a method keeps for a stack. Each has the block axis first.
type Entries = dict[str, Array]


@functools.lru_cache(typed=True)  # One library's dtypes are not to be compared with another's.
def dtype_name(dtype: Any) -> str:
    """Such as "float32", whichever library it is from."""
    return str(dtype).rpartition(".")[2]
