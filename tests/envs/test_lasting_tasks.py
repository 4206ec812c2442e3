"""An async object or env cannot tell that its commands do not come from one task."""

import asyncio
import contextvars
import os
import signal
import sys
import threading
import time
from contextlib import AsyncExitStack, closing
from functools import partial

import anyio
import pytest

from remoteobj import AsyncBatch, ChildProxy, LocalProxy, RemoteError, SyncBatch
from tests.support.objects import append_line, kill_self
from tests.support.processes import eventually


class Session:
    """Holds a task group, and a token of a variable, from each reset to the next."""

    def __init__(self, name="env", log=None):
        self.name, self.log, self.stack, self.tasks = name, log, None, set()
        self.trace = contextvars.ContextVar("trace", default="none")
        self.trace.set(f"{name} built")

    async def seed(self, seed):
        self.tasks.add(asyncio.current_task())

    async def reset(self):
        await self.leave()
        self.stack = AsyncExitStack()
        self.group = await self.stack.enter_async_context(anyio.create_task_group())
        self.stack.callback(self.trace.reset, self.trace.set(f"{self.name} playing"))
        return self.trace.get()

    async def step(self, done):
        await asyncio.sleep(0)
        self.tasks.add(asyncio.current_task())
        return self.trace.get(), len(self.tasks), done, {}

    async def leave(self):
        self.tasks.add(asyncio.current_task())
        if stack := self.stack:
            self.stack = None
            await stack.aclose()

    async def fail_in_the_background(self):
        async def fail():
            await asyncio.sleep(0.01)
            self.log.touch()
            raise KeyError("server")

        self.group.start_soon(fail)

    async def wait(self):
        self.log.touch()
        await asyncio.sleep(1000)

    def read(self):
        return self.trace.get()

    async def close(self):
        await self.leave()
        if self.log:
            append_line(self.log, f"{len(self.tasks)} {self.read()}")


@pytest.mark.shared_workers
@pytest.mark.contract
@pytest.mark.parametrize("mode", ["next_step", "same_step"])
def test_each_env_has_one_task_and_context(make_batch, mode, tmp_path):
    batch = make_batch([partial(Session, name, tmp_path / "log") for name in "abc"], mode)
    assert batch.call("read") == ["a built", "b built", "c built"]
    batch.reset(seed=0)
    for done in False, True, False, True:
        batch.seed(1)  # So that automatic resets await `seed` too.
        step = batch.step([done] * 3)
        assert [*step.obs] == batch.call("read") == ["a playing", "b playing", "c playing"]
    batch.reset()
    batch.close()
    assert sorted((tmp_path / "log").read_text().splitlines()) == [f"1 {n} built" for n in "abc"]


def test_a_plain_step_is_in_the_context_of_an_async_reset(make_batch):
    class Mixed(Session):
        async def reset(self):
            return await super().reset(), {}

        def step(self, action):
            return self.read(), 0.0, False, False, {}

    batch = make_batch([partial(Mixed, name) for name in "abc"], api="gymnasium")
    batch.reset()
    assert batch.step([0] * 3).obs == ("a playing", "b playing", "c playing")


def test_async_settings_are_repeated_in_the_envs_task(make_async):
    batch = make_async([Session] * 2, "same_step", on_crash="restart")
    batch.broadcast("leave")
    batch.reset()
    with pytest.raises(Exception, match="killed|exited|lost"):
        batch.apply(kill_self)
    assert batch.step([False] * 2).crashed.all()
    assert batch.step([False] * 2).rewards.tolist() == [1, 1]


def test_a_proxy_has_one_task_and_context(backend, tmp_path):
    with ChildProxy(lambda: Session("a", tmp_path / "log"), backend=backend()) as proxy:
        for _ in range(2):
            assert proxy.call_sync("reset") == proxy.call_sync("read") == "a playing"
    assert (tmp_path / "log").read_text() == "1 a built\n"


def test_a_local_proxys_live_has_one_task(tmp_path):
    async def main():
        with LocalProxy(lambda: Session("a", tmp_path / "log")) as proxy:
            assert await proxy.live.reset() == await proxy.live.reset() == "a playing"

    asyncio.run(main())
    assert (tmp_path / "log").read_text() == "1 a built\n"


def test_a_cancel_touches_one_command_and_no_scope(tmp_path):
    with ChildProxy(lambda: Session("a", tmp_path / "log")) as proxy:
        proxy.call_sync("reset")
        waiting, behind = proxy.call("wait"), proxy.call("step", False)
        assert eventually((tmp_path / "log").exists) and waiting.cancel()
        assert behind.result()[:2] == ("a playing", 1)

        async def cancels_left(_):
            return asyncio.current_task().cancelling()

        assert proxy.apply_sync(cancels_left) == 0 and proxy.call_sync("reset") == "a playing"


def test_a_scope_that_fails_while_idle_raises_when_it_is_left(tmp_path):
    with ChildProxy(lambda: Session("a", tmp_path / "log")) as proxy:
        proxy.call_sync("reset")
        proxy.call_sync("fail_in_the_background")
        assert eventually((tmp_path / "log").exists)
        time.sleep(0.05)
        with pytest.raises(RemoteError, match="Cancel"):
            proxy.call_sync("step", False)
        with pytest.raises(ExceptionGroup) as caught:
            proxy.call_sync("leave")
        assert caught.group_contains(KeyError) and proxy.call_sync("reset") == "a playing"


def test_code_that_ends_all_tasks_does_not_wait_for_ours():
    def end_all(_):
        loop = asyncio.get_event_loop()
        tasks = asyncio.all_tasks(loop)
        for task in tasks:
            task.cancel()
        loop.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))
        return len(tasks)

    with ChildProxy(Session, timeout=20) as proxy:
        proxy.call_sync("reset")
        assert proxy.apply_sync(end_all) == 0 and proxy.call_sync("step", False)[1] == 1


@pytest.mark.posix
def test_a_copy_goes_on_in_the_same_task():
    with AsyncBatch([partial(Session, name) for name in "ab"]) as batch:
        batch.reset()
        batch.restore(batch[0].snapshot())
        assert batch.reset().obs == ("a playing",) * 2
        assert batch.step([False] * 2).rewards.tolist() == [1, 1]


async def busy(_=None, seconds=0):
    while True:
        await asyncio.sleep(seconds)


@pytest.mark.posix
@pytest.mark.filterwarnings("ignore:.*never awaited")  # If it lands as the coroutine is made.
def test_a_cancel_that_lands_in_the_loops_own_code_is_heard():
    with ChildProxy(Session, timeout=20) as proxy:
        for turn in range(150):
            future = proxy.apply(busy)
            time.sleep(turn % 5 / 2000)
            assert future.cancel() and proxy.call_sync("step", False)[1] == 1


class Acting(Session):
    async def step(self, action):
        await action()
        return await super().step(False)


@pytest.mark.posix
def test_ctrl_c_is_heard_although_it_does_not_wake_the_main_thread():
    async def press():
        await asyncio.sleep(0.2)
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)  # This is the env's own thread.
        await busy()

    async def main():
        with SyncBatch([Acting]) as batch:
            batch.reset()
            with pytest.raises(KeyboardInterrupt):
                batch.step([press])

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with closing(asyncio.new_event_loop()) as loop:
            loop.run_until_complete(main())
    finally:
        signal.signal(signal.SIGINT, previous)


@pytest.mark.posix
@pytest.mark.parametrize("in_a_loop", [False, True])
def test_ctrl_c_ends_the_step_of_async_envs_in_the_caller(in_a_loop):
    async def press(seconds):
        threading.Timer(seconds, os.kill, [os.getpid(), signal.SIGINT]).start()
        await busy()

    def play():
        for turn in range(40):
            batch.reset()
            with pytest.raises(KeyboardInterrupt):
                batch.step([partial(press, 0.002 + turn / 10_000), busy])

    async def main():
        play()

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with SyncBatch([Acting] * 2, on_error="truncate") as batch:
            with closing(asyncio.new_event_loop()) as loop:
                loop.run_until_complete(main()) if in_a_loop else play()
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous)


@pytest.mark.shared_workers
@pytest.mark.parametrize("error", [SystemExit, KeyboardInterrupt])
def test_an_exit_in_a_subtask_ends_only_its_episode(make_batch, error):
    async def tool():
        raise error

    batch = make_batch([Acting] * 3, on_error="truncate")
    batch.reset()
    actions = [lambda: asyncio.gather(tool())] * 2 + [partial(asyncio.sleep, 0)]
    if error is KeyboardInterrupt and batch.envs[0].pid == os.getpid():
        with pytest.raises(KeyboardInterrupt):  # In your own process, it may be a real Ctrl-C.
            batch[0].step(actions[:1])
        assert len(batch.reset().obs) == 3
        return
    step = batch.step(actions)
    assert step.truncated.tolist() == [True, True, False] and len(batch.reset().obs) == 3


def test_a_timeout_that_expires_between_commands_leaves_the_task():
    async def hold(session):
        await session.stack.enter_async_context(asyncio.timeout(0.01))

    with ChildProxy(Session) as proxy:
        proxy.call_sync("reset")
        proxy.apply_sync(hold)
        time.sleep(0.1)
        assert proxy.call_sync("step", False)[1] == 1 or sys.version_info >= (3, 14)
