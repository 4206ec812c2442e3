"""Ways in which code could tell the Gymnasium drop-in from its original."""

import time
import warnings
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import TimeLimit

from remoteobj import ProcessBackend
from remoteobj.compat.gymnasium import AsyncVectorEnv, ChildEnv
from tests.support.compare import assert_same
from tests.support.envs import Echo, cartpole
from tests.support.gymnasium_envs import HalfPorted
from tests.support.objects import hang, hang_ignoring_signals


class Shadowing(gymnasium.Wrapper):
    def __getattr__(self, name):
        if name == "gravity":
            return "the wrapper's"
        raise AttributeError(name)


class Strict(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(9)

    def reset(self, seed, options):
        return (seed or 0) + (options or {}).get("more", 0), {}

    def step(self, action):
        return 8, 0.0, True, False, {}


def test_it_is_an_instance_of_the_original_and_generic(closing):
    class Typed(AsyncVectorEnv[np.ndarray, int]):
        pass

    for kind in AsyncVectorEnv[np.ndarray, int], Typed:
        assert isinstance(closing(kind([cartpole])), gymnasium.vector.AsyncVectorEnv)


def test_attributes_go_through_get_wrapper_attr(closing):
    env_fns = [lambda: Shadowing(cartpole()), lambda: gymnasium.Wrapper(ChildEnv(cartpole))]
    envs = closing(AsyncVectorEnv(env_fns))
    assert envs.get_attr("gravity") == ("the wrapper's", 9.8)
    envs.set_attr("gravity", 5.0)
    assert envs._batch.envs[1].call_sync("env.proxy.get_sync", "unwrapped.gravity") == 5.0


def test_a_reset_without_defaults(closing):
    envs = closing(AsyncVectorEnv([Strict] * 2))
    assert envs.reset()[0].tolist() == [0, 0]
    assert envs.reset(seed=1, options={"more": 2})[0].tolist() == [3, 4]
    assert [envs.step([0, 0])[0].tolist() for _ in range(2)] == [[8, 8], [0, 0]]


def test_a_seed_goes_to_reset_and_not_to_a_seed_method(closing):
    kinds = AsyncVectorEnv, gymnasium.vector.SyncVectorEnv
    assert_same(*(closing(kind([HalfPorted] * 2)).reset(seed=3) for kind in kinds))
    assert closing(ChildEnv(HalfPorted)).reset(seed=3) == HalfPorted().reset(seed=3)


def test_closing_with_a_call_pending_warns_and_no_concurrency_is_refused():
    envs = AsyncVectorEnv([cartpole])
    envs.reset_async()
    with pytest.warns(UserWarning, match="`close` while .*`reset`"):
        envs.close()
    for bad in 0, 1.5:
        with pytest.raises(ValueError, match="max_concurrency"):
            AsyncVectorEnv([cartpole], max_concurrency=bad)


@pytest.mark.parametrize("wrap", [lambda env: env, partial(TimeLimit, max_episode_steps=9)])
def test_a_seeded_reset_repeats_through_kwargs(closing, wrap):
    backend = ProcessBackend(start="fork")
    for envs in (
        AsyncVectorEnv([lambda: wrap(HalfPorted())], backend=backend),
        ChildEnv(HalfPorted, backend=backend),
    ):
        assert closing(envs).reset(seed=1) == envs.reset(seed=1) != envs.reset(seed=2)


class Video(Echo):
    def close(self):
        time.sleep(0.3)
        super().close()


@pytest.mark.parametrize("pending", [None, hang])
def test_the_timeout_of_close_is_for_a_pending_call(tmp_path, monkeypatch, pending):
    monkeypatch.setattr("remoteobj._workers.shutdown.FINISH_SECONDS", 1000)
    envs = AsyncVectorEnv([partial(Video, log=tmp_path / "log")])
    envs.reset()
    if pending:
        envs.step_async([pending])
    with warnings.catch_warnings(action="ignore"):
        envs.close(timeout=0)
    assert (tmp_path / "log").read_text() == "closed\n"


def test_a_pending_call_gets_the_timeout_of_close(tmp_path, monkeypatch):
    monkeypatch.setattr("remoteobj._workers.shutdown.FINISH_SECONDS", 0)
    envs = AsyncVectorEnv([Echo])
    envs.reset()
    envs.step_async([lambda: time.sleep(0.3) or (tmp_path / "stepped").touch()])
    with pytest.warns(UserWarning, match="pending"):
        envs.close(timeout=30)
    assert (tmp_path / "stepped").exists()


@pytest.mark.parametrize("action", [0, hang_ignoring_signals])
def test_terminate_waits_for_nothing(monkeypatch, caplog, action):
    class NeverCloses(Echo):
        close = hang

    monkeypatch.setattr("remoteobj._workers.shutdown.FINISH_SECONDS", 1000)
    envs = AsyncVectorEnv([NeverCloses] * 2)
    envs.reset()
    envs.step_async([action] * 2)
    with pytest.warns(UserWarning, match="pending"):
        envs.close(terminate=True)
    assert envs.closed and not caplog.records
