import time
from functools import partial

import gymnasium
import numpy as np
import pytest
import tianshou.env
import torch
from gymnasium import spaces
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.data import AsyncCollector, Batch, Collector, VectorReplayBuffer
from tianshou.utils.net.common import Net

from remoteobj.compat.tianshou import ShmemVectorEnv, SubprocVectorEnv
from tests.support.compare import assert_same
from tests.support.envs import ID, TIME, cartpole, echoes
from tests.support.gymnasium_envs import Constant
from tests.support.objects import hang, wait_for

pytestmark = [pytest.mark.extended, pytest.mark.timeout(180)]


class Policy(DiscreteQLearningPolicy):
    def forward(self, batch, *args, **kwargs):
        result = super().forward(batch, *args, **kwargs)
        # On any vector env, `AsyncCollector` fails without these two.
        result.policy, result.state = Batch(q=result.logits.detach()), torch.zeros(len(batch), 1)
        return result


def policy_for(envs):
    torch.manual_seed(0)
    model = Net(state_shape=4, action_shape=2, hidden_sizes=[8])
    return Policy(model=model, action_space=envs.action_space[0])


@pytest.mark.matrix
@pytest.mark.parametrize("kind", [SubprocVectorEnv, ShmemVectorEnv])
@pytest.mark.parametrize("options", [{}, {"workers": 1, "use_caller": True}])
def test_the_collector_gathers_the_same_buffer(kind, options):
    original, buffers = getattr(tianshou.env, kind.__name__), []
    for envs in kind([cartpole] * 3, **options), original([cartpole] * 3):
        assert isinstance(envs, original) and envs.seed(5) == [None] * 3
        collector = Collector(policy_for(envs), envs, buffer := VectorReplayBuffer(900, 3))
        collector.reset()
        collector.collect(n_step=90)
        collector.collect(n_step=60, random=True)
        collector.collect(n_episode=4)
        collector.close()
        names = "obs", "act", "rew", "terminated", "truncated", "obs_next"
        buffers.append([*(getattr(buffer, name) for name in names), buffer.info.env_id])
    assert_same(*buffers)
    assert buffers[0][3].sum() > 4


def test_the_async_collector_works(closing):
    class Slow(gymnasium.Wrapper):
        def step(self, action):
            time.sleep(self.np_random.random() * 0.004)
            return super().step(action)

    envs = closing(SubprocVectorEnv([lambda: Slow(cartpole())] * 4, wait_num=2, timeout=0.002))
    collector = AsyncCollector(policy_for(envs), envs, buffer := VectorReplayBuffer(4000, 4))
    collector.reset()
    assert collector.collect(n_episode=8).n_collected_episodes >= 8
    rows = buffer.sample_indices(0)
    going_on = rows[buffer.next(rows) != rows]
    assert (buffer.obs_next[going_on] == buffer.obs[buffer.next(going_on)]).all()
    assert (buffer.info.env_id[rows] == rows // 1000).all()


class Wide(gymnasium.ObservationWrapper):
    def observation(self, obs):
        return obs.astype(np.float64)


class Nested(gymnasium.ObservationWrapper):
    observation_space = spaces.Dict(box=spaces.Box(-9, 9, (4,)), n=spaces.Discrete(3))

    def observation(self, obs):
        return {"box": obs.astype(np.float64), "n": 1}


@pytest.mark.matrix
@pytest.mark.parametrize("kind", [SubprocVectorEnv, ShmemVectorEnv])
@pytest.mark.parametrize("wrapper", [Wide, Nested])
def test_each_method_gives_what_the_original_does(closing, kind, wrapper):
    def use(envs):
        envs.set_env_attr("length", 2.0, id=1)
        results = [envs.reset(seed=1), envs.reset([2, 0], seed=2), envs.step(np.array([0, 0, 0]))]
        results += envs.step([0], id=1), envs.step(np.array([0, 1]), np.array([2, 1]))
        arrays = [[a.tolist() if a.dtype == object else a for a in each] for each in results]
        attributes = envs.get_env_attr("spec", [1, 1]), envs.get_env_attr("missing")
        return arrays, attributes, envs.action_space, len(envs)

    env_fns, original = [lambda: wrapper(cartpole())] * 3, getattr(tianshou.env, kind.__name__)
    assert_same(use(closing(kind(env_fns))), use(closing(original(env_fns))))


@pytest.mark.parametrize(
    "cases",
    [
        [(spaces.Box(0, 9, (1,)), 2.0)] * 2,
        [(spaces.Box(0, 9, (2,)), (1, 2))] * 2,
        [(spaces.Box(0, 9, (2,)), np.ones((1, 2)))] * 2,
        [(spaces.Dict(speed=spaces.Box(0, 9, (1,))), {"speed": 2.0})] * 2,
        [(spaces.Box(0, 9, (2,), np.uint8), np.ones(2)), (spaces.Box(0, 9, (3,)), np.ones(3) / 2)],
    ],
)
def test_shared_memory_gives_observations_the_form_of_their_space(closing, cases):
    def use(kind):
        envs = closing(kind([partial(Constant, *case) for case in cases]))
        return envs.reset(), envs.reset(1), envs.step([0, 0])

    assert_same(use(ShmemVectorEnv), use(tianshou.env.ShmemVectorEnv))


def test_ids_and_actions_in_other_containers(closing):
    def use(kind):
        envs = closing(kind([cartpole] * 3))
        envs.seed(0)
        envs.set_env_attr("level", 1, {0, 2})
        results = [envs.reset({0, 2}), envs.step({0: 1, 1: 0}, {2: "a", 0: "b"}.keys())]
        return results, envs.step([1], np.int64(1)), envs.get_env_attr("spec", {1})

    assert_same(use(SubprocVectorEnv), use(tianshou.env.SubprocVectorEnv))


def test_async_ids_are_those_passed_and_ready_in_the_order_of_their_answers(closing):
    def use(envs):
        envs.seed(0)
        return [(envs.step([0], id), list(envs.ready_id)) for id in ([1], np.array([0]), 2)]

    kinds = SubprocVectorEnv, tianshou.env.SubprocVectorEnv
    ours, theirs = (closing(kind([cartpole] * 3, wait_num=1)) for kind in kinds)
    assert_same(use(ours), use(theirs))
    with pytest.raises(RuntimeError, match="no env is busy"):
        ours.step(None)


def test_waiting_takes_all_that_are_ready(closing, tmp_path):
    envs = closing(SubprocVectorEnv(echoes(), wait_num=4, timeout=0.05))
    envs.reset()
    slow, seen = partial(wait_for, tmp_path / "go"), []
    seen += envs.step([0, slow, 0, 0])[0][:, ID].tolist()
    while len(seen) < 3:
        seen += envs.step(None)[0][:, ID].tolist()
    assert (sorted(seen), envs.waiting_id, envs.ready_id) == ([0, 2, 3], [1], seen)
    with pytest.raises(RuntimeError, match="env 1 must first be collected"):
        envs.step([0] * 4)
    with pytest.raises(RuntimeError, match="env 1"):
        envs.reset()
    (tmp_path / "go").touch()
    assert [info["env_id"] for info in envs.step(None)[-1]] == [1]


def test_a_hang_is_a_truncation(closing):
    envs = closing(SubprocVectorEnv(echoes(9, 9), call_timeout=1, on_crash="restart"))
    envs.set_env_attr("level", 3)
    envs.reset()
    *_, truncated, infos = envs.step([0, hang])
    assert truncated.tolist() == [False, True] and infos[1]["crashed"]
    assert envs.reset(1)[1][0]["level"] == 3 and envs.step([0, 0])[0][:, TIME].tolist() == [2, 1]
