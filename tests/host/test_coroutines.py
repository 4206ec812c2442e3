import asyncio

import pytest

from remoteobj import ChildProxy, ClosedError, LocalProxy
from tests.support.processes import eventually


class Service:
    def __init__(self, folder=None):
        self.folder, self.order, self.loop = folder, [], None

    @classmethod
    async def connect(cls, folder):
        self = cls(folder)
        self.loop = asyncio.get_running_loop()
        return self

    async def work(self, name, seconds=0):
        await asyncio.sleep(seconds)
        self.order.append(name)
        return asyncio.get_running_loop() is self.loop

    async def fail(self, error):
        raise error

    async def start_heartbeat(self):
        async def beat():
            await asyncio.sleep(0.05)
            (self.folder / "beat").touch()
            try:
                await asyncio.sleep(1000)
            finally:
                (self.folder / "stopped").touch()

        self.task = asyncio.create_task(beat())

    def runs_its_own_loop(self):
        return asyncio.run(asyncio.sleep(0, "fine"))

    async def close(self):
        await asyncio.sleep(0)
        if self.folder:
            (self.folder / "closed").write_text(str(asyncio.get_running_loop() is self.loop))


@pytest.mark.smoke
def test_coroutines_run_in_order_on_one_loop(backend, tmp_path):
    with ChildProxy(lambda: Service.connect(tmp_path), backend=backend()) as proxy:
        futures = [proxy.call("work", "slow", 0.05), proxy.call("work", "fast")]
        assert [future.result() for future in futures] == [True, True]
        assert proxy.get_sync("order") == ["slow", "fast"]
        for error, kind in (KeyError("x"), KeyError), (SystemExit(3), Exception):
            with pytest.raises(kind):
                proxy.call_sync("fail", error)
        with pytest.raises(Exception, match="CancelledError"):
            proxy.call_sync("fail", asyncio.CancelledError())
        assert proxy.call_sync("runs_its_own_loop") == "fine"
        assert proxy.apply_sync(Service.work, "applied") is True
    assert (tmp_path / "closed").read_text() == "True"


def test_tasks_go_on_between_commands_and_end_at_close(tmp_path):
    with ChildProxy(lambda: Service(tmp_path)) as proxy:
        proxy.call_sync("start_heartbeat")
        assert eventually((tmp_path / "beat").exists)
    assert (tmp_path / "stopped").exists()


def test_closing_interrupts_a_coroutine_that_never_ends(tmp_path):
    with ChildProxy(lambda: Service.connect(tmp_path)) as proxy:
        proxy.call("work", "endless", 1000)
        with pytest.raises(ClosedError, match="dropped 1 command"):
            proxy.close(timeout=1)
    assert (tmp_path / "closed").read_text() == "True"


def test_a_local_call_returns_the_coroutine(tmp_path):
    async def main():
        with LocalProxy(lambda: Service.connect(tmp_path)) as proxy:
            assert await proxy.call_sync("work", "ours") is False
            assert await proxy.live.work("its own") is True

    asyncio.run(main())
    assert (tmp_path / "closed").read_text() == "True"
