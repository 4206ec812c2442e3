"""Gym 0.23 with NumPy 1.22, in Python 3.9."""

import json
import subprocess

import numpy as np
import pytest
from gymnasium import spaces

from remoteobj import AsyncBatch, ChildProxy, ProcessBackend, by_name
from remoteobj.compat.gymnasium import AsyncVectorEnv, ChildEnv
from remoteobj.compat.sb3 import SubprocVecEnv
from remoteobj.compat.tianshou import SubprocVectorEnv
from tests.support.environments import environment

pytestmark = pytest.mark.extended

CARTPOLE = by_name("gym:make", "CartPole-v1")
EPISODE = """
import gym, json
env = gym.make("CartPole-v1")
seen, done = [env.reset(seed=3).tolist()], False
while not done:
    obs, _, done, _ = env.step(1)
    seen.append(obs.tolist())
print(json.dumps(seen))
"""


@pytest.fixture(scope="module")
def old():
    return ProcessBackend(python=environment("old-gym"))


@pytest.fixture(scope="module")
def episode():
    return json.loads(
        subprocess.check_output([environment("old-gym") / "bin/python", "-c", EPISODE])
    )


def test_a_batch_plays_as_the_env_does_there(old, episode):
    with AsyncBatch([CARTPOLE] * 2, backend=old) as batch:
        assert batch.single_action_space == spaces.Discrete(2)
        seen = [batch.reset(seed=[3, 4]).obs[0].tolist()]
        while not batch.last.dones[0]:
            obs, _, _, _ = batch.step([1, 1])
            seen.append(obs[0].tolist())
        assert seen == episode


def test_the_drop_ins_give_it_gymnasiums_api(old, episode, closing):
    single = closing(ChildEnv(CARTPOLE, backend=old))
    assert [single.reset(seed=3)[0].tolist(), single.step(1)[0].tolist()] == episode[:2]

    vector = closing(AsyncVectorEnv([CARTPOLE], backend=old))
    vector.reset(seed=3)
    steps = [vector.step([1]) for _ in episode[1:]]
    assert [step[0][0].tolist() for step in steps] == episode[1:] and steps[-1][2][0]

    sb3 = closing(SubprocVecEnv([by_name("gym:make", "Pendulum-v1")], backend=old))
    sb3.reset()
    *_, (_, _, dones, infos) = (sb3.step(np.zeros((1, 1), "f4")) for _ in range(200))
    assert dones[0] and infos[0]["TimeLimit.truncated"]

    tianshou = closing(SubprocVectorEnv([CARTPOLE], backend=old))
    assert tianshou.reset(seed=3)[0][0].tolist() == episode[0]
    assert tianshou.step(np.array([1]))[0][0].tolist() == episode[1]


def test_pygame_renders_there(old, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")
    with ChildProxy(CARTPOLE, backend=old) as env:
        env.live.reset()
        assert env.live.render(mode="rgb_array").shape == (400, 600, 3)


def test_spaces_arrive_as_gymnasiums(old):
    text = """s.Dict(b=s.Tuple([s.Discrete(3, start=1), s.MultiBinary([2, 2])]),
        a=s.Box(0, 255, (2,), "uint8"), c=s.MultiDiscrete([2, 3]))"""
    with ChildProxy(by_name("builtins:dict"), backend=old) as worker:
        code = f"(lambda s: {text})(__import__('gym').spaces)"
        found = worker.apply_sync(by_name("builtins:eval", code))
    assert found == eval(text, {"s": spaces}) and type(found) is spaces.Dict


def test_stacked_frames_arrive_as_arrays(old):
    code = "gym.wrappers.FrameStack(gym.make('CartPole-v1'), 3)"
    factory = by_name("builtins:eval", f"(lambda gym: {code})(__import__('gym'))")
    with AsyncBatch([factory] * 2, backend=old) as batch:
        assert batch.reset().obs.shape == batch.step([0, 1]).obs.shape == (2, 3, 4)


def test_the_callers_names_say_what_they_need(old):
    with pytest.raises(ImportError, match="remoteobj.lend is for the caller"):
        ChildProxy(by_name("builtins:exec", "from remoteobj import Dialect, lend"), backend=old)
