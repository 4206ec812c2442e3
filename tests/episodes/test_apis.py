"""Each API gives what a batch with "same_step" gives, and can be resumed at any step."""

import asyncio
from functools import partial

import gymnasium
import numpy as np
import pytest
import textworld
from mpe2 import simple_adversary_v3
from textworld.envs.wrappers import GenericEnvironment, Limit

from remoteobj import Episodes, SyncBatch
from tests.episodes.support import go_on, pickled
from tests.support.compare import assert_same, fields
from tests.support.envs import OldGym
from tests.support.teams import Battle, Dwindling


class Shaped(gymnasium.Env):
    """It has observations of mixed parts, and a reward for each of two goals."""

    def __init__(self, length):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self._observe(), {"first": True}

    def step(self, action):
        self.time += 1
        is_over = self.time == self.length
        return self._observe(), np.array([1.0, action]), False, is_over, {"times": [self.time]}

    def _observe(self):
        return {"image": np.full((2, 2), self.time), "time": self.time, "text": "a" * self.time}


class Waiting(Shaped):
    async def step(self, action):
        await asyncio.sleep(0)
        return super().step(action)


LENGTHS = 2, 3
CASES = {  # Envs that take no luck from their seeds, and the actions for two of them.
    "mixed parts": ([partial(Shaped, length) for length in LENGTHS], [1, 2]),
    "async": ([partial(Waiting, length) for length in LENGTHS], [1, 2]),
    "old gym": ([partial(OldGym, length, {"end": 1}) for length in LENGTHS], [0, 0]),
    "pettingzoo": (
        [partial(Dwindling, scout=1, tank=length) for length in LENGTHS],
        {"scout": np.array([1, 2]), "tank": np.array([3, 4])},
    ),
    "smac": ([Battle] * 2, None),
}


def chooser(name):
    if name == "smac":
        return lambda step: 2 - step.obs["avail_actions"][..., ::-1].argmax(-1)
    return lambda step: CASES[name][1]


pytestmark = pytest.mark.filterwarnings("ignore:.*cannot take a seed")


@pytest.mark.parametrize("stack", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_results_are_those_of_same_step(make_batch, name, stack):
    env_fns = CASES[name][0]
    episodes = Episodes(make_batch(env_fns, stack=stack))
    with (
        SyncBatch(env_fns, "same_step", stack=stack) as plain,
        SyncBatch(env_fns, "same_step") as guide,
    ):
        assert_same(tuple(episodes.reset()), tuple(plain.reset()))
        guide.reset()
        ended = []
        for _ in range(7):
            actions = chooser(name)(guide.last)
            guide.step(actions)
            step = episodes.step(actions)
            expected = plain.step(actions)
            assert_same(fields(step), fields(expected))
            assert len(step) == len(expected)
            ended += episodes.ended
        stats = plain.stats()
    for env in range(2):
        totals = [each.total_reward for each in ended if each.env == env]
        assert (len(totals), np.mean(totals)) == (stats.episodes[env], stats.mean_returns[env])
    assert all(each.terminated != each.truncated for each in ended)


def check_resumes(batch, env_fns, choose, steps, **arguments):
    episodes = Episodes(batch, seed=3, **arguments)
    first = episodes.reset()
    states = []
    seen = []
    step = first
    for _ in range(steps):
        step = episodes.step(choose(step))
        states.append(pickled(episodes.state_dict()))
        seen.append(fields(step))
    assert episodes.done

    for time, state in enumerate(states):
        with SyncBatch(env_fns) as other:
            resumed = Episodes(other, **arguments)
            step = resumed.load_state_dict(state)
            assert_same(fields(step), seen[time])
            later = go_on(resumed, step, steps - time - 1, choose)
            assert_same([each[0] for each in later], seen[time + 1 :])


@pytest.mark.parametrize("name", CASES)
def test_a_run_resumes_at_any_step(make_batch, name):
    env_fns = CASES[name][0]
    check_resumes(make_batch(env_fns), env_fns, chooser(name), steps=8, count=5)


def test_a_real_pettingzoo_env_resumes(make_async):
    env_fns = [partial(simple_adversary_v3.parallel_env, max_cycles=2)] * 2

    def choose(step):
        return {agent: (obs[:, 0] > 0).astype(int) for agent, obs in step.obs.items()}

    check_resumes(make_async(env_fns), env_fns, choose, steps=5, count=3)


def test_a_raw_textworld_env_resumes_although_its_state_has_objects(make_async, games):
    env_fns = [lambda: Limit(GenericEnvironment(textworld.EnvInfos(facts=True)), 9)]
    episodes = Episodes(make_async(env_fns), games=games)
    episodes.reset()
    step = episodes.step(["go south"])
    state = pickled(episodes.state_dict())
    with SyncBatch(env_fns) as other:
        resumed = Episodes(other, games=games)
        assert resumed.load_state_dict(state).obs[0].feedback == step.obs[0].feedback
        state["envs"][0]["episode"]["actions"] = ["wait"]
        with pytest.raises(RuntimeError, match="env 0 did not repeat"):
            resumed.load_state_dict(state)


def test_the_warning_about_an_env_that_takes_no_seed_names_the_users_line():
    class Unseeded:
        def reset(self):
            return 0, {}

        def step(self, action):
            return 0, 0.0, True, False, {}

    with SyncBatch([Unseeded]) as batch, pytest.warns(match="cannot take a seed") as caught:
        Episodes(batch, seed=0).reset()
    assert caught[0].filename == __file__
