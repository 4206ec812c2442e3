import marshal
import pickle
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from remoteobj import SerializationError
from remoteobj._step.frozen import freeze, freeze_info, join_records, thaw
from tests.support.compare import assert_same
from tests.support.values import arrays, arrays_in, nested_values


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


numbers = st.one_of(
    st.booleans() | st.integers() | st.floats(),
    npst.scalar_dtypes().flatmap(npst.from_dtype),
    arrays,
    arrays.map(np.transpose),
)


@given(st.dictionaries(st.text(max_size=2) | st.booleans(), numbers, min_size=1, max_size=4))
def test_an_info_is_the_same_alone_and_by_column(info):
    frozen = marshal.loads(marshal.dumps(freeze_info(info, local=False)))
    assert_same(thaw(frozen), info)
    assert list(thaw(frozen)) == list(info)
    if records := join_records([frozen] * 2):
        lists = records[0].lists_of(records[1])
        assert_same(lists, {key: [value] * 2 for key, value in info.items()})
        assert all(each.flags.writeable and each.flags.aligned for each in arrays_in(lists))


def test_only_infos_of_one_kind_make_a_table():
    first = {"x": np.float32(1), "n": 2, "mask": np.ones(3, np.int8), "long": np.int64(3)}
    others = (
        {"n": 2.0},
        {"n": 2**63},
        {"mask": np.ones(3, np.uint8)},
        {"mask": np.ones(2)},
        {"y": 1},
    )
    assert join_records([freeze_info(first, local) for local in (False, True)])
    for other in others:
        assert not join_records([freeze_info(info, False) for info in (first, first | other)])
