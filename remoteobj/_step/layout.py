"""Layouts, which say where the arrays and numbers of a nested value lie in a fixed run of bytes.

Observations and infos mostly have the same structure at every step. With a layout, each new value
is copied into place, and need not be pickled.

A layout is a tree. It has a `Branch` for each of the value's dicts and tuples, a `Leaf` for each
array or number, and `None` for anything else, which has no place in the bytes. `loop_c.c` reads the
fields of both tuples by position.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple, Union

import numpy as np

NUMPY_CODES = "?bhilqBHILQefd"  # Those of NumPy's bool, integers and floats.

# For each type of number, the code of its dtype, which is also its format for `struct`.
NUMBER_CODES: dict[type, str] = {np.dtype(code).type: code for code in NUMPY_CODES}
NUMBER_CODES |= {bool: "?", int: np.dtype(np.int64).char, float: "d"}


class Leaf(NamedTuple):
    """The place of one array or number."""

    kind: type  # Exactly the value's type.
    dtype: Any
    shape: tuple[int, ...]
    start: int  # In bytes, like `size`.
    size: int


class Branch(NamedTuple):
    """The layout of a dict or a tuple."""

    kind: type
    keys: tuple[Any, ...]  # For a tuple, its indices.
    children: tuple[Any, ...]  # A `Layout` for each key.


Layout = Union[Leaf, Branch, None]


def leaves_of(layout: Layout) -> list[Leaf]:
    if layout is None:
        return []
    if isinstance(layout, Leaf):
        return [layout]
    return [leaf for child in layout.children for leaf in leaves_of(child)]


def strides_of(leaf: Leaf) -> list[int]:
    """The strides of the leaf's array, which is in C order."""
    inner_shapes = (leaf.shape[axis + 1 :] for axis in range(len(leaf.shape)))
    return [math.prod(shape) * leaf.dtype.itemsize for shape in inner_shapes]


def with_usual_dtypes(layout: Layout) -> Layout:
    """`layout` with the very dtype objects that new arrays have, in place of unpickled copies.

    The loop compares dtypes by identity first, which is much faster than by equality.
    """
    if layout is None:
        return None
    if isinstance(layout, Branch):
        children = tuple(with_usual_dtypes(child) for child in layout.children)
        return layout._replace(children=children)
    if layout.dtype.kind in "biufc" and layout.dtype.isnative:
        return layout._replace(dtype=np.dtype(layout.dtype.char))
    return layout


def round_up(size: int, unit: int) -> int:
    return size + -size % unit
