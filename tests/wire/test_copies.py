import pickle
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from remoteobj import SerializationError
from remoteobj._wire.copies import freeze, thaw
from tests.support.compare import assert_same
from tests.support.values import arrays_in, nested_values


@given(nested_values, st.booleans())
def test_a_thawed_value_equals_the_original_and_shares_nothing(value, local):
    frozen = freeze(value, local)
    first, second = thaw(frozen), thaw(frozen)
    assert_same(first, value)
    for original, one, other in zip(*map(arrays_in, (value, first, second)), strict=True):
        assert one.flags.writeable
        assert not np.shares_memory(one, original) and not np.shares_memory(one, other)


def test_small_arrays_and_scalars_are_not_pickled_as_numpy_objects():
    value = {"array": np.zeros(3), "scalars": (np.float32(1), np.int64(2), np.True_)}
    assert b"numpy" not in pickle.dumps(freeze(value))


def test_a_value_that_contains_itself():
    value = [1]
    value.append(value)
    copy = thaw(freeze(value))
    assert copy[1] is copy and copy is not value


def test_an_unpicklable_value_can_stay_but_not_travel():
    lock = threading.Lock()
    assert thaw(freeze({"lock": lock}, local=True)) == {"lock": lock}
    with pytest.raises(SerializationError, match="lock"):
        freeze({"lock": lock})
