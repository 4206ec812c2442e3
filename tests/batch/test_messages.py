"""`Results` lose nothing when they are split, joined or sent."""

import marshal

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from remoteobj import SyncBatch
from remoteobj._envs.writer import ResultsWriter
from remoteobj._step.frozen import thaw
from remoteobj._step.messages import DONE, REPLAYED, WAS_RESET, join, results_from
from remoteobj._step.obs_buffer import NO_SLOT
from remoteobj._wire.serialize import dumps, loads
from remoteobj.compat.gymnasium import AsyncVectorEnv
from tests.support.compare import assert_same
from tests.support.envs import TIME, echoes
from tests.support.values import nested_values

rows = st.fixed_dictionaries(
    {
        "obs": nested_values,
        "reward": st.sampled_from([0.5, 2, True, np.float32(1), np.int8(3)]),
        "flags": st.sampled_from([0, DONE, WAS_RESET, DONE | REPLAYED]),
        "info": st.sampled_from([{}, {"lives": 3}, {np.int64(1): np.float16(2)}]),
        "extras": st.sampled_from([{}, {"final_obs": "last"}]),
    }
)


def written(each, first=0):
    out = ResultsWriter(len(each), local=False)
    for env, row in enumerate(each, first):
        out.add(env, **row)
    return out.finish()


def read(results, env):
    row = results.row(env)
    return {
        "obs": thaw(row.obs[env]),
        "reward": thaw(row.rewards[0]),
        "flags": row.flags[0],
        "info": thaw(row.infos.get(env, {})),
        "extras": row.extras.get(env, {}),
    }


@given(st.lists(rows, min_size=1, max_size=6), st.data())
def test_rows_survive_any_split_and_order(each, data):
    cut = data.draw(st.integers(0, len(each)))
    order = data.draw(st.permutations(range(len(each))))
    parts = [written(each[:cut]), written(each[cut:], cut)]
    whole = join(parts)
    shuffled = join(map(whole.row, order))
    assert shuffled.ids == order
    assert_same([read(shuffled, env) for env in range(len(each))], each)
    assert [part.ids for part in parts] == [list(range(cut)), list(range(cut, len(each)))]


@given(rows)
def test_results_travel_by_marshal_unchanged(row):
    packet = dumps(written([row]))
    assert marshal.loads(packet)[0] == [0]
    assert_same(read(results_from(loads(packet)), 0), row)


@given(st.lists(st.just([0, 1, 2, 3]) | st.lists(st.integers(0, 3), min_size=1, unique=True)))
def test_a_step_is_never_given_the_slot_of_a_latest_result(views):
    batch, held, times = SyncBatch(echoes()), {}, np.zeros(4, int)
    batch.reset()
    for ids in views:
        slots = dict(zip(ids, batch[ids].step([0] * len(ids))._results.slots, strict=True))
        assert all(slot == NO_SLOT or slot != held.get(env) for env, slot in slots.items())
        held |= slots
        times[ids] += 1
        assert_same(batch.last.obs[:, TIME], times)


def test_ended_envs_are_listed_in_order_however_they_got_there(closing):
    batch = closing(AsyncVectorEnv(echoes(1, 9, 2, 1), workers=2, autoreset_mode="Disabled"))._batch
    batch.reset()
    batch.step([0] * 4)
    batch[2].step([0])
    assert batch.ended() == [0, 2, 3]
    batch[3].reset()
    assert batch.ended() == [0, 2]
