import asyncio
import ctypes
import logging
import os
import random
import threading
import time

import pytest

from remoteobj import CallCancelled, CallTimeout, ChildProxy, LocalProxy, WorkerDied
from tests.support.envs import Echo
from tests.support.objects import Thing, wait_for
from tests.support.processes import eventually

local_only = pytest.mark.not_on_ray("Ray cannot interrupt a method")


class Busy(Thing):
    def watched(self, path):
        try:
            wait_for(path)
        except KeyboardInterrupt:
            logging.getLogger("busy").warning("unwinding")
            self.items.append("interrupted")
            raise

    async def waiting(self, path):
        try:
            # Only once it waits: until then, a cancel would raise KeyboardInterrupt.
            asyncio.get_running_loop().call_soon(path.with_suffix(".started").touch)
            await asyncio.sleep(1000)
        except asyncio.CancelledError:
            await asyncio.sleep(0.01)
            self.items.append("interrupted")
            raise

    async def blocking(self, path):
        self.watched(path)

    async def nested(self, path):
        await asyncio.gather(self.blocking(path))

    def native_sleep(self, microseconds, size=0):
        """-1 if any signal came meanwhile."""
        if os.name == "nt":  # Whose signals end no native call.
            return time.sleep(microseconds / 1e6) or 0, bytes(size)
        return ctypes.CDLL(None).usleep(microseconds), bytes(size)


def started(future, path):
    assert eventually(path.with_suffix(".started").exists)
    return future


@pytest.mark.smoke
@local_only
def test_a_running_command_is_interrupted_and_the_object_lives(backend, tmp_path, caplog):
    with ChildProxy(Busy, backend=backend()) as proxy:
        for count, method in enumerate(["watched", "waiting", "blocking", "nested"], 1):
            future = started(proxy.call(method, tmp_path / method), tmp_path / method)
            behind = proxy.call("echo", "untouched")
            assert future.cancel() and future.done() and future.cancel()
            with pytest.raises(CallCancelled, match=rf"{method}\(\) was cancelled"):
                future.result()
            assert proxy.result() == "untouched" and not behind.cancel()
            assert proxy.get_sync("items") == ["interrupted"] * count
    assert caplog.messages == ["unwinding"] * 3


def test_queued_commands_are_dropped_without_a_signal():
    with ChildProxy(Busy) as proxy:
        running = proxy.call("native_sleep", 900_000)
        queued = [proxy.call("add", index) for index in range(200)]
        dropped = [future.cancel() for future in queued[::-2]]
        assert running.result()[0] == 0
        kept = sorted({*range(200)} - {199 - 2 * i for i, was in enumerate(dropped) if was})
        assert any(dropped) and proxy.get_sync("items") == kept


def test_a_late_cancel_never_touches_the_next_command():
    dice, outcomes = random.Random(0), set()
    with ChildProxy(Busy) as proxy:
        for _ in range(600):
            size = dice.choice([0, 0, 100_000])
            first = proxy.call("native_sleep", 200, size)
            second = proxy.call("native_sleep", 500)
            end = time.perf_counter() + dice.choice([0, 1e-3, 5e-3]) * dice.random()
            while time.perf_counter() < end:
                pass
            outcomes.add(in_time := first.cancel())
            assert second.result() == (0, b"")
            if in_time:
                assert type(first.exception()) is CallCancelled
            else:
                assert first.result() == (0, bytes(size))
    assert outcomes == {True, False}


def test_another_thread_may_cancel_what_one_waits_for(tmp_path):
    with ChildProxy(Busy) as proxy:
        future = started(proxy.call("watched", tmp_path / "a"), tmp_path / "a")
        (timer := threading.Timer(0.1, future.cancel)).start()
        with pytest.raises(CallCancelled):
            future.result()
        timer.join()


def test_native_code_that_never_returns_is_left_to_the_timeout(tmp_path):
    def stuck(_):
        (tmp_path / "a.started").touch()
        sum(range(10**12))

    with ChildProxy(Busy, timeout=1) as proxy:
        future = started(proxy.apply(stuck), tmp_path / "a")
        time.sleep(0.2)
        assert future.cancel()
        with pytest.raises((WorkerDied, CallTimeout), match="time limit"):
            proxy.call_sync("echo")


@pytest.mark.smoke
def test_a_cancelled_reference_is_not_kept(tmp_path):
    class Swallows(Busy):
        def make(self, path):
            try:
                wait_for(path)
            except KeyboardInterrupt:
                return self.items

    with ChildProxy(Swallows) as proxy:
        count = proxy.apply_sync(lambda obj: __import__("sys").getrefcount(obj.items))
        assert started(proxy.ref("make", tmp_path / "a"), tmp_path / "a").cancel()
        assert proxy.apply_sync(lambda obj: __import__("sys").getrefcount(obj.items)) == count


@pytest.mark.contract
@local_only
def test_an_env_s_calls_can_be_cancelled_but_not_its_steps(make_async, tmp_path):
    batch = make_async([Echo] * 2)
    batch.reset()
    env = batch.envs[1]
    busy = started(env.apply(lambda _: wait_for(tmp_path / "a")), tmp_path / "a")
    step, reset = env.call("step", 1), env.call("reset")
    assert (step.cancel(), reset.cancel(), busy.cancel()) == (False, False, True)
    assert step.exception() is reset.exception() is None
    assert batch.step([1, 1]).ids.tolist() == [0, 1]


def test_a_local_command_has_already_run():
    with LocalProxy(Busy) as proxy:
        future = proxy.call("echo", 1)
        assert not future.cancel() and future.result() == 1


def test_a_cancel_does_not_break_the_import_of_asyncio(tmp_path):
    class Plain:
        async def one(self):
            return 1

    for seconds in 0.002, 0.01, 0.02:
        with ChildProxy(Plain) as proxy:
            future = proxy.call("one")
            time.sleep(seconds)
            future.cancel()
            assert proxy.call_sync("one") == 1
