"""`on_crash="restart"`."""

import os
import tracemalloc
from functools import partial
from types import SimpleNamespace

import pytest

from remoteobj import CallTimeout, ChildProxy, ProxyPool, WorkerDied
from tests.support.compare import assert_same
from tests.support.envs import ACTION, EPISODE, TIME, Echo, OldGym, echoes
from tests.support.objects import SIGKILL, hang, kill_self, segfault
from tests.support.processes import eventually


@pytest.fixture
def make(make_async):
    return lambda *args, env_fns=None, **options: make_async(
        env_fns or echoes(), *args, on_crash="restart", **options
    )


def mates(batch, env):
    """Whether each env shares a worker with `env`."""
    return [other.pid == batch.envs[env].pid for other in batch.envs]


@pytest.mark.smoke
@pytest.mark.shared_workers
@pytest.mark.contract
@pytest.mark.parametrize("fault", [segfault, hang])
def test_a_lost_env_returns_with_its_game_and_curriculum(make, fault, caplog):
    batch = make(True, timeout=2)
    batch.load(["old"] * 4)
    batch.broadcast("set_level", 1)
    batch.set("value", "set")
    batch.call_each("add", ["each"] * 4)
    batch.broadcast("set_level", 2)
    batch.load(list("abcd"))
    batch.call("arguments")
    batch.apply(lambda env: env.add("forgotten"))
    with pytest.raises(FileNotFoundError):
        batch[3].load(["missing"])
    seeds = batch.seed(0)
    batch.reset(options={"kept": 1}, keep_options=True)
    before, lost = batch.step([1] * 4), mates(batch, 3)

    step = batch.step([2, 2, 2, fault])
    assert step.crashed.tolist() == step.dones.tolist() == step.truncated.tolist() == lost
    assert not step.terminated.any() and step.rewards[3] == 0 and step.rewards[0] == 2
    assert_same(step.obs[lost], before.obs[lost])
    assert "restarting a worker" in caplog.text

    step = batch.step([3] * 4)
    assert step.was_reset.tolist() == lost and step.obs[0, TIME] == 3
    env = batch.envs[3].apply_sync(vars)
    assert (env["game"], env["value"], env["items"], env["steps"]) == ("d", "set", ["each", 2], 0)
    ((seed, options),) = env["resets"]
    assert seed not in (None, *seeds) and options == {"kept": 1}


def test_a_crash_is_replayed_until_reset(make):
    batch = make()
    batch.reset()
    batch.step([0, 0, 0, kill_self])
    step = batch.step([1] * 4)
    assert step.replayed[3] and step.dones[3] and step.obs[3, ACTION] == -1
    batch.reset()
    assert batch.step([2] * 4).obs[:, ACTION].tolist() == [2] * 4


def test_a_crash_resets_in_the_same_step(make):
    batch = make("same_step")
    batch.reset()
    batch.step([1] * 4)
    step = batch.step([2, 2, 2, kill_self])
    assert step.crashed[3] and step.was_reset[3]
    assert step.final_obs[3][ACTION] == 1 and step.obs[3, [EPISODE, TIME]].tolist() == [1, 0]


def test_envs_outside_the_view_learn_of_the_crash_at_their_next_step(make):
    batch = make(True, workers=2)
    batch.reset()
    assert batch[3].step([kill_self]).crashed.tolist() == [True]
    step = batch.step([1] * 4)
    assert step.crashed.tolist() == [False, False, True, False] and step.was_reset[3]


@pytest.mark.shared_workers
def test_a_worker_lost_in_another_command_is_rebuilt_and_the_command_raises(make):
    batch = make(True)
    batch.reset()
    batch.envs[0].set_sync("level", 4)
    for command in lambda: batch[0].apply(kill_self), lambda: batch.envs[0].apply_sync(kill_self):
        with pytest.raises(WorkerDied):
            command()
        assert batch[0].get("level") == [4]
    assert batch.step([0] * 4).crashed.tolist() == mates(batch, 0)


@pytest.mark.contract
def test_a_worker_killed_while_idle(make):
    batch = make(True)
    batch.reset()
    os.kill(batch.envs[0].pid, SIGKILL)
    assert batch.step([0] * 4).crashed[0]


@pytest.mark.shared_workers
@pytest.mark.contract
def test_a_crash_during_first_ready_stepping(make):
    batch = make(True)
    batch.reset()
    lost = mates(batch, 3)
    batch.send([1, 1, 1, kill_self])
    step = batch.recv()
    assert step.ids.tolist() == [0, 1, 2, 3] and step.crashed.tolist() == lost


def test_only_restarts_without_a_good_step_count(make):
    batch = make(True, env_fns=echoes(99), max_restarts=2)
    batch.reset()
    for good_step in True, True, False, False:
        assert batch.step([kill_self]).crashed[0]
        assert batch.step([0]).was_reset[0]
        if good_step:
            batch.step([0])
    with pytest.raises(WorkerDied, match="max_restarts=2"):
        batch.step([kill_self])


@pytest.mark.contract
def test_a_factory_that_now_fails_uses_up_the_restarts(make, tmp_path):
    def only_once():
        (tmp_path / "built").touch(exist_ok=False)
        return Echo()

    batch = make(env_fns=[only_once], max_restarts=2)
    batch.reset()
    with pytest.raises(WorkerDied, match="FileExistsError"):
        batch.step([kill_self])


def test_a_setting_that_cannot_be_repeated_is_an_error(make, tmp_path):
    class Reads(Echo):
        def load(self, game):
            os.stat(game)

    (tmp_path / "game").touch()
    batch = make(True, env_fns=[Reads])
    batch.load([tmp_path / "game"])
    batch.reset()
    (tmp_path / "game").unlink()
    with pytest.raises(FileNotFoundError, match="repeating load after a restart"):
        batch.step([kill_self])


def test_restarts_are_reproducible(make):
    def run():
        batch = make("same_step", env_fns=echoes(9))
        batch.reset(seed=1)
        return [batch.step([kill_self]).obs.tolist() for _ in range(2)]

    first = run()
    assert first == run() and first[0] != first[1]


@pytest.mark.not_on_ray("Ray's own bookkeeping hides ours")
def test_what_is_remembered_stays_bounded(make):
    batch = make(env_fns=echoes(9))
    tracemalloc.start()
    try:
        for level in range(500):
            batch.broadcast("echo", [level] * 1000)
        assert tracemalloc.get_traced_memory()[0] < 400_000  # All of them would be 4 MB.
    finally:
        tracemalloc.stop()


def test_an_attribute_that_was_created_and_then_set_again(make):
    batch = make(env_fns=echoes(9))
    batch.set("new", 1, create=True)
    batch.set("new", 2)
    batch.reset()
    assert batch.step([kill_self]).crashed[0] and batch.get("new") == [2]


def test_repeated_commands_each_get_their_own_time(make):
    batch = make(env_fns=echoes(9), timeout=1.5)
    for path in "sleep", "unwrapped.sleep", "unwrapped.unwrapped.sleep":
        batch.broadcast(path, 0.6)
    batch.reset()
    assert batch.step([kill_self]).crashed[0]


def test_a_rebuilt_env_is_never_stepped_before_a_reset(make):
    batch = make(env_fns=echoes(9))
    batch.reset()
    batch.send([kill_self])
    assert eventually(lambda: not batch.envs[0].alive)
    with pytest.raises(RuntimeError, match="rebuilt"):
        batch.call("step", 0)
    batch.call("reset")
    with pytest.raises(WorkerDied, match="lost this step"):
        batch.recv()
    assert batch.get("steps") == [0]


def test_four_value_apis_learn_of_the_truncation_from_the_info(make):
    batch = make(env_fns=[OldGym])
    batch.reset()
    with pytest.raises(WorkerDied):
        batch.apply(kill_self)
    _, _, dones, infos = batch.step([0])
    assert dones[0] and infos == {"TimeLimit.truncated": [True]}


@pytest.mark.contract
@pytest.mark.parametrize("mode", [False, "same_step"])
def test_crashes_tell_a_hang_from_a_crash(make_async, mode):
    batch = make_async(echoes(9, 9, 9), mode, workers=None, timeout=2, on_crash="restart")
    batch.reset()
    assert batch.step([0] * 3).crashes == (None,) * 3
    step = batch.step([hang, 0, kill_self])
    for crashes in step.crashes, batch.last.crashes:
        assert list(map(type, crashes)) == [CallTimeout, type(None), WorkerDied]
        assert crashes[2].ids == [2]
    later = batch.step([0] * 3)
    assert [each is not None for each in later.crashes] == later.crashed.tolist()


def test_crashes_has_a_loss_in_another_command_and_a_neighbours(make_async):
    batch = make_async(echoes(9, 9), workers=1, on_crash="restart")
    batch.reset()
    with pytest.raises(WorkerDied):
        batch[0].apply(kill_self)
    batch.send([0, 0])
    assert ["kill_self" in str(each) for each in batch.recv().crashes] == [True, True]


def test_with_no_limit_any_number_of_restarts_may_follow_each_other(make_async):
    batch = make_async(echoes(9), "same_step", on_crash="restart", max_restarts=None)
    batch.reset()
    assert all(batch.step([kill_self]).crashed for _ in range(8))
    assert batch.stats().restarts == 8 and not batch.step([0]).crashed


@pytest.mark.posix
@pytest.mark.parametrize("kind", [ChildProxy, partial(ProxyPool, size=1)])
def test_proxies_and_pools_take_no_limit_too(kind):
    with kind(
        lambda: SimpleNamespace(crash=kill_self, echo=abs), on_crash="restart", max_restarts=None
    ) as proxy:
        for _ in range(7):
            with pytest.raises(WorkerDied, match="next command gets a new worker"):
                proxy.call("crash").result()
        assert proxy.call("echo", 1).result() == 1


def test_with_no_limit_a_factory_that_always_fails_is_no_hang(make_async, tmp_path):
    def build():
        return kill_self() if (tmp_path / "broken").exists() else Echo()

    batch = make_async([build], "same_step", on_crash="restart", max_restarts=None)
    batch.reset()
    (tmp_path / "broken").touch()
    with pytest.raises(WorkerDied, match="Gave up on this step"):
        batch.step([kill_self])
    (tmp_path / "broken").unlink()
    assert batch.step([0]).crashed and not batch.step([0]).crashed
