"""A sheet loses nothing of its rows."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from remoteobj._batch.latest import Latest
from remoteobj._data.messages import DONE, NO_SLOT, REPLAYED, REWARD, SLOT, WAS_RESET
from remoteobj._data.sheets import IDS, INFOS, ODD, fill_sheet, join, row_of, sheet_of
from remoteobj._wire.copies import freeze
from remoteobj._wire.serialize import Plain, dumps, loads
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


@given(st.lists(st.just([0, 1, 2, 3]) | st.lists(st.integers(0, 3), min_size=1, unique=True)))
def test_a_step_is_never_given_the_slot_of_a_latest_result(views):
    latest, expected = Latest(4), {}
    for turn, ids in enumerate(map(tuple, views)):
        slot = latest.free_slot([(0, ids)])
        assert slot == NO_SLOT or all(latest.row(env)[SLOT] != slot for env in ids)
        latest.keep(fill_sheet(ids, slot, [float(turn)] * len(ids)))
        expected.update(dict.fromkeys(ids, turn))
        assert {env: latest.row(env)[REWARD] for env in expected} == expected


def test_ended_envs_are_listed_in_order_whichever_sheet_has_them():
    latest = Latest(4)
    for marks in {3: DONE, 0: DONE, 1: 0}, {2: DONE | REPLAYED, 1: WAS_RESET}:
        rows = [(env, 1, None, 0.0, False, False, {}, each, None) for env, each in marks.items()]
        latest.keep(sheet_of(rows))
    assert latest.ended() == [0, 2, 3]
    latest.keep(fill_sheet((3,), 0, [1.0]))
    assert latest.ended() == [0, 2]
