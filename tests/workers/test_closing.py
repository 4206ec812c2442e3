"""Closing loses no work in silence."""

import asyncio
import os
import signal
import time

import pytest

from remoteobj import (
    AsyncBatch,
    CallTimeout,
    ChildProxy,
    ClosedError,
    ProxyPool,
    SyncBatch,
    WorkerDied,
    lend,
)
from remoteobj.compat.gymnasium import AsyncVectorEnv
from tests.support.envs import Echo, cartpole
from tests.support.objects import SIGKILL, Thing, append_line, hang, kill_self, raise_
from tests.support.processes import eventually, is_gone


class Journal(Echo):
    def write(self, path, line, seconds):
        time.sleep(seconds)
        append_line(path, line)


class FullDisk(Echo):
    def close(self):
        raise OSError("disk full")


@pytest.fixture(autouse=True)
def short_grace(monkeypatch):
    """So that a few tenths of a second are longer than a prompt closing would wait."""
    monkeypatch.setattr("remoteobj._workers.shutdown.FINISH_SECONDS", 0.05)


@pytest.mark.smoke
@pytest.mark.parametrize("kind", ["proxy", "pool", "batch"])
def test_commands_that_have_futures_finish(kind, backend, tmp_path):
    owner = {
        "proxy": lambda: ChildProxy(Journal, backend=backend()),
        "pool": lambda: ProxyPool(Journal, 2, backend=backend()),
        "batch": lambda: AsyncBatch([Journal], backend=backend()),
    }[kind]()
    with owner:
        for number in range(6):
            target = owner.envs[0] if kind == "batch" else owner
            target.call("write", tmp_path / "log", number, 0.1)
    assert sorted((tmp_path / "log").read_text().split()) == list("012345")


def test_they_finish_under_asyncio_with_callbacks_and_behind_a_cancelled_one(tmp_path):
    async def main():
        async with ChildProxy(Journal) as proxy:
            proxy.call("write", tmp_path / "log", "first", 0.2)
            assert proxy.apply(hang).cancel()
            proxy.apply(lambda _, note: time.sleep(0.2) or note("called"), lend(seen.append))

    seen = []
    asyncio.run(main())
    assert seen == ["called"] and (tmp_path / "log").read_text() == "first\n"


def test_a_pools_calls_finish_behind_a_crash(tmp_path):
    with ProxyPool(Journal, 1, on_crash="restart") as pool:
        crash = pool.apply(lambda _: time.sleep(0.1) or kill_self())
        pool.call("write", tmp_path / "log", "kept", 0)
    assert type(crash.exception()) is WorkerDied and (tmp_path / "log").read_text() == "kept\n"


@pytest.mark.parametrize("limit", ["each", "all"])
def test_close_raises_if_it_drops_a_command(limit, monkeypatch, tmp_path):
    monkeypatch.setattr("remoteobj._workers.closing._COMMAND_SECONDS", 1.0)
    proxy = ChildProxy(lambda: Thing(tmp_path / "log"))
    quick = [proxy.call("sleep", 0.4 if limit == "each" else 0, "done") for _ in range(3)]
    stuck, behind = proxy.apply(hang), proxy.call("echo")
    with pytest.raises(ClosedError, match=r"dropped 2 command.*apply\(hang\)"):
        proxy.close(timeout=None if limit == "each" else 2)
    assert [future.result() for future in quick] == ["done"] * 3
    assert type(stuck.exception()) is type(behind.exception()) is ClosedError
    assert (tmp_path / "log").read_text() == "closed\n"
    proxy.close()


def test_an_exception_or_an_abandoned_command_keeps_closing_prompt(caplog, monkeypatch):
    async def give_up(proxy):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(proxy.apply(hang), 0.1)

    monkeypatch.setattr("remoteobj._workers.closing._COMMAND_SECONDS", 1000)
    with ChildProxy(Thing) as proxy:
        asyncio.run(give_up(proxy))
    assert not caplog.records
    with pytest.raises(KeyError), ChildProxy(Thing) as proxy:
        proxy.apply(hang)
        raise KeyError
    assert "dropped 1 command" in caplog.text


@pytest.mark.posix
def test_ctrl_c_while_close_waits_still_closes_the_object(tmp_path):
    proxy = ChildProxy(lambda: Thing(tmp_path / "log"))
    proxy.apply(
        lambda _, pid: time.sleep(0.5) or os.kill(pid, signal.SIGINT) or hang(), os.getpid()
    )
    with pytest.raises(KeyboardInterrupt):
        proxy.close()
    assert (tmp_path / "log").read_text() == "closed\n"


@pytest.mark.smoke
def test_an_error_from_the_objects_close_is_raised_once(make_proxy):
    proxy = make_proxy(FullDisk)
    with pytest.raises(OSError, match="disk full"):
        proxy.close()
    proxy.close()


@pytest.mark.parametrize("kind", [SyncBatch, AsyncBatch])
def test_a_batch_closes_its_other_envs_before_it_raises(kind, tmp_path):
    log = tmp_path / "log"
    with pytest.raises(OSError, match="disk full") as caught:
        kind([FullDisk, lambda: Echo(log=log), FullDisk]).close()
    assert log.read_text() == "closed\n" and "disk full" in "".join(caught.value.__notes__)


def test_a_drop_in_raises_it_too():
    def make():
        env = cartpole()
        env.close = lambda: raise_(OSError("disk full"))
        return env

    envs = AsyncVectorEnv([make])
    with pytest.raises(OSError, match="disk full"):
        envs.close()
    envs.close()


def test_an_error_from_close_hides_no_other_and_the_collector_only_logs(caplog):
    with pytest.raises(KeyError), ChildProxy(FullDisk):
        raise KeyError
    proxy = ChildProxy(FullDisk)
    with pytest.raises(KeyError):
        try:
            raise KeyError
        finally:
            proxy.close()
    ChildProxy(FullDisk)
    assert ["disk full" in message for message in caplog.messages] == [True] * 3


@pytest.mark.parametrize("on_crash", ["raise", "restart"])
def test_a_death_that_nobody_has_heard_of_is_raised(on_crash):
    proxy = ChildProxy(Thing, on_crash=on_crash)
    os.kill(pid := proxy.pid, SIGKILL)
    assert eventually(lambda: is_gone(pid))
    with pytest.raises(WorkerDied, match="before its object was closed"):
        proxy.close()
    with ChildProxy(Thing, on_crash=on_crash) as proxy:
        assert type(proxy.apply(kill_self).exception()) is WorkerDied


def test_a_close_that_crashes_or_hangs_is_raised():
    for close, error in (kill_self, WorkerDied), (hang, CallTimeout):
        proxy = ChildProxy(Thing)
        proxy.set_sync("close", close)
        with pytest.raises(error):
            proxy.close(timeout=1)
