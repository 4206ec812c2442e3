"""What a batch remembers, repeats, holds and warns of."""

import asyncio
import logging
import os
import tracemalloc
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from remoteobj import AsyncBatch, ChildProxy, Dialect, SerializationError, SyncBatch, WorkerDied
from remoteobj.compat.gymnasium import AsyncVectorEnv
from tests.support.compare import assert_same
from tests.support.envs import ACTION, Echo, OldGym, Scripted, echoes
from tests.support.objects import SIGKILL, FailsToLoad, Thing, kill_self, raise_, wait_for
from tests.support.processes import run_script


class Curriculum:
    def __init__(self):
        self.log = []

    def reset(self, level):
        self.log.append(f"reset {level}")

    def load(self, name):
        self.log.append(f"load {name}")

    def wait(self, path):
        wait_for(path)


class Taught(Echo):
    def __init__(self):
        super().__init__(length=99)
        self.curriculum = Curriculum()
        self.slow = SimpleNamespace(load=wait_for, reset=wait_for)

    def download(self, path):
        wait_for(path)


def crash(batch):
    with pytest.raises(WorkerDied):
        batch.apply(kill_self)


def warned(caplog):
    return [
        r.message for r in caplog.records if r.name == "remoteobj" and "restarting" not in r.msg
    ]


def test_only_the_envs_own_methods_are_special_after_a_restart(make_async):
    batch = make_async([Taught], True, on_crash="restart")
    batch.reset()
    batch.broadcast("curriculum.reset", 3)
    batch.call("curriculum.load", "once")
    batch.step([0])  # Neither of those asks for a reset.
    batch.call("unwrapped.load", "game")
    batch.broadcast("unwrapped.reset")
    crash(batch)
    assert batch.apply(lambda e: (e.curriculum.log, e.game, e.episode)) == [
        (["reset 3"], "game", 0)
    ]


@pytest.mark.parametrize("path", ["download", "slow.load", "slow.reset"])
def test_send_does_not_wait_for_a_method_that_is_only_named_like_the_envs(
    make_async, tmp_path, path
):
    batch = make_async([Taught])
    batch.reset()
    slow = batch.envs[0].call(path, tmp_path / "go")
    batch.send([5])
    assert not slow.done()
    (tmp_path / "go").touch()
    assert batch.recv().obs[0, ACTION] == 5


@pytest.mark.shared_workers
@pytest.mark.parametrize("path", ["load", "unwrapped.load"])
def test_every_task_that_steps_after_a_load_is_refused(make_async, path):
    batch = make_async(echoes(9, 9))
    batch.reset()

    async def main():
        batch.envs[0].call(path, "next")
        return await asyncio.gather(*map(batch.astep, [[0, 0]] * 2), return_exceptions=True)

    assert [type(error) for error in asyncio.run(main())] == [RuntimeError] * 2
    assert batch.get("steps") == [0, 0]


def test_an_ending_survives_a_failed_automatic_reset(make_batch):
    class Fragile(Echo):
        def reset(self, **kwargs):
            if self.level:
                raise OSError("the level file is gone")
            return super().reset(**kwargs)

    batch = make_batch([partial(Fragile, 0, 1), partial(Echo, 1, 9)], "same_step")
    batch.reset()
    batch.set("level", 1)
    with pytest.raises(OSError, match="env 0"):
        batch.step([7, 8])
    last = batch.last
    assert last.obs[:, ACTION].tolist() == [7, 8] and last.rewards.tolist() == [1, 1]
    assert last.terminated.tolist() == [True, False] and not last.was_reset.any()
    batch.set("level", 0)
    assert batch.step([0, 0]).was_reset.tolist() == [True, False]


class Unreadable(Scripted):
    def step(self, action):
        odd = FailsToLoad(int)
        obs = {"array": np.ones(1), "other": odd if action == "obs" else 0}
        return obs, 1.0, False, False, {"odd": odd if action == "info" else 0}


@pytest.mark.shared_workers
@pytest.mark.parametrize("part", ["info", "obs"])
def test_a_result_that_cannot_be_unpickled_fails_only_its_env(make_async, part):
    batch = make_async([Unreadable] * 3, on_crash="restart")
    batch.reset(options={"obs": {"array": np.zeros(1), "other": 0}})
    with pytest.raises(SerializationError, match="env 1"):
        batch.step(["", part, ""])
    assert batch.last.rewards.tolist() == [1] * 3 and batch.last.env_infos[2] == {"odd": 0}
    assert batch[[0, 2]].last.obs["array"].tolist() == [[1], [1]]
    batch.send(["", part, ""])
    with pytest.raises(SerializationError, match="env 1"):
        batch.recv()
    assert batch.recv().ids.tolist() == [0, 2]
    os.kill(batch.envs[1].pid, SIGKILL)
    assert batch.step([""] * 3).crashed[1]


def test_stop_iteration_stays_itself_in_a_drop_in(closing):
    class Exhausted(Echo):
        def reset(self, seed=None, options=None):
            return next(iter([])) if options else super().reset()

    envs = closing(AsyncVectorEnv([Exhausted] * 2, use_caller=True))
    envs.reset()
    for use in (
        lambda: envs.step([partial(raise_, StopIteration())] * 2),
        lambda: envs.call("fail", StopIteration()),
        lambda: envs.reset(options={"fail": True}),
    ):
        with pytest.raises(StopIteration):
            use()


def test_a_dialect_may_use_any_private_name(make_batch):
    class Private(Dialect):
        _name, _by_agent, _api = "mine", True, None

    assert not [name for name in vars(Dialect) if name[0] == "_" and name[:2] != "__"]
    batch = make_batch(echoes(9, 9), api=Private)
    batch.reset()
    assert batch.step([1, 2]).obs[:, ACTION].tolist() == [1, 2]


def first_seed(batch):
    batch.reset()
    return batch.get("resets")[0][0][0]


def test_a_seed_that_was_never_used_survives_restarts(make_async):
    batch = make_async(echoes(9), on_crash="restart")
    batch.reset(seed=[1])
    batch.seed([8])
    crash(batch)
    crash(batch)
    assert first_seed(batch) == 8


def test_a_seed_that_was_on_its_way_survives_a_restart(make_async):
    batch = make_async(echoes(9), on_crash="restart")
    os.kill(batch.envs[0].pid, SIGKILL)
    with pytest.raises(WorkerDied):
        batch.reset(seed=[8])
    assert first_seed(batch) == 8


def test_however_a_seed_was_used_a_restart_derives_the_same_new_one(make_async):
    def by_automatic_reset(batch):
        batch.reset()
        batch.seed([8])
        batch.step([0])

    def by_call(batch):
        batch.seed([3])
        batch.call("reset", seed=8)

    seeds = set()
    for use in lambda batch: batch.reset(seed=[8]), by_automatic_reset, by_call:
        batch = make_async(echoes(1), "same_step", on_crash="restart")
        use(batch)
        crash(batch)
        seeds.add(first_seed(batch))
    assert len(seeds) == 1 and seeds.isdisjoint([None, 3, 8])


@pytest.mark.parametrize(("reward", "read_as"), [(None, np.nan), ("1.5", 1.5)])
def test_a_reward_that_is_no_number_is_explained_once(make_batch, caplog, reward, read_as):
    batch = make_batch([Scripted] * 2)
    batch.reset(options={"obs": 0})
    for _ in range(2):
        step = batch.step([{"obs": 0}, {"obs": 0, "reward": reward}])
        assert_same(step.rewards, np.array([0, read_as]))
    (message,) = warned(caplog)
    assert f"env 1 returned the reward {reward!r}" in message and "return a float" in message


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"part": x}], ids=["array", "in a dict"])
def test_observations_of_mixed_dtypes_are_explained_once(make_batch, caplog, wrap):
    narrow, wide = np.zeros(2, np.float32), np.zeros(2)
    batch = make_batch([Scripted] * 3)
    batch.reset(options={"obs": wrap(narrow)})
    assert not warned(caplog)
    for _ in range(2):
        step = batch.step([{"obs": wrap(obs)} for obs in (narrow, narrow, wide)])
        assert_same(step.obs, wrap((narrow, narrow, wide)))
    (message,) = warned(caplog)
    assert "env 2" in message and "float64 where others have float32" in message
    assert "astype" in message and caplog.records[-1].levelno == logging.WARNING


@pytest.mark.posix
def test_endless_and_huge_inputs_are_refused_in_little_memory(tmp_path):
    source = """
        import itertools, resource
        from itertools import repeat
        from remoteobj import AsyncBatch, SyncBatch
        from tests.support.envs import Echo
        batch = SyncBatch([Echo] * 2)
        batch.reset()
        resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
        for use in (
            lambda: batch.step(repeat(0)),
            lambda: batch.step({"a": range(10**30)}),
            lambda: batch.seed(itertools.count()),
            lambda: batch.load(repeat("game")),
            lambda: batch.reset(options=repeat({})),
            lambda: batch.call_each("echo", repeat(0)),
            lambda: batch[repeat(True)],
            lambda: batch.send([0], ids=repeat(0)),
            lambda: SyncBatch(repeat(Echo)),
            lambda: AsyncBatch([Echo] * 1_000_001, workers=2),
            lambda: AsyncBatch([Echo] * 1_000_000),
        ):
            try:
                use()
            except (ValueError, OSError) as error:
                print(error)
    """
    messages = run_script(tmp_path, source, env={"OPENBLAS_NUM_THREADS": "1"}).splitlines()
    expected = [*["expected 2"] * 7, "repeated", "1,000,000", "1,000,000", "smaller workers="]
    assert all(words in line for words, line in zip(expected, messages, strict=True))


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


LARGE = {
    "array": lambda: np.ones(10**6, np.uint8),
    "small arrays": lambda: [np.ones(10**4, np.uint8) + index for index in range(100)],
    "list": lambda: [0.5] * 10**5,
    "object": lambda: SimpleNamespace(text="x" * 10**6),
}


class Forgetful(Echo):
    def load(self, game):
        pass

    def reset(self, *, seed=None, options=None):
        return super().reset()


@pytest.mark.matrix
@pytest.mark.parametrize("name", LARGE)
@pytest.mark.posix
def test_a_value_for_many_envs_is_held_once(name):
    large = LARGE[name]()
    with AsyncBatch([Forgetful] * 60, workers=2, on_crash="restart") as batch:
        for work in (
            lambda: batch.reset(options={"map": large}, keep_options=True),
            lambda: batch.reset(options=[{"map": large, "env": env} for env in range(60)]),
            lambda: batch.call_each("load", [large] * 60),
            lambda: batch.broadcast("load", large),
        ):
            assert peak_bytes(work) < 10**7


@pytest.mark.matrix
@pytest.mark.parametrize("name", LARGE)
def test_a_value_in_many_factories_is_held_once(name, closing):
    large = LARGE[name]()
    env_fns = [partial(lambda _, env: Echo(env), large, env) for env in range(16)]
    for_modules = peak_bytes(lambda: closing(AsyncBatch([Echo])))  # Their values are sent too.
    assert peak_bytes(lambda: closing(AsyncBatch(env_fns))) < for_modules + 8 * 10**6


@pytest.mark.shared_workers
@pytest.mark.parametrize("make", [lambda: np.ones(3), lambda: np.ones(10**5), list, Thing])
def test_aliases_stay_aliases(make_batch, make):
    batch, value = make_batch([Scripted] * 2), make()
    assert batch.apply(lambda _, a, b: a[0] is a[99] is b, [value] * 100, b=value) == [True] * 2
    batch.reset(options={"obs": 0})
    step = batch.step([{"obs": 0, "info": {"a": value, "b": [value]}}] * 2)
    for first, second in step.env_infos, batch.last.env_infos:
        assert first["a"] is first["b"][0] and first["a"] is not second["a"]


def shared_bytes():
    files = (path for path in Path("/proc/self/fd").iterdir() if "(deleted)" in str(path.resolve()))
    return sum(path.stat().st_blocks * 512 for path in files)


@pytest.mark.posix
def test_shared_memory_that_a_large_message_took_is_given_back():
    with ChildProxy(Thing) as proxy:
        proxy.call_sync("echo", bytes(10**6))
        small = shared_bytes()
        assert proxy.call_sync("echo", np.ones(50 * 10**6, np.uint8)).all()
        assert 10**6 < small >= shared_bytes()
        for _ in range(3):  # A run of them keeps its pages until a small message follows.
            assert proxy.call_sync("echo", np.ones(50 * 10**6, np.uint8)).all()
        proxy.call_sync("echo")
        assert small >= shared_bytes()


def test_an_older_reply_does_not_make_a_newer_seed_count_as_used(make_async):
    batch = make_async(echoes(9), on_crash="restart")
    batch.envs[0].call("reset", seed=1)
    batch.seed([42])
    crash(batch)
    assert first_seed(batch) == 42


def test_a_seed_given_by_a_call_survives_a_restart(make_async):
    batch = make_async([OldGym], on_crash="restart")
    batch.call("seed", 42)
    crash(batch)
    batch.reset()
    assert batch.get("calls") == [[("seed", 42), "reset"]]


@pytest.mark.shared_workers
def test_an_ending_whose_info_cannot_be_unpickled_is_kept(make_async):
    class Ends(Scripted):
        def step(self, action):
            return 1, 5.0, True, False, {"odd": FailsToLoad(int)}

    batch = make_async([Ends])
    batch.reset(options={"obs": 0})
    with pytest.raises(SerializationError, match="env 0"):
        batch.step([0])
    assert batch.last.dones[0] and batch.last.rewards[0] == 5


def test_an_envs_own_runtime_error_is_not_taken_for_stop_iteration(make_batch):
    def exhaust():
        return list(next(iter([])) for _ in "a")  # noqa: C400

    batch = make_batch(echoes(9))
    batch.reset()
    with pytest.raises(RuntimeError, match="generator raised StopIteration"):
        batch.step([exhaust])


def test_objects_that_are_keys_stay_themselves_in_one_process():
    unit = Thing()
    batch = SyncBatch([Scripted] * 2)
    batch.reset(options={"obs": 0})
    for value in 1, Thing():
        infos = batch.step([{"obs": 0, "info": {unit: value}}] * 2).infos
        assert list(infos) == [unit] and None not in infos[unit]


@pytest.mark.shared_workers
def test_a_view_raises_the_error_of_its_first_env(make_batch):
    batch = make_batch(echoes(9, 9, 9))
    batch.reset()
    with pytest.raises(KeyError, match="env 2 during"):
        batch[[2, 1]].step([partial(raise_, KeyError())] * 2)
