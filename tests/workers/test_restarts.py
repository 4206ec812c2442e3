"""`on_crash="restart"`."""

import os
import subprocess
import sys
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
    assert (env["game"], env["value"], env["items"], env["steps"]) == (
        "d",
        "set",
        [1, "each", 2],
        0,
    )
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


@pytest.mark.parametrize("replay_rewards", [True, False])
@pytest.mark.parametrize("replays", [0, 1])
def test_an_ended_env_keeps_its_ending_through_crashes(make, replays, replay_rewards):
    batch = make(env_fns=echoes(2, 1000), workers=1, replay_rewards=replay_rewards)
    batch.reset()
    batch.step([1, 1])
    ending = batch.step([2, 2])
    for _ in range(replays):
        batch.step([3, 3])

    steps = [batch.step([4, kill_self]), batch.step([5, 5])]
    batch[1].reset()
    steps.append(batch.step([6, kill_self]))
    for step in steps:
        assert step.crashed.all() and step.truncated.tolist() == [False, True]
        assert isinstance(step.crashes[0], WorkerDied)
        assert step.terminated[0] and step.replayed[0]
        assert step.rewards[0] == (2 if replay_rewards else 0)
        assert_same(step.obs[0], ending.obs[0])
        assert step.infos["times"][0] == [0, 1, 2]
    assert batch.stats().episodes[0] == 1
    batch.reset()
    assert batch.step([7, 7]).obs[:, ACTION].tolist() == [7, 7]


class RewardForEachGoal(Echo):
    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, [reward, -reward], *rest


@pytest.mark.parametrize(("replay_rewards", "expected"), [(True, [1, -1]), (False, [0, 0])])
def test_an_ending_with_a_vector_reward_outlives_a_crash(make, replay_rewards, expected):
    env_fns = [partial(RewardForEachGoal, length=length) for length in (1, 1000)]
    batch = make(env_fns=env_fns, workers=1, replay_rewards=replay_rewards)
    batch.reset()
    batch.step([1, 1])
    assert batch.step([2, kill_self]).rewards.tolist() == [expected, [0, 0]]


class DiesInReset(Echo):
    def reset(self, *, seed=None, options=None):
        if options:
            kill_self()
        return super().reset(seed=seed)


@pytest.mark.parametrize("is_collected", [True, False])
def test_an_old_ending_is_not_replayed_after_a_reset_that_crashed(make, is_collected):
    batch = make(env_fns=[partial(DiesInReset, length=1)])
    batch.reset()
    assert batch.step([1]).terminated[0]
    if is_collected:
        with pytest.raises(WorkerDied):
            batch.reset(options={"die": True})
        step = batch.step([2])
    else:
        future = batch.envs[0].call("reset", options={"die": True})
        step = batch.step([2])
        with pytest.raises(WorkerDied):
            future.result()
    assert step.crashed[0] and not step.terminated[0] and step.rewards[0] == 0


def test_an_old_ending_is_not_replayed_after_a_reset_of_an_inner_layer(make):
    batch = make(env_fns=echoes(1))
    batch.reset()
    assert batch.step([1]).terminated[0]
    batch.call("unwrapped.reset")
    step = batch.step([kill_self])
    assert step.crashed[0] and not step.terminated[0] and step.rewards[0] == 0
    assert batch.stats().episodes[0] == 1


@pytest.mark.parametrize("is_collected", [True, False])
def test_an_ending_after_a_reset_of_an_inner_layer_outlives_a_crash(make, is_collected):
    batch = make(env_fns=echoes(1, 1000), workers=1)
    batch.reset()
    batch.step([1, 1])
    future = batch.envs[0].call("unwrapped.reset")
    if is_collected:
        future.result()
    assert batch.step([2, 2]).terminated[0]
    step = batch.step([3, kill_self])
    assert step.crashed[0] and step.terminated[0] and step.rewards[0] == 1
    assert step.obs[0, ACTION] == 2
    future.result()


def test_a_reset_that_crashed_is_remembered_through_a_second_crash(make):
    batch = make(env_fns=[partial(DiesInReset, length=1)])
    batch.reset()
    batch.step([1])
    with pytest.raises(WorkerDied):
        batch.reset(options={"die": True})
    with pytest.raises(WorkerDied):
        batch.apply(kill_self)
    step = batch.step([2])
    assert step.crashed[0] and not step.terminated[0] and step.rewards[0] == 0


def test_an_ending_outlives_a_crash_after_a_neighbours_load(make):
    batch = make(env_fns=echoes(1, 1), workers=1)
    batch.reset()
    batch.step([1, 1])
    batch[0].load(["other"])
    with pytest.raises(WorkerDied):
        batch.broadcast("step", kill_self)
    step = batch[1].step([2])
    assert step.terminated[0] and step.rewards[0] == 1


@pytest.mark.parametrize("length", [1, 1000])
def test_a_call_of_step_refuses_a_rebuilt_env_until_its_reset(make, length):
    batch = make(env_fns=echoes(length))
    batch.reset()
    batch.step([1])
    with pytest.raises(WorkerDied):
        batch.apply(kill_self)
    for _ in "before a row has reported the crash", "and after":
        with pytest.raises(RuntimeError, match="needs a reset"):
            batch.call("step", 2)
        assert batch.step([2]).crashed[0]
    batch.reset()
    assert batch.call("step", 3)[0][0][ACTION] == 3


@pytest.mark.parametrize("name", ["step", "reset"])
def test_an_ended_env_raises_for_a_setting_that_cannot_be_repeated(make, tmp_path, name):
    class Reads(Echo):
        def read(self, path):
            return path.read_text()

    (tmp_path / "level").touch()
    batch = make(env_fns=[partial(Reads, length=1)])
    batch.broadcast("read", tmp_path / "level")
    batch.reset()
    batch.step([1])
    (tmp_path / "level").unlink()
    with pytest.raises(WorkerDied):
        batch.apply(kill_self)
    with pytest.raises(FileNotFoundError):
        batch.step([2]) if name == "step" else batch.call("reset")


def test_a_crash_between_episodes_is_reported_with_auto_reset(make):
    batch = make(True, env_fns=echoes(1, 1000), workers=1)
    batch.reset()
    batch.step([1, 1])
    assert batch.step([2, kill_self]).crashed.tolist() == [True, True]
    assert batch.step([3, 3]).was_reset.all()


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
        assert crashes[0].killed and crashes[2].ids == [2]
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


@pytest.mark.parametrize(
    "command",
    [
        lambda batch: batch.load(["good"]),
        lambda batch: batch.reset(),
        lambda batch: batch.get("level"),
        lambda batch: batch.envs[0].live.set_level(1),
    ],
)
def test_any_good_command_ends_a_run_of_restarts(make, command):
    batch = make(env_fns=echoes(9), max_restarts=1)
    for _ in range(3):
        with pytest.raises(WorkerDied):
            batch.apply(kill_self)
        command(batch)
    assert batch.stats().restarts == 3


def test_look_ups_through_live_do_not_end_a_run_of_restarts(make):
    batch = make(env_fns=echoes(9), max_restarts=1)
    env = batch.envs[0].live
    with pytest.raises(WorkerDied):
        batch.apply(kill_self)
    assert env.level == 0
    with pytest.raises(WorkerDied, match="max_restarts=1"):
        batch.apply(kill_self)


class Client(Echo):
    """Needs a simulator process of its own. The action "crash" ends that process."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.server = subprocess.Popen([sys.executable, "-Sc", "input()"], stdin=subprocess.PIPE)

    def check(self):
        if self.server.poll() is not None:
            raise ConnectionError("the simulator is gone")

    def end_server(self):
        self.server.kill()
        self.server.communicate()

    def load(self, game):
        self.check()
        super().load(game)

    def reset(self, **kwargs):
        self.check()
        return super().reset(**kwargs)

    def step(self, action):
        if action == "crash":
            self.end_server()
        self.check()
        return super().step(action)

    def close(self):
        if self.server.poll() is None:
            self.end_server()
        super().close()


@pytest.mark.shared_workers
@pytest.mark.parametrize("mode", ["next_step", "same_step"])
@pytest.mark.parametrize("uses_send", [False, True])
def test_an_env_whose_simulator_has_died_is_rebuilt(make, mode, uses_send, tmp_path, caplog):
    def step(actions):
        if not uses_send:
            return batch.step(actions)
        batch.send(actions)
        return batch.recv()

    env_fns = [partial(Client, env, 99, tmp_path / "log") for env in range(4)]
    batch = make(mode, env_fns=env_fns, on_error="truncate")
    batch.broadcast("set_level", 7)
    batch.reset()
    lost = mates(batch, 3)
    steps = [step([0, 0, 0, "crash"]), *[step([1] * 4) for _ in range(3)]]

    assert steps[0].truncated[3]
    (crash,) = [each for each in steps if each.crashed.any()]
    assert crash.crashed.tolist() == lost and "the simulator is gone" in str(crash.crashes[3])
    assert steps[-1].obs[:, ACTION].tolist() == [1] * 4 and batch.get("level") == [7] * 4
    assert (tmp_path / "log").read_text() == "closed\n" * sum(lost)
    assert "restarting a worker (1 of at most 5 in a row): env 3 kept failing" in caplog.text


@pytest.mark.parametrize("loads", [False, True])
def test_your_own_reset_or_load_outlives_a_dead_simulator(make, loads):
    batch = make(env_fns=[Client], on_error="truncate")
    batch.reset()
    assert batch.step(["crash"]).truncated[0]
    if loads:
        batch.load(["next"])
    batch.reset()
    assert batch.step([4]).obs[0, ACTION] == 4 and batch.stats().restarts == 1


def test_a_simulator_that_dies_between_episodes_is_rebuilt_at_the_second_reset(make):
    batch = make(env_fns=[Client], on_error="truncate")
    batch.call("end_server")
    with pytest.raises(ConnectionError):
        batch.reset()
    assert batch.reset().obs[0, EPISODE] == 1


def test_an_env_that_recovers_by_a_reset_keeps_its_worker(make):
    batch = make(True, env_fns=echoes(9), on_error="truncate")
    batch.reset()
    assert batch.step([lambda: 1 / 0]).truncated[0]
    with pytest.raises(AttributeError):
        batch.get("missing")
    assert batch.step([0]).was_reset[0]
    for _ in range(2):
        with pytest.raises(FileNotFoundError):
            batch.load(["missing"])
    assert batch.stats().restarts == 0


def test_dead_simulators_use_up_the_restarts(make):
    batch = make("same_step", env_fns=[Client], on_error="truncate", max_restarts=1)
    batch.reset()
    assert batch.step(["crash"]).crashed[0]
    with pytest.raises(WorkerDied, match="(?s)simulator is gone.*max_restarts=1"):
        batch.step(["crash"])
    batch.recycle()
    assert batch.reset().obs[0, EPISODE] == 1
