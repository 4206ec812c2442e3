import gc
import random

import pytest
import textworld
from textworld.envs import batch as original
from textworld.gym.envs import TextworldBatchGymEnv

from remoteobj.compat import textworld as compat
from tests.support.compare import assert_same
from tests.support.processes import eventually, is_gone
from tests.support.text_games import make_text_env, play_both

pytestmark = pytest.mark.timeout(180)


@pytest.mark.matrix
@pytest.mark.parametrize("auto_reset", [False, True])
@pytest.mark.parametrize("name", ["AsyncBatchEnv", "SyncBatchEnv"])
def test_step_for_step(games, name, auto_reset):
    ours = getattr(compat, name)([make_text_env] * 3, auto_reset, workers=2)
    theirs = original.SyncBatchEnv([make_text_env] * 3, auto_reset)
    for result, expected in play_both(ours, theirs, games):
        assert_same(result, expected)
    assert ours.render("text") == theirs.render("text")
    assert ours.seed(1) == theirs.seed(1) and ours.seed(1)[:2] == [5192, 50057]
    assert isinstance(ours, textworld.Environment) and len(ours.envs) == ours.batch_size == 3
    ours.shutdown()


class Dice(textworld.Environment):
    def seed(self, seed=None):
        pass

    def reset(self):
        return str(random.random()), {}


def test_both_classes_give_the_same_draws_from_the_global_streams():
    def draws(batch_class):
        random.seed(0)
        envs = batch_class([Dice] * 2)
        found = []
        for _ in range(2):
            envs.seed(5)
            found += envs.reset()[0]
        envs.shutdown()
        return found

    assert draws(compat.SyncBatchEnv) == draws(compat.AsyncBatchEnv)


@pytest.mark.matrix
def test_the_gym_env(games, backend, may_fork):
    infos = textworld.EnvInfos(policy_commands=True, won=True)
    settings = {"batch_size": 2, "max_episode_steps": 4}
    ours = compat.make_gym_env(games, infos, **settings, backend=backend())
    theirs = TextworldBatchGymEnv(list(map(str, games)), infos, asynchronous=may_fork, **settings)
    pids, wins = [env.pid for env in ours.batch_env.envs], 0
    assert isinstance(ours, TextworldBatchGymEnv) and ours.seed(5) == theirs.seed(5)
    for _ in range(3):
        assert_same(ours.reset(), expected := theirs.reset())
        for _ in range(5):
            commands = [(each or ["look"])[0] for each in expected[-1]["policy_commands"]]
            assert_same(ours.step(commands), expected := theirs.step(commands))
        wins += sum(expected[-1]["won"])
    assert wins and ours.render("text") == theirs.render("text")
    assert [env.pid for env in ours.batch_env.envs] == pids
    ours.close()
    ours.close()
    theirs.close()
    assert eventually(lambda: all(map(is_gone, pids)))


@pytest.mark.release
def test_close_keeps_the_workers_and_garbage_collection_ends_them(games):
    batch = compat.AsyncBatchEnv([make_text_env])
    batch.load(games[:1])
    batch.close()
    pid = batch.envs[0].pid
    assert batch.envs[0].get_sync("game_running") is False
    del batch
    gc.collect()
    assert is_gone(pid)
