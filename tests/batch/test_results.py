"""What becomes of observations, rewards and infos."""

import tracemalloc
from collections import namedtuple

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Sequence, Tuple

from remoteobj import SyncBatch
from tests.support.compare import assert_same
from tests.support.envs import Scripted
from tests.support.values import AWKWARD_ARRAYS, arrays_in

Pair = namedtuple("Pair", "a b")


def observe(batch, observations):
    """The batched observations, which must be the same after a reset, a step and in `last`."""
    first = batch.reset(options=[{"obs": obs} for obs in observations]).obs
    assert_same(batch.step([{"obs": obs} for obs in observations]).obs, first)
    assert_same(batch.last.obs, first)
    return first


@pytest.mark.smoke
@pytest.mark.contract
def test_arrays_and_numbers_are_stacked_inside_dicts_and_tuples(make_batch):
    def obs(n):
        return {
            "image": np.full(2, n, np.uint8),
            "more": (n, np.float16(n), n > 1),
            "text": f"t{n}",
        }

    expected = {
        "image": np.array([[1, 1], [2, 2]], np.uint8),
        "more": (np.array([1, 2]), np.array([1, 2], np.float16), np.array([False, True])),
        "text": ("t1", "t2"),
    }
    assert_same(observe(make_batch([Scripted] * 2), [obs(1), obs(2)]), expected)


@pytest.mark.contract
def test_awkward_arrays_keep_their_values_and_dtypes(make_batch):
    obs = observe(make_batch([Scripted] * 2), [AWKWARD_ARRAYS] * 2)
    for name, array in AWKWARD_ARRAYS.items():
        assert_same(obs[name][1, ...], array, name)
    assert all(array.flags.writeable for array in arrays_in(obs))


@pytest.mark.shared_workers
def test_what_cannot_be_stacked_stays_a_tuple(make_batch):
    batch = make_batch([Scripted] * 2)
    observe(batch, [np.zeros(2, np.float32)] * 2)
    for pair in [
        (np.zeros(2, np.float32), np.zeros(3, np.float32)),
        (np.zeros(2, np.float32), np.full(2, 0.1)),
        (np.zeros(2, np.float32), None),
        (1, 0.5),
        ({"a": 1}, {"b": 1}),
        ((1,), (1, 2)),
        ([1], [2]),
        (Pair(1, 2), Pair(3, 4)),
        ("a", "longer"),
    ]:
        assert_same(observe(batch, pair), pair)


@pytest.mark.shared_workers
@pytest.mark.contract
def test_shapes_and_dtypes_may_change_between_steps(make_batch):
    batch = make_batch([Scripted] * 2)
    for array in np.ones(2, np.int8), np.full(2, 300.5), np.ones((3, 3)), np.zeros(2, np.int8):
        obs = observe(batch, [{"x": array, "y": np.ones(1)}] * 2)
        assert_same(obs, {"x": np.stack([array] * 2), "y": np.ones((2, 1))})


def test_a_lone_array_may_change_between_steps(make_batch):
    batch = make_batch([Scripted] * 2)
    first = np.arange(2, dtype=np.float32)
    for array in first, first.astype(">f4"), first.view(np.int32), first[:1], first[None], first:
        obs = observe(batch, [array] * 2)
        assert obs.dtype == array.dtype and obs.tolist() == [array.tolist()] * 2


def test_rewards_of_any_type_beside_plain_observations(make_batch):
    batch = make_batch([Scripted] * 2)
    observe(batch, [np.zeros(1)] * 2)
    for reward in 3, 3.0, np.float64(3), np.float32(3), np.int8(3), np.array(3.0), True:
        step = batch.step([{"obs": np.ones(1), "reward": each} for each in (reward, 0.5)])
        assert_same(step.rewards, np.array([reward, 0.5], np.float64))
        assert_same(batch.last.rewards, step.rewards)
        assert all(array.flags.writeable for array in [*step][:4])


def test_parts_that_can_vary_never_stack_by_luck(make_batch):
    space = Dict(pair=Tuple([Box(0, 1), Sequence(Box(0, 1), stack=True)]))
    obs = {"pair": (np.zeros(1), np.ones((3, 1)))}
    expected = {"pair": (np.zeros((2, 1)), (np.ones((3, 1)),) * 2)}
    assert_same(observe(make_batch([lambda: Scripted(space)] * 2), [obs] * 2), expected)


def test_stack_false_never_stacks(make_batch):
    pair = ({"x": np.zeros(2), "n": 1}, {"x": np.ones(2), "n": 2})
    assert_same(observe(make_batch([Scripted] * 2, stack=False), pair), pair)


@pytest.mark.contract
def test_infos_arrive_unchanged(make_batch):
    batch = make_batch([Scripted] * 3)
    observe(batch, [0] * 3)
    infos = [{"b": 1, "a": [[1], []]}, {"c": np.float32(2), "b": 0.5}, {"b": None, "a": np.ones(2)}]
    rewards = [1, np.float32(0.5), np.array(2.0)]
    step = batch.step(
        [{"obs": 0, "info": i, "reward": r} for i, r in zip(infos, rewards, strict=True)]
    )
    assert list(step.infos) == ["b", "a", "c"]
    assert_same(step.infos["b"], [1, 0.5, None])
    assert_same(step.infos["c"], [None, np.float32(2), None])
    assert_same(step.env_infos, infos)
    assert_same(step.rewards, np.array([1, 0.5, 2]))


@pytest.mark.shared_workers
def test_envs_of_one_worker_may_share_an_array(make_batch):
    shared = np.zeros(1)

    class Sharing(Scripted):
        def step(self, action):
            shared[0] = action["obs"][0]
            return shared, 0.0, False, False, {"seen": shared}

    batch = make_batch([Sharing] * 4)
    batch.reset(options={"obs": np.zeros(1)})
    step = batch.step([{"obs": [n]} for n in range(4)])
    assert step.obs.tolist() == np.array(step.infos["seen"]).tolist() == [[0], [1], [2], [3]]


def test_an_env_that_stays_behind_keeps_only_its_own_result():
    batch = SyncBatch([Scripted] * 32)
    batch.reset(options={"obs": ""})
    tracemalloc.start()
    try:
        for first in range(32):
            batch[first:].step([{"obs": f"{first:500000}"} for _ in range(first, 32)])
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held < 2 * 32 * 500_000
    assert [int(obs) for obs in batch.last.obs] == list(range(32))


def test_infos_of_several_forms_keep_their_types(make_batch):
    class Lake:
        def reset(self, seed=None):
            return 0, {"prob": 1}

        def step(self, ends):
            return 0, 0.0, ends, False, {"prob": np.float32(0.5)} if not ends else {}

    batch = make_batch([Lake] * 3, auto_reset=True)
    batch.reset()
    batch.step([True, False, False])
    step = batch.step([False, False, True])
    step.env_infos[0].clear()
    assert_same(step.infos, {"prob": [1, np.float32(0.5), None]})
    assert_same(batch.last.env_infos, [{"prob": 1}, {"prob": np.float32(0.5)}, {}])
