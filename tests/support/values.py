"""Awkward values, by example and by strategy."""

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst


def read_only(array):
    array.flags.writeable = False
    return array


AWKWARD_ARRAYS = {
    "float16": np.array([0.1, 2], np.float16),
    "bool": np.array([True, False]),
    "strided": np.arange(24).reshape(4, 6)[::2, ::3],
    "fortran": np.asfortranarray(np.arange(6.0).reshape(2, 3)),
    "big-endian strided": np.arange(8, dtype=">i4")[::2],
    "empty": np.zeros((0, 3), np.float32),
    "0-d": np.array(5, np.uint8),
    "structured": np.array([(1, 2.5)], [("a", "i2"), ("b", "f4")]),
    "objects": np.array([{"a": 1}, None], object),
    "text": np.array(["ab", "é"]),
    "dates": np.array(["2020-01-01"], "datetime64[D]"),
    "read-only": read_only(np.arange(3)),
    "large": np.arange(300_000, dtype=np.float32),
    "large read-only": read_only(np.arange(100_000)),
}

arrays = npst.arrays(
    npst.scalar_dtypes() | npst.unicode_string_dtypes(), npst.array_shapes(min_dims=0, min_side=0)
)
leaves = st.one_of(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary(),
    arrays,
    arrays.map(np.transpose),
    arrays.map(read_only),
    arrays.map(lambda array: array[::-2] if array.ndim else array),
    npst.scalar_dtypes().flatmap(npst.from_dtype),
    st.frozensets(st.integers(), max_size=2),
)
nested_values = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(st.text(max_size=3) | st.integers(), inner, max_size=3)
    ),
    max_leaves=8,
)


def arrays_in(value):
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from arrays_in(item)
