"""`isolate_rng` and `on_error`: one env's randomness and errors stay its own."""

import asyncio
import random
import signal
import sys
from functools import partial

import numpy as np
import pytest

from remoteobj import RemoteError, SyncBatch
from tests.support.compare import assert_same
from tests.support.envs import EPISODE, TIME, OldGym, echoes
from tests.support.objects import raise_


class Mines:
    def __init__(self, seeds_globals=True):
        self.seeds_globals = seeds_globals

    def reset(self, seed=None):
        if seed is not None and self.seeds_globals:
            random.seed(seed)
        return self.draw(), {}

    def step(self, action):
        return self.draw(), 0.0, random.random() < 0.3, False, {}

    def draw(self):
        return np.array([random.random(), np.random.randn()])


class AsyncMines(Mines):
    async def step(self, action):
        random.random()
        await asyncio.sleep(0)
        return super().step(action)


@pytest.mark.shared_workers
@pytest.mark.parametrize("env", [Mines, partial(Mines, False), AsyncMines])
def test_equal_seeds_give_equal_episodes_in_every_layout(make_batch, env, caplog):
    def play(batch, seeds):
        first = batch.reset(seed=seeds).obs
        return np.stack([first, *(batch.step([0] * len(seeds)).obs for _ in range(12))], 1)

    np.random.randn()  # Which leaves a second number waiting.
    before = random.getstate(), np.random.get_state()
    batch = make_batch([env] * 4, True, isolate_rng=True)
    assert len(np.unique(batch.reset().obs)) == 8
    episodes = play(batch, [7, 7, 8, 7])
    (alone,) = play(SyncBatch([env], True, isolate_rng=True), [7])
    assert [(each == alone).all() for each in episodes] == [True, True, False, True]
    assert all((obs == alone[0]).all() for obs, _ in batch.call("reset", seed=7))
    batch.close()
    assert_same((random.getstate(), np.random.get_state()), before)
    assert not caplog.records


@pytest.mark.shared_workers
@pytest.mark.parametrize("only_in_step", [False, True])
def test_sharing_the_global_streams_is_reported_once(make_batch, caplog, only_in_step):
    batch = make_batch(echoes() if only_in_step else [Mines] * 4, True)
    shares = len({env.pid for env in batch.envs}) < 4
    for seed, warnings in (None, 0), (7, shares), (8, shares):
        batch.reset(seed=seed)
        batch.step([lambda: random.random() * 0] * 4)
        assert caplog.text.count("Pass isolate_rng=True") == warnings


@pytest.mark.shared_workers
@pytest.mark.parametrize("mode", [False, "next_step", "same_step"])
def test_an_exception_truncates_one_episode(make_batch, mode, caplog):
    batch = make_batch(echoes(), mode, on_error="truncate")
    batch.reset()
    for _ in range(3):
        before = batch.step([1] * 4)
    assert before.errors == (None,) * 4
    step = batch.step([1, 1, partial(raise_, KeyError("bad command")), 1])
    assert step.dones.tolist() == step.truncated.tolist() == [False, False, True, False]
    assert step.rewards.tolist() == [4, 4, 0, 4] and not (step.crashed | step.terminated).any()
    assert [type(error) for error in step.errors] == [type(None)] * 2 + [KeyError, type(None)]
    same = mode == "same_step"
    assert_same(step.final_obs[2] if same else step.obs[2], before.obs[2])
    assert_same(step.final_infos[2] if same else step.env_infos[2], before.env_infos[2])
    (record,) = caplog.records
    assert "env 2" in record.getMessage() and "KeyError: 'bad command'" in caplog.text

    after = batch.step([1] * 4)
    expected = {False: (1, 3), "next_step": (2, 0), "same_step": (2, 1)}[mode]
    assert (after.obs[2, EPISODE], after.obs[2, TIME]) == expected
    assert (batch.stats().episodes[2], batch.stats().mean_returns[2]) == (1, 6)


def test_other_errors_are_still_raised():
    class Fragile(OldGym):
        def step(self, action):
            return (None, "many", False, {}) if action else 1 / 0

    batch = SyncBatch([Fragile], on_error="truncate")
    batch.reset()
    with pytest.raises(TypeError, match="the reward must be a number"):
        batch.step([1])
    assert batch.step([0]).infos["TimeLimit.truncated"] == [True]
    with pytest.raises(ValueError, match="on_error must be"):
        SyncBatch([Fragile], on_error="ignore")


@pytest.mark.shared_workers
@pytest.mark.parametrize("code", ["raise SystemExit(3)", "sys.exit()", "raise KeyboardInterrupt"])
@pytest.mark.parametrize("is_async", [False, True])
def test_code_that_exits_ends_only_its_episode(make_batch, code, is_async):
    class Runs(OldGym):
        def step(self, code):
            exec(code, {"sys": sys})
            return super().step(0)

    class Awaits(Runs):
        async def step(self, code):
            return super().step(code)

    batch = make_batch([Awaits if is_async else Runs] * 2, on_error="truncate")
    batch.reset()
    step = batch.step([code, "pass"])
    assert step.truncated.tolist() == [True, False] and type(step.errors[0]) is RemoteError
    assert batch.step(["pass", code]).truncated.all()


@pytest.mark.parametrize(
    ("handler", "error"),
    [
        (signal.default_int_handler, KeyboardInterrupt),
        (lambda number, frame: raise_(KeyboardInterrupt), KeyboardInterrupt),
        (lambda *_: sys.exit(), RemoteError),
    ],
)
def test_a_real_signal_is_not_taken_for_the_envs_error(handler, error):
    batch = SyncBatch(echoes(9), on_error="truncate")
    batch.reset()
    previous = signal.signal(signal.SIGINT, handler)
    try:
        with pytest.raises(error):
            batch.step([lambda: signal.raise_signal(signal.SIGINT)])
    finally:
        signal.signal(signal.SIGINT, previous)
