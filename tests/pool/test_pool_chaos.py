"""A pool's calls under timeouts, kills and failing factories."""

import os
import random
import signal
import time
from collections import Counter
from contextlib import suppress

import pytest

from remoteobj import CallTimeout, ProxyPool, WorkerDied
from tests.support.objects import SIGKILL, Thing, append_line, kill_self

pytestmark = pytest.mark.posix

LIMIT = 0.05


def added(pool):
    return sorted(number for items in pool.broadcast("items.copy") for number in items)


class Job:
    def __init__(self, log):
        self.log = log

    def run(self, name, seconds):
        append_line(self.log, name)
        if name != -1:  # That is a broadcast.
            append_line(f"{self.log}.pids", os.getpid())
        time.sleep(seconds)
        return name


@pytest.mark.matrix
@pytest.mark.timeout(120)
@pytest.mark.parametrize(("seed", "recycle_after"), [(0, 11), (1, None), (2, 3), (3, None)])
def test_no_call_runs_twice_and_none_that_ran_is_said_not_to_have(seed, recycle_after, tmp_path):
    draws, futures = random.Random(seed), {}
    options = {"on_crash": "restart", "max_restarts": None, "recycle_after": recycle_after}
    with ProxyPool(lambda: Job(tmp_path / "log"), 3, **options) as pool:
        limited = pool.with_options(timeout=LIMIT)
        for first in range(0, 600, 30):
            pids = [replica.pid for replica in pool]
            for number in range(first, first + 30):
                is_close = draws.random() < 0.2
                seconds = LIMIT + draws.uniform(-0.001, 0.001) if is_close else 0
                futures[number] = limited.call("run", number, seconds)
            if draws.random() < 0.5 and all(replica.alive for replica in pool):
                with suppress(ProcessLookupError):
                    os.kill(draws.choice(pids), SIGKILL)
            for number in range(first, first + 30):
                futures[number].exception()
        assert pool.broadcast("run", -1, 0) == [-1] * 3
    runs = Counter(map(int, (tmp_path / "log").read_text().split()))
    for number, future in futures.items():
        error = future.exception()
        if error is None:
            assert (future.result(), runs[number]) == (number, 1)
        else:
            assert type(error) in (CallTimeout, WorkerDied)
            assert runs[number] <= (0 if " before run()" in str(error) else 1)
    assert sum(future.exception() is None for future in futures.values()) > 400
    calls_by_pid = Counter((tmp_path / "log.pids").read_text().split())
    assert recycle_after in (None, max(calls_by_pid.values()))


def test_a_worker_that_is_slow_to_die_begins_nothing_more(tmp_path):
    def build():
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGVTALRM])
        return Job(tmp_path / "log")

    with ProxyPool(build, 1, on_crash="restart") as pool:
        overdue = pool.with_options(timeout=0.2).call("run", "a", 0.9)
        behind = [pool.call("run", name, 0.3) for name in "bc"]
        assert type(overdue.exception()) is CallTimeout
        assert [future.result() for future in behind] == ["b", "c"]
    assert (tmp_path / "log").read_text().split() == ["a", "b", "c"]


def test_a_reply_that_is_slow_to_unpickle_cancels_no_other_call():
    class SlowToLoad:
        def __reduce__(self):
            return time.sleep, (1.2,)

    with ProxyPool(Thing, 2) as pool:
        for replica, first, second in (pool[0], 0.5, 1.5), (pool[1], 0.2, 0):
            replica.apply(lambda _, seconds: time.sleep(seconds) or SlowToLoad(), first)
            replica.call("sleep", second)
        futures = [pool.call("add", number) for number in range(4)]
        assert [future.exception() for future in futures] == [None] * 4
        assert added(pool) == [0, 1, 2, 3]


def test_a_call_that_is_reached_as_it_is_withdrawn_runs_once(monkeypatch):
    def withdraw_too_late(self, call_id):
        with self.requesting(call_id + 2**63):
            return False

    monkeypatch.setattr("remoteobj._host.cancels.CancelWriter.withdraw", withdraw_too_late)
    with ProxyPool(Thing, 2) as pool:
        pool[0].call("sleep", 0.5), pool[1].call("sleep", 0.1)
        for future in [pool.call("add", number) for number in range(6)]:
            future.result()
        assert added(pool) == list(range(6))


def test_calls_fail_after_a_few_starts_that_fail_and_the_pool_recovers(tmp_path):
    def build():
        append_line(tmp_path / "starts", "start")
        return Thing((tmp_path / "weights").read_text())

    (tmp_path / "weights").touch()
    with ProxyPool(build, 1, on_crash="restart", max_restarts=None) as pool:
        (tmp_path / "weights").unlink()
        crash = pool.apply(lambda _: time.sleep(0.2) or kill_self())
        for future in [pool.call("echo") for _ in range(50)]:
            with pytest.raises(WorkerDied, match="start-up raised FileNotFoundError"):
                future.result()
        assert crash.exception() and len((tmp_path / "starts").read_text().split()) <= 5
        (tmp_path / "weights").touch()
        assert pool.call("echo", 1).result() == 1
