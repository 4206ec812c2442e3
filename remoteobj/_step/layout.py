"""Where the arrays and numbers of a nested value lie in a fixed number of bytes.

A layout has the value's dicts and tuples as `Branch`es, a `Leaf` for each array or number, and
`None` for each other part. `loop_c.c` reads both kinds of tuple by position.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple, Union

import numpy as np

# For each type of number, the code of its dtype, which is also its format for `struct`.
NUMBER_CODES: dict[type, str] = {np.dtype(code).type: code for code in "?bhilqBHILQefd"}
NUMBER_CODES |= {bool: "?", int: np.dtype(np.int64).char, float: "d"}


class Leaf(NamedTuple):
    kind: type  # Exactly the value's type.
    dtype: Any
    shape: tuple[int, ...]
    start: int
    size: int


class Branch(NamedTuple):
    kind: type
    keys: tuple[Any, ...]  # Of a tuple, its indices.
    parts: tuple[Any, ...]


Layout = Union[Leaf, Branch, None]


def leaves_of(layout: Layout) -> list[Leaf]:
    if isinstance(layout, Branch):
        return [leaf for each in layout.parts for leaf in leaves_of(each)]
    return [layout] if layout else []


def strides_of(leaf: Leaf) -> list[int]:
    inner_shapes = (leaf.shape[axis + 1 :] for axis in range(len(leaf.shape)))
    return [math.prod(shape) * leaf.dtype.itemsize for shape in inner_shapes]


def usual_dtype(dtype: Any) -> Any:
    """The very object that new arrays have as their dtype, in place of an unpickled copy of it."""
    return np.dtype(dtype.char) if dtype.kind in "biufc" and dtype.isnative else dtype
