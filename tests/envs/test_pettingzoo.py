import numpy as np
import pytest
from mpe2 import simple_adversary_v3, simple_speaker_listener_v4

from remoteobj import SyncBatch
from tests.support.compare import assert_same


@pytest.mark.parametrize("module", [simple_adversary_v3, simple_speaker_listener_v4])
def test_agents_of_different_shapes_match_the_bare_envs(make_batch, module):
    build = module.parallel_env
    batch, envs = (
        make_batch([lambda: build(max_cycles=4)] * 3),
        [build(max_cycles=4) for _ in "123"],
    )
    agents = envs[0].possible_agents
    assert batch.single_action_space == {agent: envs[0].action_space(agent) for agent in agents}

    def by_agent(dicts, dtype=None):
        return {agent: np.array([each[agent] for each in dicts], dtype) for agent in agents}

    obs = batch.reset(seed=[0, 1, 2]).obs
    assert_same(obs, by_agent([env.reset(seed=seed)[0] for seed, env in enumerate(envs)]))
    assert len({array.shape for array in obs.values()}) > 1
    for time in range(4):
        actions = [dict.fromkeys(agents, (time + index) % 3) for index in range(3)]
        step = batch.step(by_agent(actions))
        columns = list(
            zip(*(env.step(a) for env, a in zip(envs, actions, strict=True)), strict=True)
        )
        assert_same(step[:4], tuple(map(by_agent, columns, (None, float, bool, bool))))
        assert step.dones.tolist() == [time == 3] * 3


def test_set_passes_pettingzoos_wrappers(make_batch):
    batch = make_batch([simple_adversary_v3.parallel_env])
    batch.set("max_cycles", 1)
    agents = batch.reset().obs
    assert batch.step([dict.fromkeys(agents, 0)]).dones.tolist() == [True]


def test_a_turn_based_env_is_explained():
    with pytest.raises(TypeError, match="parallel_env"):
        SyncBatch([simple_adversary_v3.env])


def test_the_remedy_for_a_turn_based_game_works():
    from pettingzoo.classic import tictactoe_v3
    from pettingzoo.utils import turn_based_aec_to_parallel

    with pytest.raises(TypeError, match="turn_based_aec_to_parallel"):
        SyncBatch([tictactoe_v3.env], api="pettingzoo")
    batch = SyncBatch([lambda: turn_based_aec_to_parallel(tictactoe_v3.env())])
    batch.reset()
    for square in 0, 3, 1, 4, 2:
        step = batch.step({"player_1": [square], "player_2": [square]})
    assert step.dones.all() and step.rewards["player_1"].tolist() == [1]
