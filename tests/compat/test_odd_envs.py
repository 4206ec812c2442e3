"""Envs that bend the rules: a drop-in treats them as its original does, or names the fault."""

import importlib
import sys
import types
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from remoteobj.compat.gymnasium import AsyncVectorEnv, ChildEnv
from tests.support.compare import assert_same
from tests.support.envs import OldGym, cartpole
from tests.support.gymnasium_envs import Constant, Told
from tests.support.objects import kill_self

pytestmark = pytest.mark.timeout(180)


def drop_in(path):
    module, name = path.split(".")
    return getattr(importlib.import_module(f"remoteobj.compat.{module}"), name)


def extended(*values):
    return pytest.param(*values, marks=pytest.mark.extended)


def build(path, env_fns, **options):
    if path.startswith("torch_ac"):
        env_fns = [make() for make in env_fns]
    return drop_in(path)(env_fns, **options)


EVERY_KIND = [
    "gymnasium.AsyncVectorEnv",
    extended("sb3.SubprocVecEnv"),
    extended("tianshou.SubprocVectorEnv"),
    extended("torch_ac.ParallelEnv"),
]
IMAGE = spaces.Box(0, 255, (3, 2), np.uint8)
GOOD = np.zeros((3, 2), np.uint8)
MISFITS = [
    None,
    GOOD.T,
    GOOD.ravel(),
    0,
    [[1, 2], [3], [4]],
    np.full((3, 2), 0.5),
    np.full((3, 2), np.nan),
    np.full((3, 2), -1),
    np.full((3, 2), 256),
    np.full((3, 2), "1"),
    np.full((3, 2), None),
]


@pytest.mark.parametrize("kind", ["gymnasium.AsyncVectorEnv", extended("tianshou.ShmemVectorEnv")])
@pytest.mark.parametrize("is_nested", [False, True])
def test_an_observation_that_does_not_fit_its_space_is_refused(closing, kind, is_nested):
    def told(obs):
        return {"obs": {"image": obs} if is_nested else obs}

    space = spaces.Dict(image=IMAGE) if is_nested else IMAGE
    envs = closing(build(kind, [partial(Told, space)] * 2, workers=1))
    envs.reset(options=told(GOOD))
    for misfit in MISFITS:
        with pytest.raises(ValueError, match="observation of env 1 "):
            envs.step([told(GOOD), told(misfit)])
        with pytest.raises(ValueError, match="observation of env 0 "):
            envs.step([told(misfit)] * 2)
    with pytest.raises(ValueError, match="observation of env 1 is None"):
        envs.step([told(GOOD), {"obs": None}])
    assert len(envs.step([told(GOOD + 1.0)] * 2)) == 5


@pytest.mark.extended
@pytest.mark.parametrize("kind", ["sb3.SubprocVecEnv", "tianshou.SubprocVectorEnv"])
def test_none_is_no_observation(closing, kind):
    envs = closing(build(kind, [Told] * 2, workers=1))
    envs.reset()
    with pytest.raises(ValueError, match="observation of env 1 is None"):
        envs.step([{}, {"obs": None}])


def test_floats_are_rounded_but_do_not_overflow(closing):
    envs = closing(AsyncVectorEnv([partial(Told, spaces.Box(0, 1, ()))]))
    assert_same(envs.reset(options={"obs": 0.1})[0], np.float32([0.1]))
    with pytest.raises(ValueError, match="float32 cannot hold"):
        envs.reset(options={"obs": 1e300})


def test_without_shared_memory_no_axis_is_added(closing):
    env_fns = [partial(Constant, spaces.Box(0, 9, (1,)), 1.0)]
    with pytest.raises(ValueError, match=r"env 0 has the shape \(\), where its space has \(1,\)"):
        closing(AsyncVectorEnv(env_fns, shared_memory=False)).reset()


def test_infos_stay_exact_whatever_stands_beside_them(closing):
    envs = closing(AsyncVectorEnv([Told] * 2, workers=1))
    envs.reset()
    for values, dtype in [
        ([2**63 + 1, 2**62 + 1], None),
        ([2**63 + 1, -1], object),
        ([2**70, 1], object),
        ([2**60 + 1, 0.5], object),
        ([np.uint64(2**63 + 1), np.int64(1)], object),
        ([True, np.True_], bool),
        ([np.True_, np.False_], bool),
    ]:
        for beside in {}, {"text": "a"}:
            found = envs.step([{"info": {"key": each} | beside} for each in values])[4]["key"]
            assert found.tolist() == values and (dtype is None or found.dtype == dtype)


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_an_env_in_mid_episode_can_be_stepped(closing, kind):
    def under_way():
        env = cartpole()
        env.reset(seed=0)
        env.step(0)
        return env

    envs = closing(build(kind, [under_way] * 2, workers=1))
    obs, *_ = envs.step(np.array([1, 1]))
    assert_same(obs[1], under_way().step(1)[0])


def test_an_env_that_needs_a_reset_says_so_itself(closing):
    make = partial(gymnasium.make, "CartPole-v1")
    with pytest.raises(gymnasium.error.ResetNeeded):
        closing(AsyncVectorEnv([make])).step([0])
    with pytest.raises(gymnasium.error.ResetNeeded):
        closing(ChildEnv(make)).step(0)


@pytest.mark.extended
def test_tianshou_steps_an_env_that_has_ended(closing):
    envs = closing(build("tianshou.SubprocVectorEnv", [Told]))
    envs.reset()
    envs.step([{"reward": 5.0, "terminated": True}])
    assert envs.step([{"reward": 1.0}])[1].tolist() == [1]


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_a_broadcast_outlasts_a_restart(closing, kind):
    class Levels(Told):
        def step(self, action):
            if action:
                kill_self()
            return 0, 0.0, False, False, {}

    envs = closing(build(kind, [Levels], on_crash="restart", isolate_rng=False))
    envs.reset()
    assert envs.broadcast("set_level", level=5) == [None]
    envs.step([1])
    assert envs.broadcast("level.__int__") == [5]


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_results_of_another_form_are_refused_without_advising_api(closing, kind):
    class FourValues(Told):
        def step(self, action):
            return super().step(action) if action else (0, 0.0, False, {})

    envs = closing(build(kind, [FourValues]))
    envs.reset()
    with pytest.raises(TypeError, match="4 values.*Wrap the env") as raised:
        envs.step([0])
    assert "api=" not in str(raised.value)
    with pytest.raises(TypeError, match="one bool for each"):
        envs.step([{"terminated": [True, False], "truncated": [False, False]}])


class Odd(Told):
    def __init__(self):
        super().__init__()
        self.calls = []

    def seed(self, seed):
        self.calls.append(("seed", seed))

    def reset(self, level=0, **kwargs):
        self.calls.append((level, kwargs))
        return 0, {}


def test_gymnasiums_arguments_reach_an_odd_reset(closing):
    def calls(envs):
        envs.reset()
        envs.reset(seed=1, options={"level": 2})
        envs.reset(options=["no dict"])
        envs.step([{"terminated": True}])
        envs.step([0])
        return envs.get_attr("calls")

    assert calls(closing(AsyncVectorEnv([Odd]))) == calls(gymnasium.vector.SyncVectorEnv([Odd]))
    child = closing(ChildEnv(Odd))
    options = {"level": 2, "reset_mask": 3}
    child.reset(seed=1, options=options)
    assert child.get_wrapper_attr("calls") == [(0, {"seed": 1, "options": options})]


@pytest.mark.extended
def test_sb3s_arguments_reach_an_odd_reset(closing):
    from stable_baselines3.common.vec_env import DummyVecEnv

    def calls(envs):
        envs.reset()
        envs.seed(1)
        envs.set_options({"level": 2})
        envs.reset()
        envs.step([{"terminated": True}])
        return envs.get_attr("calls")

    assert calls(closing(build("sb3.SubprocVecEnv", [Odd]))) == calls(DummyVecEnv([Odd]))


@pytest.mark.extended
@pytest.mark.posix
def test_sb3_gives_an_old_gym_env_its_seed_by_its_method(closing, monkeypatch):
    gym = types.ModuleType("gym.core")
    gym.Env = type("Env", (), {"__module__": "gym.core"})
    gym.Discrete = type("Discrete", (), {"__module__": "gym.core", "n": 9})

    class Old(OldGym, gym.Env):
        observation_space = action_space = gym.Discrete()

        def reset(self, **kwargs):
            self.calls.append(kwargs)
            return 0

    monkeypatch.setitem(sys.modules, "gym", gym)
    monkeypatch.setitem(sys.modules, "gym.core", gym)
    envs = closing(build("sb3.SubprocVecEnv", [Old], start_method="fork"))
    assert envs.action_space == spaces.Discrete(9)
    envs.seed(3)
    envs.set_options({"level": 1})
    with pytest.warns(UserWarning, match="takes no options"):
        envs.reset()
    assert envs.get_attr("calls") == [[("seed", 3), {}]]


def test_the_original_is_a_direct_base_which_is_what_skrl_looks_for():
    assert gymnasium.vector.AsyncVectorEnv in AsyncVectorEnv.__bases__
