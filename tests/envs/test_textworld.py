import os
import signal
from functools import partial

import pytest
import textworld
import textworld.gym
from textworld.envs.batch import SyncBatchEnv
from textworld.envs.wrappers import Limit
from textworld.gym.envs import TextworldGymEnv

from remoteobj import SyncBatch
from tests.support.processes import run_script
from tests.support.text_games import make_text_env, play_both

pytestmark = pytest.mark.timeout(180)  # The first test may have to generate the games.


@pytest.mark.release
@pytest.mark.parametrize("auto_reset", [False, True])
def test_results_equal_textworlds_own(make_batch, games, auto_reset):
    ours, theirs = (kind([make_text_env] * 3, auto_reset) for kind in (make_batch, SyncBatchEnv))
    endings = 0
    for (obs, *numbers, infos), expected in play_both(ours, theirs, games):
        assert (obs, *(tuple(array) for array in numbers), infos) == expected
        endings += numbers[1].sum() if numbers else 0
    assert endings >= 6


def test_raw_envs_give_game_states(make_batch, games):
    infos = textworld.EnvInfos(policy_commands=True)
    batch = make_batch([lambda: textworld.start(str(games[0]), infos)] * 2)
    states, _ = batch.reset(seed=1)
    assert type(states) is tuple and type(states[0]) is textworld.GameState
    for command in states[0].policy_commands:
        states, scores, dones, _ = batch.step([command, "look"])
    assert (scores.tolist(), dones.tolist()) == ([1, 0], [True, False]) and states[0].won
    assert batch.step(["look"] * 2).obs[0].feedback == states[0].feedback


def test_the_interpreter_gets_its_seed_again_after_a_load(make_batch, games):
    batch = make_batch([make_text_env])
    batch.seed([77])
    for game in games[:2]:
        batch.load([game])
        batch.reset()
        assert batch.get("_jericho._seed") == [77]


def test_set_reaches_a_middle_wrapper(make_batch, games):
    batch = make_batch([make_text_env])
    batch.load(games[:1])
    batch.set("max_episode_steps", 1)
    batch.reset()
    assert batch.step(["look"]).dones.tolist() == [True]


@pytest.mark.contract
def test_a_killed_worker_comes_back_with_its_games(make_async, games):
    batch = make_async([make_text_env] * 3, True, on_crash="restart")
    batch.load(games)
    first = batch.reset().obs
    os.kill(batch.envs[2].pid, signal.SIGKILL)
    assert batch.step(["look"] * 3).crashed.tolist() == [False, False, True]
    assert batch.step(["look"] * 3).obs[2] == first[2]


@pytest.mark.contract
def test_registered_games_carry_over(make_async, games, monkeypatch):
    registry = {}
    for module in "textworld.gym", "textworld.gym.utils":  # Leave the real registry empty.
        monkeypatch.setattr(f"{module}.registry", registry)
    name = textworld.gym.register_games([str(games[0])])
    obs, _ = make_async([lambda: textworld.gym.make(name)] * 2).reset()
    assert name in registry and all("coin" in text for text in obs)


@pytest.mark.release
def test_workers_share_the_import_of_textworld(tmp_path):
    (tmp_path / "own.py").write_text(
        "import textworld\nprint('imported', flush=True)\nclass Env: reset = step = int"
    )
    source = "import own, remoteobj; remoteobj.AsyncBatch([own.Env] * 3).close()"
    assert run_script(tmp_path, source) == "imported\n" * 2


class Race(textworld.Environment):
    """Only the `done` that it returns shows that it is over."""

    def reset(self):
        return textworld.GameState()

    def step(self, command):
        return textworld.GameState(), 0, command == "win"


def test_a_step_limit_truncates_unless_the_game_ends_on_that_step(make_batch):
    batch = make_batch([lambda: Limit(Limit(Race(), 9), 2)] * 3)
    batch.reset()
    batch.step(["win", "wait", "wait"])
    step = batch.step(["wait", "win", "wait"])
    assert step.terminated.tolist() == [True, True, False]
    assert step.truncated.tolist() == [False, False, True]


@pytest.mark.parametrize("by_call", [False, True])
def test_the_limit_of_textworlds_gym_env_truncates(games, by_call):
    infos = textworld.EnvInfos(policy_commands=True)
    make = partial(TextworldGymEnv, [str(games[0])], infos)
    plan = make().reset()[1]["policy_commands"]
    with SyncBatch([partial(make, max_episode_steps=len(plan))] * 2) as batch:
        batch.reset()
        for command in plan:
            if by_call:
                batch.call_each("step", [command, "look"])
            else:
                batch.step([command, "look"])
        assert batch.last.terminated.tolist() == [True, False]
        assert batch.last.truncated.tolist() == [False, True]
