"""A sheet loses nothing of its rows."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from remoteobj._batch.rows import DONE, NO_SLOT, REPLAYED, WAS_RESET
from remoteobj._batch.sheets import IDS, INFOS, ODD, fill_sheet, join, row_of, sheet_of
from remoteobj._wire.frozen import freeze
from remoteobj._wire.pickling import Plain, dumps, loads
from tests.support.compare import assert_same

flags = st.sampled_from([False, False, True, True, {np.int64(0): True}])
results = st.tuples(
    st.sampled_from([1, 1, 1, 0, NO_SLOT]),
    st.sampled_from([None, None, None, ["text"]]),
    st.sampled_from([0.5, 2, True, freeze(np.float32(1)), np.float32(1)]),
    flags,
    flags,
    st.sampled_from([{}, {}, {"lives": 3}]),
    st.sampled_from([0, DONE, WAS_RESET, DONE | REPLAYED]),
    st.sampled_from([None, None, None, ("last", {})]),
)


@given(st.lists(results, min_size=1, max_size=6), st.data())
def test_rows_survive_any_split_and_order(each, data):
    rows = [(env, *result) for env, result in enumerate(each)]
    cut = data.draw(st.integers(0, len(rows)))
    order = tuple(data.draw(st.permutations(range(len(rows)))))
    parts = [sheet_of(rows[:cut]), sheet_of(rows[cut:])]
    whole = join(parts, order)
    assert whole[IDS] == order
    assert_same([row_of(whole, env) for env in range(len(rows))], rows)
    assert_same(parts, [sheet_of(rows[:cut]), sheet_of(rows[cut:])])


@given(results)
def test_a_sheet_with_no_infos_or_odd_rows_is_plain(result):
    sheet = fill_sheet((4, 5), 1, [0.25, (5, *result)])
    assert row_of(sheet, 4) == (4, 1, None, 0.25, False, False, {}, 0, None)
    if not (sheet[INFOS] or sheet[ODD]):
        assert_same(loads(dumps(Plain(sheet))), sheet)
