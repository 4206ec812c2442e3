"""`soft_timeout`, `cancel_with_task` and `with_options`; and what is left when a task leaves."""

import asyncio
import gc
import os
import pickle
import signal
import subprocess
import weakref
from contextlib import suppress

import numpy as np
import pytest

from remoteobj import CallCancelled, CallTimeout, ChildProxy, LocalProxy, ProxyPool, WorkerDied
from tests.support.objects import Thing, hang, wait_for
from tests.support.processes import eventually, is_gone


class Loaded(Thing):
    """Building it imports this module, which then takes no time from a command."""


async def hang_awaiting(_):
    await asyncio.sleep(1000)


def swallow_interrupts(_):
    while True:
        with suppress(KeyboardInterrupt):
            hang()


@pytest.mark.parametrize(
    "kind", [ChildProxy, lambda *args, **options: ProxyPool(*args, 1, **options)]
)
@pytest.mark.parametrize("work", [hang, hang_awaiting])
def test_a_soft_timeout_leaves_the_object(kind, work):
    async def main():
        await proxy.apply(work)

    with kind(Loaded, soft_timeout=0.3) as proxy:
        proxy.with_options(soft_timeout=None).call("add", 1).result()
        stuck, behind = proxy.apply(work), proxy.call("add", 2)
        assert behind.result() == 2
        assert type(error := stuck.exception()) is CallTimeout and work.__name__ in str(
            error.__cause__
        )
        with pytest.raises(CallTimeout, match="soft_timeout of 0.3 s"):
            asyncio.run(main())


@pytest.mark.posix
def test_a_soft_timeout_interrupts_the_commands_own_processes_only(tmp_path):
    def start_server(thing):
        thing.server = subprocess.Popen(["sleep", "100"])
        return thing.server.pid

    with ChildProxy(Thing, timeout=30) as proxy:
        server = proxy.apply_sync(start_server)
        with pytest.raises(CallTimeout, match="lives on"):
            command = f"echo $$ > {tmp_path}/pid; sleep 100; sleep 100"
            proxy.with_options(soft_timeout=0.5).apply_sync(lambda _: os.system(command))
        assert is_gone(int((tmp_path / "pid").read_text())) and not is_gone(server)
        proxy.apply_sync(lambda thing: (thing.server.kill(), thing.server.wait()))


def test_a_command_that_does_not_stop_is_killed_by_timeout_or_else_left_behind():
    with ChildProxy(Loaded, soft_timeout=0.2) as proxy:
        with pytest.raises(CallTimeout, match="killed") as hard:
            proxy.with_options(timeout=0.6).apply_sync(swallow_interrupts)
        proxy.restart()
        with pytest.raises(CallTimeout, match="ignored the interrupt") as soft:
            proxy.apply_sync(swallow_interrupts)
        for error, killed in (hard.value, True), (soft.value, False):
            copy = pickle.loads(pickle.dumps(error))
            assert (error.killed, copy.killed, str(copy)) == (killed, killed, str(error))
        os.kill(proxy.pid, getattr(signal, "SIGKILL", 9))
        with pytest.raises(WorkerDied):
            proxy.hasattr_sync("anything")


@pytest.mark.smoke
def test_a_view_has_its_own_limits_and_passes_them_on(backend):
    with ChildProxy(lambda: [Thing()], timeout=1, backend=backend()) as proxy:
        patient = proxy.with_options(timeout=None)
        assert patient.live[0].sleep(1.2, "done") == "done" and patient.pid == proxy.pid
        with pytest.raises(CallTimeout, match="within 0.3 s"):
            patient.with_options(timeout=0.3).live[0].sleep(1000)


def test_bad_limits_are_refused():
    with ChildProxy(Thing) as proxy, LocalProxy(Thing) as local:
        for options in {"soft_timeout": 0}, {"timeout": "1"}, {"cancel_with_task": "yes"}:
            with pytest.raises((TypeError, ValueError), match=next(iter(options))):
                proxy.with_options(**options)
        with pytest.raises(ValueError, match="your own process"):
            local.with_options(timeout=1)
        assert local.with_options(timeout=None, cancel_with_task=True).call_sync("echo", 1) == 1


@pytest.mark.parametrize(
    "kind", [ChildProxy, lambda *args, **options: ProxyPool(*args, 1, **options)]
)
def test_a_command_is_cancelled_with_its_task(kind):
    async def main():
        futures = [proxy.apply(hang), proxy.call("add", 1)]
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*futures[::-1]), 0.2)
        assert [type(future.exception()) for future in futures] == [CallCancelled] * 2
        return await proxy.call("add", 2)

    with kind(Thing, cancel_with_task=True) as proxy:
        assert asyncio.run(main()) == 1


def test_the_reply_of_a_cancelled_wait_goes_with_its_future(tmp_path, caplog):
    async def leave(future):
        with suppress(TimeoutError):
            await asyncio.wait_for(future, 0.01)

    with ChildProxy(Thing) as proxy:
        kept = proxy.call("wait_for", tmp_path / "go", np.zeros(3))
        asyncio.run(leave(kept))
        asyncio.run(leave(proxy.call("fail", KeyError("unheard"))))
        gc.collect()
        (tmp_path / "go").touch()
        proxy.call_sync("echo")
        assert "unheard" in caplog.text
        reply = weakref.ref(kept.result())
        del kept
        gc.collect()
        assert reply() is None
        with pytest.raises(RuntimeError, match="nothing to collect"):
            proxy.result()


@pytest.mark.smoke
@pytest.mark.parametrize("is_waiting", [False, True])
def test_an_abandoned_async_loop_closes_its_generator_at_once(tmp_path, is_waiting):
    class Tokens:
        def tokens(self):
            try:
                yield 1
                wait_for(tmp_path / "never")
            finally:
                (tmp_path / "closed").touch()

    async def read(started):
        async for _ in proxy.stream("tokens"):
            started.set()
            await asyncio.sleep(0 if is_waiting else 1000)

    async def main():
        task = asyncio.create_task(read(started := asyncio.Event()))
        await started.wait()
        await asyncio.sleep(0.05)
        task.cancel()
        try:
            await task
        except asyncio.CancelledError:  # While its traceback still holds the task's frames.
            return eventually((tmp_path / "closed").exists)

    with ChildProxy(Tokens) as proxy:
        assert asyncio.run(main())
