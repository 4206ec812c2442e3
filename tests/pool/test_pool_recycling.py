"""A pool's `recycle_after`."""

import asyncio
import os
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from remoteobj import ClosedError, ProxyPool, WorkerDied
from tests.support.objects import Thing, hang, kill_self
from tests.support.processes import eventually, is_gone


class Counting(Thing):
    def count(self, seconds=0):
        """Return its process, how many of these calls that has had, and its settings."""
        time.sleep(seconds)
        self.value += 1
        return os.getpid(), self.value, self.items

    def numbers(self):
        yield from range(10)

    def __enter__(self):
        return None

    def __exit__(self, *exception):
        return None


def counts(results):
    return [count for _, count, _ in results]


@pytest.mark.smoke
def test_a_replica_is_replaced_after_exactly_n_calls_and_keeps_its_settings(backend, tmp_path):
    log = tmp_path / "log"
    with ProxyPool(lambda: Counting(log), 1, backend=backend(), recycle_after=3) as pool:
        first = pool[0].pid
        pool.broadcast("add", "a")
        assert pool.call("count").result() == (first, 1, ["a"])
        assert type(pool.call("fail", KeyError()).exception()) is KeyError
        assert pool[0].call_sync("echo", 1) == 1  # Neither this nor a broadcast counts.
        assert pool.apply(Counting.count).result() == (first, 2, ["a"])

        pool.broadcast("add", "b")
        second = pool[0].pid
        assert second != first and eventually(lambda: is_gone(first))
        assert list(pool.map("count", [0] * 3)) == [(second, n, ["a", "b"]) for n in (1, 2, 3)]
        assert pool[0].pid == pool.call("count").result()[0] != second
    assert log.read_text() == "closed\n" * 3


@pytest.mark.parametrize("how", ["queued", "threads", "asyncio"])
def test_the_count_is_exact_though_calls_queue_and_move(how, caplog):
    async def gather():
        return await asyncio.gather(*[pool.call("count", each) for each in seconds])

    seconds = [0.05 * (number % 9 == 0) for number in range(43)]
    with ProxyPool(Counting, 2, recycle_after=8) as pool:
        if how == "queued":
            results = [each.result() for each in [pool.call("count", each) for each in seconds]]
        elif how == "threads":
            with ThreadPoolExecutor(6) as threads:
                results = list(threads.map(lambda each: pool.call("count", each).result(), seconds))
        else:
            results = asyncio.run(gather())
        living = {replica.pid for replica in pool}
    calls = Counter(pid for pid, _, _ in results)
    assert {calls[pid] for pid in calls.keys() - living} == {8}
    assert all(calls[pid] < 8 for pid in living) and not caplog.text


def test_a_lease_gets_a_replica_that_lasts_with_its_streams():
    with ProxyPool(Counting, 1, recycle_after=1) as pool:
        before = pool.call("count", 0.05)
        with pool.lease() as replica:
            waiting, numbers = pool.call("count"), replica.stream("numbers")
            results = [replica.call_sync("count") for _ in numbers]
        assert counts(results) == list(range(1, 11))
        assert before.result()[0] != results[0][0] == waiting.result()[0]


@pytest.mark.parametrize("is_busy", [False, True])
def test_streams_references_and_blocks_outside_a_lease_end_with_an_error(is_busy, tmp_path):
    with ProxyPool(Counting, 1, recycle_after=1) as pool:
        numbers, inner = pool[0].stream("numbers"), pool[0].ref_sync("items.copy")
        unused = pool[0].stream("numbers")
        assert next(numbers) == next(unused) == 0
        with pytest.raises(ClosedError, match="replaced inside"), pool[0].live:
            # The last call waits, or the replica could be recycled before `own` is sent.
            last = pool.apply(lambda _: eventually((tmp_path / "sent").exists))
            own = pool[0].call("sleep", 0.3 * is_busy, "finished")
            (tmp_path / "sent").touch()
            last.result()
            if not is_busy:
                own.result()
            unused.close()
            for use in numbers.__next__, lambda: inner.call_sync("copy"):
                with pytest.raises(ClosedError, match="reference ended"):
                    use()
            pool[0].live.add("half a transaction")
        assert own.result() == "finished" and pool[0].get_sync("items") == []


def test_a_cancelled_call_that_is_stuck_does_not_hold_up_the_recycling(tmp_path):
    def ignore_interrupts(_):
        while True:
            try:
                (tmp_path / "started").touch()
                hang()
            except KeyboardInterrupt:
                pass

    with ProxyPool(Counting, 1, recycle_after=1) as pool:
        stuck = pool.apply(ignore_interrupts)
        assert eventually((tmp_path / "started").exists) and stuck.cancel()
        assert pool.call("count").result()[1] == 1


def test_recycling_is_no_restart_and_a_restart_begins_a_new_count():
    with ProxyPool(Counting, 1, recycle_after=2, on_crash="restart", max_restarts=1) as pool:
        assert counts(pool.map("count", [0] * 4)) == [1, 2, 1, 2]
        crash, behind = pool.apply(kill_self), [pool.call("count") for _ in range(3)]
        assert type(crash.exception()) is WorkerDied
        assert sorted(counts(each.result() for each in behind)) == [1, 1, 2]
        pool[0].restart()
        assert counts(pool.map("count", [0] * 3)) == [1, 2, 1]


def test_closing_finishes_the_calls_that_wait_for_new_replicas(tmp_path):
    with ProxyPool(lambda: Counting(tmp_path / "log"), 2, recycle_after=1) as pool:
        futures = [pool.call("count") for _ in range(6)]
    pids = {future.result()[0] for future in futures}
    assert len(pids) == 6 and eventually(lambda: all(map(is_gone, pids)))
    assert len((tmp_path / "log").read_text().split()) >= 6


def test_a_replica_that_cannot_be_built_again_is_reported(tmp_path, caplog):
    (weights := tmp_path / "weights").touch()
    with ProxyPool(lambda: Counting(weights.read_text()), 1, recycle_after=1) as pool:
        weights.unlink()
        futures = [pool.call("count") for _ in range(3)]
        assert futures[0].result()[1] == 1
        for future in futures[1:]:
            with pytest.raises(WorkerDied, match="start-up raised FileNotFoundError"):
                future.result()
        assert caplog.text.count("the pool goes on without it") == 1
        weights.touch()
        pool.restart()
        assert counts(pool.map("count", [0, 0])) == [1, 1]


@pytest.mark.parametrize("calls", [0, -1, 1.5, True, "2"])
def test_a_bad_number_is_refused(calls):
    with pytest.raises(ValueError, match="recycle_after must be 1 or more calls"):
        ProxyPool(Counting, 1, recycle_after=calls)
