"""`isolate_rng` and `on_error`: one env's randomness and errors stay its own."""

import asyncio
import os
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import gymnasium
import numpy as np
import pytest

from remoteobj import ChildProxy, RemoteError, SyncBatch
from remoteobj._system.random_streams import numpy_memory, python_memory, seeded_memory
from remoteobj._system.root_seeds import new_root_seeds
from remoteobj.compat.gymnasium import AsyncVectorEnv
from tests.support.compare import assert_same
from tests.support.envs import EPISODE, TIME, OldGym, echoes
from tests.support.objects import SIGKILL, raise_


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
    batch = make_batch([env] * 4, True)
    assert len(np.unique(batch.reset().obs)) == 8
    episodes = play(batch, [7, 7, 8, 7])
    (alone,) = play(SyncBatch([env], True), [7])
    assert [(each == alone).all() for each in episodes] == [True, True, False, True]
    assert all((obs == alone[0]).all() for obs, _ in batch.call("reset", seed=7))
    batch.close()
    assert_same((random.getstate(), np.random.get_state()), before)
    assert not caplog.records


class Late:
    """Draws when it is built, and late in an episode. Normal numbers come in pairs."""

    observation_space = gymnasium.spaces.Box(-9, 9, (4,), float)
    action_space = gymnasium.spaces.Discrete(2)
    metadata, render_mode = {}, None

    def __init__(self):
        self.built = [random.random(), np.random.rand()]

    def reset(self, seed=None, options=None):
        self.time = 0
        return np.array([*self.built, 0, 0]), {}

    def step(self, action):
        self.time += 1
        drawn = [random.gauss(0, 1), np.random.randn()] if self.time > 40 else [0, 0]
        return np.array([*self.built, *drawn]), 0.0, False, False, {}


def play_late(batch, seed=None):
    batch.reset(seed=seed)
    return np.stack([batch.step([0] * 3)[0] for _ in range(45)])


@pytest.mark.shared_workers
@pytest.mark.parametrize("seed", [None, 3])
def test_a_seeded_program_repeats_in_every_layout(make_batch, seed):
    def run(make):
        random.seed(0)
        np.random.seed(0)
        return play_late(make([Late] * 3), seed), play_late(make([Late] * 3), seed), random.random()

    first, second, own_draw = run(make_batch)
    assert_same(run(make_batch), (first, second, own_draw))
    assert_same(run(SyncBatch)[0], first)
    assert len(np.unique(first[-1])) == 12 and own_draw == random.Random(0).random()
    assert not np.isin(first[0, :, :2], second[0, :, :2]).any()


@pytest.mark.parametrize("module", [random, np.random])
def test_seeding_one_module_is_enough_for_its_draws(module):
    def draws():
        with ChildProxy(lambda: module) as proxy:
            return proxy.call_sync("random"), SyncBatch([Late]).get("built")[0][module is np.random]

    module.seed(0)
    first, second = draws(), draws()
    module.seed(0)
    assert draws() == first and set(first).isdisjoint(second)


def test_a_drop_ins_envs_are_as_in_a_process_each(closing):
    class SelfSeeding(Late):
        def reset(self, seed=None, options=None):
            np.random.seed(seed), random.seed(seed)
            self.built = [0, 0]
            return super().reset()

    alone = SelfSeeding()
    alone.reset(seed=6)
    expected = [alone.step(0)[0] for _ in range(45)]
    for layout in {}, {"workers": 1}, {"workers": 1, "use_caller": True}:
        played = play_late(closing(AsyncVectorEnv([SelfSeeding] * 3, **layout)), seed=5)
        assert (played[:, 1] == expected).all()


def test_with_isolation_off_envs_share_the_processs_streams():
    batch = SyncBatch([Mines] * 2, isolate_rng=False)
    random.seed(1)
    expected = random.Random(1)
    assert batch.reset().obs[:, 0].tolist() == [expected.random(), expected.random()]


def test_streams_that_are_seeded_in_private_equal_those_that_are_seeded_in_place():
    random.seed(2**40 + 5)
    np.random.seed((3, 2**32 - 1))
    in_place = b"".join([python_memory(), *numpy_memory()[1:]])
    assert seeded_memory(2**40 + 5, (3, 2**32 - 1)) == in_place


def test_threads_that_ask_at_once_get_different_root_seeds():
    np.random.seed(0)
    np.random.randn()  # With a normal number waiting, NumPy's count is shared with Python's.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as threads:
            roots = list(threads.map(lambda _: new_root_seeds()["numpy.random"], range(200)))
    finally:
        sys.setswitchinterval(interval)
    assert len(set(roots)) == len(roots)


def test_no_thread_draws_a_number_twice():
    def draw():
        while not done.is_set():
            drawn.extend([random.random(), *np.random.rand(500)])

    def step(seed):
        batch = SyncBatch([partial(Mines, False)] * 3, True)
        batch.reset(seed=seed)
        for _ in range(300):
            drawn.extend(batch.step([0] * 3).obs[:, 0])

    drawn, done, interval = [], threading.Event(), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as threads:
            drawing = threads.submit(draw)
            try:
                list(threads.map(step, range(2)))
            finally:
                done.set()
            drawing.result()
    finally:
        sys.setswitchinterval(interval)
    assert len(set(drawn)) == len(drawn)


def test_the_programs_own_bit_generator_is_left_alone():
    usual = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.PCG64(1))
    try:
        first, second = SyncBatch([partial(Mines, False)] * 2).reset(seed=[4, 4]).obs
        assert (first == second).all() and np.random.rand() == np.random.default_rng(1).random()
    finally:
        np.random.set_bit_generator(usual)


def test_a_rebuilt_env_does_not_repeat_its_draws(closing):
    envs = closing(AsyncVectorEnv([Late] * 3, on_crash="restart"))
    before = play_late(envs)[-1, 0, 2:]
    os.kill(envs.stats().pids[0], SIGKILL)
    envs.step([0] * 3)
    assert not np.isin(play_late(envs)[-1, 0, 2:], before).any()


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
    if "KeyboardInterrupt" in code and batch.envs[0].pid == os.getpid():
        with pytest.raises(KeyboardInterrupt):  # In your own process, it may be a real Ctrl-C.
            batch.step([code, "pass"])
        return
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


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_an_env_cannot_turn_ctrl_c_into_a_truncation(error):
    def tidy_up():
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            raise error("the simulator was stopped") from None

    batch = SyncBatch(echoes(9), on_error="truncate")
    batch.reset()
    with pytest.raises(error):
        batch.step([tidy_up])


def test_ctrl_c_leaves_no_coroutine_for_a_later_step():
    class Env:
        def reset(self):
            return -1, {}

        async def step(self, action):
            if action == 9:
                signal.raise_signal(signal.SIGINT)
                await asyncio.sleep(0)
            return action, 0.0, action == 1, False, {}

    batch = SyncBatch([Env] * 2, auto_reset=True)
    batch.reset()
    batch.step([0, 0])
    with pytest.raises(KeyboardInterrupt):
        batch.step([9, 8])
    batch.reset()
    batch[1].step([1])
    assert batch.step([2, 2]).obs.tolist() == [2, -1]
