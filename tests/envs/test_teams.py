"""Multi-agent envs."""

from functools import partial

import numpy as np
import pytest

from remoteobj import SyncBatch, WorkerDied
from tests.support.compare import assert_same
from tests.support.envs import Echo
from tests.support.objects import kill_self
from tests.support.teams import Battle, Dwindling, Lists

TEAMS = [partial(Dwindling, scout=1, tank=3), partial(Dwindling, scout=2, tank=2)]
ACTIONS = {"scout": np.array([1, 2]), "tank": np.array([3, 4])}


def listed(by_agent):
    return {agent: array.tolist() for agent, array in by_agent.items()}


def test_the_episode_goes_on_until_every_agent_has_left(make_batch):
    batch = make_batch(TEAMS)
    assert listed(batch.reset().agent_mask) == {"scout": [True] * 2, "tank": [True] * 2}
    step = batch.step(ACTIONS)
    assert listed(step.terminated) == {"scout": [True, False], "tank": [False, False]}
    assert step.dones.tolist() == [False, False]

    step = batch.step(ACTIONS)
    assert listed(step.agent_mask) == {"scout": [False, True], "tank": [True, True]}
    assert_same(step.obs["scout"], np.array([[0], [3]], np.float32))
    assert_same(step.rewards, {"scout": np.array([0.0, 2]), "tank": np.array([3.0, 4])})
    assert step.dones.tolist() == [False, True]

    step = batch[0].step([{"tank": 5}])
    assert_same(step.obs["scout"], np.zeros((1, 1), np.float32))
    assert step.dones.tolist() == [True] and batch.step(ACTIONS).replayed.all()


def test_an_agent_that_never_appeared_is_zeros(make_batch):
    obs = make_batch([partial(Dwindling, scout=1)]).reset().obs
    assert_same(obs["tank"], np.zeros((1, 2), np.float32))


@pytest.mark.parametrize("mode", ["next_step", "same_step"])
def test_agents_return_with_a_reset(make_batch, mode):
    batch = make_batch(TEAMS, mode)
    batch.reset()
    step = [batch.step(ACTIONS) for _ in range(4 if mode == "next_step" else 3)][-1]
    assert step.was_reset[0] and step.agent_mask["scout"][0] and step.obs["tank"][0, 0] == 1
    if mode == "same_step":
        assert list(step.final_obs[0]) == ["tank"] and step.terminated["tank"][0]
    else:
        assert step.rewards["tank"][0] == 0 and not step.terminated["tank"][0]


@pytest.mark.shared_workers
def test_a_crash_truncates_the_agents_that_were_there(make_async):
    batch = make_async(TEAMS, on_crash="restart")
    batch.reset()
    batch.step(ACTIONS)
    batch[0].step([{"tank": 0}])
    with pytest.raises(WorkerDied):
        batch[0].apply(kill_self)
    step = batch.step(ACTIONS)
    assert listed(step.truncated) == {"scout": [False, False], "tank": [True, False]}
    assert step.crashed.tolist() == [True, False] and step.rewards["tank"][0] == 0


def test_a_mix_of_known_apis_is_refused_at_once():
    with pytest.raises(TypeError, match="env 0 is 'smac', env 1 is 'gymnasium'"):
        SyncBatch([Battle, Echo])


def test_smac(make_batch):
    batch = make_batch([Battle] * 2, "same_step")
    assert batch.call("get_env_info")[0]["n_agents"] == 2
    with pytest.warns(UserWarning, match="cannot take a seed"):
        obs, _ = batch.reset(seed=0)
    shapes = {name: array.shape for name, array in obs.items()}
    assert shapes == {"obs": (2, 2, 2), "state": (2, 3), "avail_actions": (2, 2, 3)}
    obs, rewards, dones, _ = batch.step(np.array([[2, 2], [1, 1]]))
    assert obs["avail_actions"][0].tolist() == [[1, 0, 0], [0, 1, 1]]
    assert rewards.tolist() == [2, 0] and not dones.any()

    step = batch.step(np.array([[0, 2], [0, 1]]))
    assert step.terminated.tolist() == [True, False] and step.final_infos[0] == {"battle_won": True}
    assert step.final_obs[0]["state"].tolist() == [0, 9, 0]
    assert step.final_obs[0]["avail_actions"][0].tolist() == [1, 0, 0]
    assert step.obs["state"].tolist() == [[1, 9, 3], [0, 9, 3]]
    assert [batch[1].step([[0, 1]]).truncated[0] for _ in range(2)] == [False, True]


def test_lists_by_agent(make_batch):
    batch = make_batch([Lists] * 2, True)
    batch.reset()
    obs, rewards, dones, infos = batch.step([[1, 2], [3, 4]])
    assert_same(obs, ([np.ones(1), np.ones(2)],) * 2)
    assert rewards.tolist() == [[1, 2], [3, 4]] and dones.tolist() == [False, False]
    assert infos == {"agents": [[{"a": 0}, {"a": 1}]] * 2}
    assert batch[0].step([[0, 0]]).dones.tolist() == [True]
    assert batch.step([[5, 6]] * 2).rewards.tolist() == [[0, 0], [5, 6]]
    batch[0].reset()
    assert batch.step([[0, 0]] * 2).rewards.shape == (2, 2)
    assert batch[1].last.rewards.shape == (1, 2)


def test_a_misspelt_agent_is_an_error():
    batch = SyncBatch(TEAMS)
    batch.reset()
    with pytest.raises(ValueError, match="scuot"):
        batch.step(ACTIONS | {"scuot": [0, 0]})
