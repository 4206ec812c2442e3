"""A pool behind a service: no call waits for, or fails with, another."""

import asyncio
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from remoteobj import CallCancelled, CallTimeout, ClosedError, ProxyPool, WorkerDied, lend
from tests.support.objects import Thing, append_line, hang, kill_self
from tests.support.processes import eventually


class Parser(Thing):
    def parse(self, number, fault=None):
        append_line(self.log, number)
        return fault() if fault else number

    def set_value(self, value):
        self.value = value

    def read(self, _=None):
        return self.value

    close = None


@pytest.fixture
def make_pool(closing, tmp_path):
    return lambda size=2, **options: closing(
        ProxyPool(lambda: Parser(tmp_path / "log"), size, **options)
    )


@pytest.mark.parametrize("how", ["block", "await", "poll", "wait for the slow one"])
def test_no_call_sits_behind_a_slow_one(make_pool, tmp_path, how):
    async def main():
        await asyncio.gather(*quick)

    pool = make_pool()
    slow = [pool.call("wait_for", tmp_path / name) for name in ("never", "go")]
    quick = [pool.call("parse", number) for number in range(40)]
    (tmp_path / "go").touch()
    if how == "await":
        asyncio.run(main())
    elif how == "poll":
        assert eventually(lambda: all(future.done() for future in quick))
    elif how != "block":
        while not (tmp_path / "log").exists() or len((tmp_path / "log").read_text().split()) < 40:
            with pytest.raises(TimeoutError):
                slow[0].result(0.1)
    assert [future.result() for future in quick] == list(range(40)) and slow[0].cancel()
    assert sorted(map(int, (tmp_path / "log").read_text().split())) == list(range(40))


def test_calls_make_progress_when_nobody_waits(make_pool, tmp_path):
    futures = list(map(partial(make_pool().call, "parse"), range(20)))
    assert eventually(
        lambda: (tmp_path / "log").exists() and len((tmp_path / "log").read_text().split()) == 20
    )
    assert futures[-1].result() == 19


@pytest.mark.parametrize("threads", [1, 4])
def test_only_the_guilty_fail_and_no_call_runs_twice(make_pool, tmp_path, threads):
    pool, draws = make_pool(3, on_crash="restart", max_restarts=None, timeout=2), random.Random(0)
    faults = {number: partial(time.sleep, draws.random() / 50) for number in range(0, 300, 7)}
    faults |= dict.fromkeys(draws.sample(range(300), 8), kill_self) | {150: hang}

    def serve(numbers):
        futures = {number: pool.call("parse", number, faults.get(number)) for number in numbers}
        return {
            number: type(error) for number, each in futures.items() if (error := each.exception())
        }

    with ThreadPoolExecutor(threads) as clients:
        parts = clients.map(serve, [range(first, 300, threads) for first in range(threads)])
        failed = {number: kind for part in parts for number, kind in part.items()}
    assert failed == {n: WorkerDied for n, each in faults.items() if each is kill_self} | {
        150: CallTimeout
    }
    assert sorted(map(int, (tmp_path / "log").read_text().split())) == list(range(300))


@pytest.mark.parametrize("fault", [kill_self, hang])
def test_a_call_whose_caller_has_left_fails_no_other(make_pool, fault):
    async def main():
        task = asyncio.ensure_future(pool.call("parse", 0, fault))
        others = [pool.call("parse", number) for number in range(1, 5)]
        await asyncio.sleep(0)
        task.cancel()
        return await asyncio.gather(*others)

    pool = make_pool(1, on_crash="restart", timeout=1)
    assert asyncio.run(main()) == [1, 2, 3, 4]


def test_a_call_that_is_moved_does_not_see_a_later_broadcast(make_pool):
    pool = make_pool()
    pool[0].call("sleep", 0.3), pool[1].call("sleep", 0.05)
    earlier = [pool.call("read") for _ in range(6)]
    pool.broadcast("set_value", 1)
    assert [future.result() for future in earlier] == [0] * 6 and pool.call("read").result() == 1


@pytest.mark.smoke
def test_a_lease_keeps_other_calls_off(make_pool, backend):
    pool = make_pool(backend=backend())
    with pool.lease() as first:
        first.call_sync("set_value", 1)
        assert [pool.call("read").result() for _ in range(4)] == [0] * 4
        with pool.lease() as second:
            waiting, cancelled = pool.call("read"), pool.call("parse", 0)
            assert second.pid != first.pid and not waiting.done() and cancelled.cancel()
            for stuck in waiting.result, pool.lease().__enter__:
                with pytest.raises(RuntimeError, match="leased every replica"):
                    stuck()
        assert waiting.result() == 0 and type(cancelled.exception()) is CallCancelled


def test_leases_take_turns_between_tasks_and_threads(make_pool):
    pool = make_pool()

    async def session(number):
        async with pool.lease() as proxy:
            await proxy.call("set_value", number)
            await asyncio.sleep(0.002)
            return await proxy.call("read")

    async def main():
        tasks = [asyncio.create_task(session(number)) for number in range(20)]
        await asyncio.sleep(0)
        tasks.pop(10).cancel(), tasks.pop(0).cancel()
        return await asyncio.gather(*tasks, pool.call("echo", -1))

    def blocking(number):
        with pool.lease() as proxy:
            proxy.call_sync("set_value", number)
            return proxy.call_sync("read")

    assert asyncio.run(main()) == [*range(1, 10), *range(11, 20), -1]
    with ThreadPoolExecutor(5) as threads:
        assert list(threads.map(blocking, range(50))) == list(range(50))


def test_a_lease_gets_the_first_replica_that_is_idle(make_pool, tmp_path):
    pool = make_pool()
    stuck, _ = pool[0].call("wait_for", tmp_path / "never"), pool[1].call("sleep", 0.1)
    with pool.lease() as proxy:
        assert proxy.pid == pool[1].pid and stuck.cancel()


def test_closing_releases_those_who_wait_for_a_lease(make_pool):
    pool = make_pool(1)
    with pool.lease(), ThreadPoolExecutor() as threads:
        waiting, call = threads.submit(pool.lease().__enter__), pool.call("read")
        with pytest.raises(ClosedError, match="dropped 1 command"):
            time.sleep(0.05)
            pool.close()
        assert type(waiting.exception()) is type(call.exception()) is ClosedError


def test_restart_revives_only_the_dead(make_pool, backend):
    pool = make_pool(backend=backend())
    pool.broadcast("set_value", 3)
    living = pool[1].pid
    assert type(pool[0].apply(kill_self).exception()) is WorkerDied
    pool.restart()
    assert pool.broadcast("read") == [3, 3] and pool[1].pid == living
    assert [type(pool.apply(kill_self).exception()) for _ in range(3)] == [WorkerDied] * 3
    pool.restart()
    assert pool.apply(lambda parser, more: parser.value + more, 1).result() == 4


def test_amap_and_abroadcast(make_pool, backend):
    async def numbers():
        for number in range(20):
            yield number
        raise KeyError

    async def main():
        assert await pool.abroadcast("set_value", 2) == [None] * 2
        assert [each async for each in pool.amap("read", "abc")] == [2] * 3
        with pytest.raises(KeyError):
            async for each in pool.amap("echo", numbers()):
                seen.append(each)

    pool, seen = make_pool(backend=backend()), []
    asyncio.run(main())
    assert seen == list(range(20))


def test_a_broadcast_comes_after_calls_that_crash_or_wait_behind_a_lease(make_pool):
    async def lease():
        async with pool.lease():
            pass

    async def main():
        busy = [pool.call("sleep", 0.1), pool.apply(lambda _: time.sleep(0.1) or kill_self())]
        leasing = asyncio.create_task(lease())
        await asyncio.sleep(0)
        early = pool.call("read")
        assert await pool.abroadcast("set_value", 2) == [None] * 2
        assert await early == 0 and type(busy[1].exception()) is WorkerDied
        await leasing

    pool = make_pool(on_crash="restart")
    asyncio.run(main())


def test_who_waits_for_a_lease_runs_the_callbacks_that_are_in_its_way(make_pool):
    pool = make_pool()
    with pool.lease():
        future = pool.apply(lambda _, callback: callback(-1), lend(abs))
        with pool.lease():
            assert future.result() == 1


def test_a_broadcast_waits_for_the_leases_of_others(make_pool):
    async def main():
        async with pool.lease() as replica:
            broadcast = asyncio.ensure_future(pool.abroadcast("set_value", 1))
            await asyncio.sleep(0.2)
            assert await replica.call("read") == 0 and not broadcast.done()
            assert await pool.call("read") == 1
            await asyncio.wait([other_task := asyncio.create_task(blocking())])
            assert "abroadcast" in str(other_task.exception())
        await broadcast
        assert await pool.abroadcast("read") == [1, 1]

    async def blocking():
        pool.broadcast("read")

    pool = make_pool()
    asyncio.run(main())


def test_the_holders_of_leases_can_broadcast(make_pool):
    both_hold = threading.Barrier(2)

    def hold_and_broadcast(number):
        with pool.lease():
            both_hold.wait()
            pool.broadcast("add", number)

    async def through_another_task():
        async with pool.lease():
            return await asyncio.gather(pool.abroadcast("items.copy"))

    pool = make_pool()
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(hold_and_broadcast, range(2)))
    ((first, second),) = asyncio.run(through_another_task())
    assert first == second and sorted(first) == [0, 1]


def test_a_call_to_a_leased_pool_takes_as_many_steps_however_many_wait(make_pool):
    def lines_run_for_a_call():
        lines = []
        sys.settrace(trace := lambda *event: lines.append(event[1]) or trace)
        try:
            futures.append(pool.call("read"))
        finally:
            sys.settrace(None)
        return len(lines)

    pool, futures = make_pool(1), []
    with pool.lease():
        futures += [pool.call("read") for _ in range(10)]
        with_few = min(lines_run_for_a_call() for _ in range(3))
        futures += [pool.call("read") for _ in range(1000)]
        assert min(lines_run_for_a_call() for _ in range(3)) < 2 * with_few
    assert {future.result() for future in futures} == {0}
