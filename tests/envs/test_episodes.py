"""Stepping, replay and auto-reset, in every layout."""

import numpy as np
import pytest

from tests.support.compare import assert_same, fields
from tests.support.envs import ACTION, EPISODE, ID, TIME, OldGym, echoes


@pytest.mark.smoke
@pytest.mark.contract
def test_a_step(make_batch):
    batch = make_batch(echoes(1, 5, 5))
    obs, infos = batch.reset()
    assert obs[:, ID].tolist() == [0, 1, 2] and infos == {"times": [[0]] * 3, "level": [0] * 3}
    obs, rewards, terminated, truncated, infos = step = batch.step([7, 8, 9])
    assert obs[:, ACTION].tolist() == [7, 8, 9]
    assert_same(rewards, np.ones(3))
    assert_same(terminated, np.array([True, False, False]))
    assert_same(truncated, np.zeros(3, bool))
    assert_same(step.dones, terminated)
    assert step.ids.tolist() == [0, 1, 2] and step[1] is rewards
    assert step.env_infos[1] == {"times": [0, 1], "level": 0}
    assert step.final_obs == step.final_infos == (None,) * 3
    assert not (step.replayed.any() or step.was_reset.any() or step.crashed.any())
    assert len(batch) == batch.batch_size == 3 and batch.single_action_space.n == 100
    assert batch.render() == ["env 0", "env 1", "env 2"]


@pytest.mark.parametrize("replay_rewards", [True, False])
def test_a_finished_env_is_replayed(make_batch, replay_rewards):
    batch = make_batch(echoes(1, 5), replay_rewards=replay_rewards)
    batch.reset()
    last = batch.step([1, 1])
    for _ in range(3):
        step = batch.step([2, 2])
        assert_same(step.obs[0], last.obs[0])
        assert step.env_infos[0] == last.env_infos[0]
        assert step.replayed.tolist() == step.terminated.tolist() == [True, False]
        assert step.rewards[0] == (1 if replay_rewards else 0)
    assert batch.get("steps") == [1, 4]


@pytest.mark.parametrize("mode", [True, "next_step"])
def test_next_step_reset(make_batch, mode):
    batch = make_batch(echoes(1, 5), mode)
    batch.reset()
    assert batch.step([1, 1]).dones.tolist() == [True, False]
    step = batch.step([2, 2])
    assert step.obs[0, [EPISODE, TIME, ACTION]].tolist() == [2, 0, -1]
    assert step.rewards.tolist() == [0, 2] and not step.dones.any()
    assert step.was_reset.tolist() == [True, False]


def test_same_step_reset(make_batch):
    batch = make_batch(echoes(1, 5), "same_step")
    batch.reset()
    step = batch.step([4, 4])
    assert step.obs[0, [EPISODE, TIME]].tolist() == [2, 0] and step.infos["times"][0] == [0]
    assert step.final_obs[0][[EPISODE, TIME, ACTION]].tolist() == [1, 1, 4]
    assert step.final_infos == ({"times": [0, 1], "level": 0}, None)
    assert step.rewards[0] == 1 and step.dones.tolist() == step.was_reset.tolist() == [True, False]
    assert batch.step([5, 5]).final_obs[0][ACTION] == 5


@pytest.mark.shared_workers
def test_a_partial_reset_touches_no_other_env_and_cancels_the_automatic_one(make_batch):
    batch = make_batch(echoes(1, 1, 5, 5), True)
    batch.reset()
    batch.step([0] * 4)
    assert batch[[2, 0]].reset().obs[:, ID].tolist() == [2, 0]
    step = batch.step([6] * 4)
    assert step.obs[:, ACTION].tolist() == [6, -1, 6, 6]
    assert step.obs[:, EPISODE].tolist() == [2, 2, 2, 1]
    assert step.obs[:, TIME].tolist() == [1, 0, 1, 2]


def test_options(make_batch):
    batch = make_batch(echoes(1, 1), "same_step")
    batch.reset(options=[{"a": 0}, {"a": 1}], keep_options=True)
    batch.step([0, 0])
    batch.reset(options={"b": 2})
    batch.step([0, 0])
    assert [options for _, options in batch.get("resets")[1]] == [
        {"a": 1},
        {"a": 1},
        {"b": 2},
        None,
    ]


def test_load_needs_a_reset(make_batch):
    batch = make_batch(echoes(1, 1))
    batch.reset()
    batch.step([0, 0])
    batch[1].load(["next"])
    with pytest.raises(RuntimeError, match=r"reset\(\) before step\(\): env 1 "):
        batch.step([0, 0])
    batch[1].reset()
    assert batch.step([0, 0]).replayed.tolist() == [True, False]


def test_generic_calls_keep_the_episode_state_true(make_batch):
    batch = make_batch(echoes(2, 2, 2))
    batch.seed([11, 12, 13])
    batch.call("reset")
    assert [resets[0][0] for resets in batch.get("resets")] == [11, 12, 13]
    batch.step([1] * 3)
    assert [result[2] for result in batch.call("step", 2)] == [True] * 3
    assert batch.last.obs[:, ACTION].tolist() == [2] * 3
    batch.envs[0].call("reset")
    batch.envs[1].call("unwrapped.reset")
    assert batch.step([3] * 3).replayed.tolist() == [False, False, True]
    batch.envs[2].call("load", "other")
    with pytest.raises(RuntimeError, match="env 2"):
        batch.step([3] * 3)


def test_a_generic_seed_replaces_a_pending_one(make_batch):
    batch = make_batch([OldGym])
    batch.seed([1])
    batch.call("seed", 2)
    batch.reset()
    assert batch.get("calls") == [[("seed", 2), "reset"]]


@pytest.mark.contract
@pytest.mark.parametrize("mode", [False, "next_step", "same_step"])
def test_kept_results_never_change(make_batch, mode):
    batch = make_batch(echoes(2, 3, 4), mode)
    batch.reset(seed=0)
    steps = [batch.step([time] * 3) for time in range(6)]
    batch.close()
    twin = make_batch(echoes(2, 3, 4), mode)
    twin.reset(seed=0)
    for time, kept in enumerate(steps):
        step = twin.step([time] * 3)
        assert_same(fields(kept), fields(step))
        step.obs[:] = step.rewards[:] = -5
        for times in step.infos["times"]:
            times.append("edited")
        assert_same(fields(twin.last), fields(kept))
    assert_same(fields(batch.last), fields(steps[-1]))


@pytest.mark.contract
def test_views_without_a_copy_are_read_only_and_outlive_the_batch(make_async):
    batch = make_async(echoes(), copy=False)
    batch.reset()
    first = batch[:2].step([1, 2]).obs
    for action in range(5):
        second = batch[2:].step([action] * 2).obs
    batch.close()
    assert first[:, ACTION].tolist() == [1, 2] and second[:, ACTION].tolist() == [4, 4]
    assert not first.flags.writeable and not second.flags.writeable


@pytest.mark.not_on_ray("no shared memory")
def test_views_without_a_copy_are_the_workers_memory(make_async):
    batch = make_async(echoes(), copy=False)
    batch.reset()
    steps = [batch.step([0] * 4) for _ in range(3)]
    assert np.shares_memory(steps[0].obs, steps[2].obs)
