"""What a rebuilt env or replica gets again."""

import asyncio
import enum
import os
import time
import tracemalloc
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from remoteobj import ProxyPool, SyncBatch, WorkerDied
from remoteobj._workers import settings
from remoteobj.compat.gymnasium import AsyncVectorEnv
from tests.support.envs import Echo
from tests.support.objects import SIGKILL, kill_self
from tests.support.processes import eventually


class Diary(Echo):
    """Lists what it has been told."""

    def __init__(self):
        super().__init__()
        self.told = []

    def tell(self, *args, **kwargs):
        self.told.append((*args, *kwargs.items()))

    def load(self, game):
        self.game = game
        self.tell("load", game)

    def set_goal(self, number):
        self.goal = self.game + str(number)

    def tell_after(self, path, pid, news):
        """One process waits for `path` first."""
        while os.getpid() == pid and not path.exists():
            time.sleep(0.01)
        self.tell(news)


@pytest.fixture
def low_bound(monkeypatch):
    monkeypatch.setattr(settings, "MOST_SETTINGS", 10)


@pytest.mark.shared_workers
def test_a_rebuilt_env_gets_every_setting_in_order_and_its_last_game(make_batch):
    batch = make_batch([Diary] * 3)
    batch.load(["old"] * 3)
    batch.broadcast("tell", "rooms", 9)
    batch.call_each("tell", [0, 1, 2])
    batch[1].broadcast("tell", "only here")
    batch.load(list("abc"))
    batch.broadcast("tell", "rooms", 9)
    batch.broadcast("tell")
    batch.broadcast("tell")
    expected = [told[1:] for told in batch.get("told")]
    batch.call("tell", "not a setting")
    for _ in range(2):
        batch.recycle()
        assert batch.get("told") == expected


def test_a_set_keeps_its_place_among_the_calls(make_batch):
    batch = make_batch([Diary])
    batch.set("game", "first")
    batch.broadcast("set_goal", 1)
    batch.set("game", "second")
    batch.recycle()
    assert (batch.get("game"), batch.get("goal")) == (["second"], ["first1"])


def test_a_thousand_settings_are_all_repeated():
    with SyncBatch([Diary]) as batch:
        for number in range(1000):
            batch.broadcast("tell", number)
        batch.recycle()
        assert batch.get("told") == [[(number,) for number in range(1000)]]


@dataclass
class Param:
    name: str
    value: int


Name = enum.Enum("Name", ["rooms", "keys"])


@pytest.mark.parametrize(
    "arguments",
    [
        lambda name, value: ((name, value), {}),
        lambda name, value: ((), {name: value}),
        lambda name, value: ((), {"name": np.str_(name), "value": value}),
        lambda name, value: (({name: value},), {}),
        lambda name, value: (({"world": {len(name): [value] * value}},), {}),
        lambda name, value: (([(name, value)],), {}),
        lambda name, value: ((Path(name), value), {}),
        lambda name, value: ((Name[name], value), {}),
        lambda name, value: ((Param(name, value),), {}),
        lambda name, value: ((SimpleNamespace(**{name: value}),), {}),
    ],
)
def test_past_the_bound_only_overwritten_calls_are_forgotten(arguments, low_bound):
    with SyncBatch([Diary]) as batch:
        for name, value in [("rooms", 9), *(("keys", number) for number in range(50))]:
            args, kwargs = arguments(name, value)
            batch.broadcast("tell", *args, **kwargs)
        (before,) = batch.get("told")
        batch.recycle()
        (after,) = batch.get("told")
    assert 2 <= len(after) <= 10
    assert after == [before[0], *before[1 - len(after) :]]


def test_different_settings_are_kept_past_the_bound(low_bound):
    with ProxyPool(dict, 1) as pool:
        for number in range(50):
            pool.broadcast("update", {number: 0})
            pool.broadcast("update", {"last": number})
        pool[0].restart()
        assert pool[0].call_sync("copy") == dict.fromkeys(range(50), 0) | {"last": 49}


@pytest.mark.not_on_ray("Ray's own bookkeeping hides ours")
@pytest.mark.parametrize("method", ["broadcast", "call_each", "set"])
def test_the_memory_for_settings_is_bounded(make_batch, monkeypatch, method):
    monkeypatch.setattr(settings, "MOST_BYTES", 2**20)
    batch = make_batch([Diary] * 4)
    tracemalloc.start()
    try:
        for number in range(100):
            values = [SimpleNamespace(weights=np.full(20_000, number)) for _ in range(4)]
            if method == "call_each":
                batch.call_each("echo", values)
            elif method == "broadcast":
                batch.broadcast("echo", values[0])
            else:
                batch.set("value", (str(number), values[0]))
        assert tracemalloc.get_traced_memory()[0] < 5 * 2**20  # All would be 16 MB or more.
    finally:
        tracemalloc.stop()


def test_a_setting_for_a_former_game_fails_only_if_nothing_has_overwritten_it(make_batch):
    batch = make_batch([Diary])
    for number, game in enumerate("ab"):
        batch.load([game])
        batch.broadcast("set_goal", number)
    batch.recycle()
    batch.reset()
    assert batch.get("goal") == ["b1"]
    batch.load(["c"])
    batch.recycle()
    with pytest.raises(TypeError, match="repeating set_goal"):
        batch.reset()


@pytest.mark.posix
@pytest.mark.not_on_ray("no snapshots")
def test_a_snapshot_keeps_its_own_settings(make_async):
    batch = make_async([Diary] * 2, workers=None)
    batch.reset()
    batch.broadcast("tell", "before")
    snapshot = batch[0].snapshot()
    for _ in range(2):
        batch.broadcast("tell", "undone")
        batch.restore(snapshot)
    batch[1].broadcast("tell", "after")
    batch.recycle()
    assert batch.get("told") == [[("before",)], [("before",), ("after",)]]


def test_the_warning_names_the_calls_that_are_not_repeated(make_async, caplog):
    batch = make_async([Diary], on_crash="restart")
    batch.call("set_level", level=3)
    batch.envs[0].call_sync("tell", 1)
    batch.call("load", "game")
    batch.call("render")
    batch.broadcast("echo", 1)
    batch.reset()
    batch.step([kill_self])
    assert "calls of set_level(), tell() are not repeated" in caplog.text
    assert "broadcast()" in caplog.text


@pytest.mark.posix
def test_the_warning_names_a_drop_ins_calls(closing, caplog):
    envs = closing(AsyncVectorEnv([Diary], on_crash="restart"))
    envs.reset()
    envs.call("set_level", 3)
    envs.get_attr("level")
    os.kill(envs.stats().pids[0], SIGKILL)
    envs.step(np.array([0]))
    assert "calls of set_level() are not repeated" in caplog.text


def test_a_restarted_replica_gets_every_broadcast_and_the_warning_names_the_rest(backend, caplog):
    with ProxyPool(Diary, 2, backend=backend(), on_crash="restart") as pool:
        for news in "ab", "cd", "ab":
            pool.broadcast("tell", news)
        pool.call("echo", 1).result()
        pool[0].call_sync("set_level", 1)
        with pytest.raises(WorkerDied):
            pool[0].apply_sync(kill_self)
        assert pool[0].get_sync("told") == [("ab",), ("cd",), ("ab",)]
    assert "calls of echo(), set_level() are not repeated" in caplog.text


def test_a_replica_that_is_rebuilt_while_a_broadcast_waits_for_it_gets_that_once():
    async def main(pool):
        async with pool.lease() as replica:
            sending = asyncio.create_task(pool.abroadcast("tell", "once"))
            (other,) = [each for each in pool if each.pid != replica.pid]
            while not await other.get("told"):
                pass
            replica.restart()
        await sending

    with ProxyPool(Diary, 2) as pool:
        asyncio.run(main(pool))
        assert [replica.get_sync("told") for replica in pool] == [[("once",)]] * 2


def test_a_replica_that_is_rebuilt_before_any_has_answered_gets_broadcasts_in_order(tmp_path):
    async def main(pool):
        first = asyncio.create_task(pool.abroadcast("tell_after", tmp_path / "go", pool[1].pid, 1))
        await asyncio.sleep(0)
        pool.restart()
        second = asyncio.create_task(pool.abroadcast("tell", 2))
        await asyncio.sleep(0)
        (tmp_path / "go").touch()
        await asyncio.gather(first, second, return_exceptions=True)

    with ProxyPool(Diary, 2) as pool:
        os.kill(pool[0].pid, SIGKILL)
        assert eventually(lambda: not pool[0].alive)
        asyncio.run(main(pool))
        assert [replica.get_sync("told") for replica in pool] == [[(1,), (2,)]] * 2
        pool[0].restart()
        assert pool[0].get_sync("told") == [(1,), (2,)]
