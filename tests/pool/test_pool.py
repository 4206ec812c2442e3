import asyncio
import itertools
import os
import re

import pytest

from remoteobj import CallTimeout, ChildProxy, ClosedError, ProxyPool, WorkerDied
from remoteobj._system.cores import usable_cores
from tests.support.objects import SIGKILL, Thing, kill_self
from tests.support.processes import eventually, is_gone


class Model(Thing):
    scale = 1

    def set_scale(self, scale):
        self.scale = scale[0] * 1
        return os.getpid()

    def predict(self, number):
        return kill_self() if number is None else self.scale * 12 // number


@pytest.mark.smoke
def test_calls_maps_and_broadcasts(backend, tmp_path):
    with ProxyPool(lambda: Model(tmp_path / "log"), 2, backend=backend()) as pool:
        assert pool.broadcast("set_scale", [2]) == [replica.pid for replica in pool]
        assert len(pool) == 2 and repr(pool) == "<ProxyPool of 2 Model: 2 running>"

        busy = pool[0].call("wait_for", tmp_path / "go")
        assert [pool.call("add", index).result() for index in range(3)] == [1, 2, 3]
        (tmp_path / "go").touch()
        assert busy.result() is None and pool[-1].live.items == [0, 1, 2]

        taken = itertools.count(1)
        results = pool.map("predict", taken)
        assert list(itertools.islice(results, 4)) == [24, 12, 8, 6] and next(taken) <= 4 + 8 + 1
        for items in [1, 2, 0, 3], (1 // n and m for n, m in [(1, 1), (1, 2), (0, 0)]):
            seen = []
            with pytest.raises(ZeroDivisionError):
                seen.extend(pool.map("predict", items))
            assert seen == [24, 12]
        with pytest.raises(TypeError, match="close the pool"):
            pool[0].close()
    assert (tmp_path / "log").read_text() == "closed\n" * 2
    with pytest.raises(ClosedError):
        pool.map("predict", [1])


def test_a_restarted_replica_gets_the_last_good_broadcast(backend):
    with ProxyPool(Model, 2, backend=backend(), on_crash="restart") as pool:
        pool.broadcast("set_scale", scale := [3])
        scale[0] = 99
        with pytest.raises(TypeError):
            pool.broadcast("set_scale", None)
        with pytest.raises(WorkerDied, match="replica"):
            pool.call("predict", None).result()
        assert pool.broadcast("predict", 1) == [36, 36]
        pool[0].restart()
        assert pool[0].live.scale == 3


def test_a_pool_goes_on_without_a_dead_replica(caplog):
    async def main():
        async with ProxyPool(Model, 2) as pool:
            threads = pool[0].apply_sync(lambda _: os.environ["OPENBLAS_NUM_THREADS"])
            assert int(threads) == max(1, usable_cores() // 2)
            os.kill(pool[0].pid, SIGKILL)
            assert eventually(lambda: not pool[0].alive)
            assert await asyncio.gather(*[pool.call("predict", 2) for _ in range(4)]) == [6] * 4
            for number in None, 1:
                with pytest.raises(WorkerDied):
                    await pool.call("predict", number)

    asyncio.run(main())
    assert re.search("replica 0 .* while idle", caplog.text)


@pytest.mark.parametrize("size", [0, -1, 1.5, True, "2", None])
def test_a_bad_size_is_refused(size):
    with pytest.raises(ValueError, match="size must be"):
        ProxyPool(Model, size)


def test_a_proxy_restarts_after_the_lost_command_raises(backend, caplog):
    options = {"on_crash": "restart", "max_restarts": 2}
    with ChildProxy(Model, backend=backend(), **options) as proxy:
        proxy.set_sync("scale", 5)
        for crashes in 2, 3:
            for _ in range(crashes):
                with pytest.raises(WorkerDied, match=r"during predict\(\)"):
                    proxy.call_sync("predict", None)
            if crashes == 2:
                assert proxy.call_sync("predict", 1) == 12
        with pytest.raises(WorkerDied, match="max_restarts=2"):
            proxy.call_sync("predict", 1)
        proxy.restart()
        assert proxy.alive
    assert caplog.text.count("restarting a worker") == 4


def test_a_death_while_idle_or_a_timeout_costs_no_later_command():
    with ChildProxy(Model, on_crash="restart", timeout=1) as proxy:
        os.kill(pid := proxy.pid, SIGKILL)
        assert eventually(lambda: is_gone(pid) and "running" not in repr(proxy))
        assert proxy.call_sync("predict", 1) == 12
        with pytest.raises(CallTimeout):
            proxy.call_sync("sleep", 100)
        assert proxy.pid not in (None, pid) and proxy.call_sync("predict", 1) == 12
