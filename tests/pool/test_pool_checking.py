"""A pool that checks items which may raise, crash or hang: `return_exceptions`, `as_completed`."""

import asyncio
import gc
import itertools
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from remoteobj import (
    CallCancelled,
    CallTimeout,
    ChildProxy,
    ClosedError,
    LocalProxy,
    ProxyPool,
    SerializationError,
    WorkerDied,
    as_completed,
    lend,
)
from tests.support.objects import Thing, append_line, hang, kill_self, raise_, segfault


class Checker(Thing):
    def check(self, item):
        if callable(item):
            return item()
        if self.log:
            append_line(self.log, item)
        return item + self.value

    def set_value(self, value):
        self.value = value

    close = None


def kinds(outcomes):
    return [type(each) if isinstance(each, Exception) else each for each in outcomes]


def check_all(pool, items):
    return kinds(pool.map("check", items, return_exceptions=True))


def acheck_all(pool, items):
    async def main():
        return [each async for each in pool.amap("check", items, return_exceptions=True)]

    return kinds(asyncio.run(main()))


@pytest.mark.matrix
@pytest.mark.parametrize("options", [{}, {"on_crash": "restart"}, {"recycle_after": 70}])
def test_fifteen_bad_items_in_a_row_fail_no_other(options, tmp_path):
    items, expected = list(range(1000)), list(range(1000))
    items[500:515] = [kill_self] * 7 + [hang] + [segfault] * 6 + [hang]
    expected[500:515] = [WorkerDied] * 7 + [CallTimeout] + [WorkerDied] * 6 + [CallTimeout]
    with ProxyPool(lambda: Checker(tmp_path / "log"), 2, timeout=2, **options) as pool:
        assert check_all(pool, items) == expected
    ran = sorted(map(int, (tmp_path / "log").read_text().split()))
    assert ran == [*range(500), *range(515, 1000)]


@pytest.mark.smoke
@pytest.mark.parametrize("check", [check_all, acheck_all])
def test_each_kind_of_error_takes_its_items_place(backend, check, caplog):
    stop = partial(raise_, StopIteration())
    items = [1, "text", threading.Lock(), 2, kill_self, 3, stop, threading.Lock, kill_self]
    with ProxyPool(Checker, 1, backend=backend()) as pool:
        pool.broadcast("set_value", 10)
        assert check(pool, items) == [
            *(11, TypeError, SerializationError, 12, WorkerDied, 13),
            *(StopIteration, SerializationError, WorkerDied),
        ]
        assert pool[0].alive and pool.call("check", 4).result() == 14
    assert caplog.text.count("restarting a worker: replica 0") == 2
    assert "nobody collected" not in caplog.text and "restart()" not in caplog.text


def test_other_calls_keep_their_own_rules_for_crashes():
    with ProxyPool(Checker, 1, on_crash="restart", max_restarts=1) as pool:
        assert check_all(pool, [kill_self] * 3) == [WorkerDied] * 3
        assert type(pool.apply(kill_self).exception()) is WorkerDied
        assert check_all(pool, [kill_self]) == [WorkerDied]
        assert type(pool.apply(kill_self).exception()) is WorkerDied
        with pytest.raises(WorkerDied, match=r"before check\(\).* restart\(\)"):
            check_all(pool, [1])
        pool.restart()
        assert check_all(pool, [1]) == [1]


@pytest.mark.matrix
@pytest.mark.parametrize("options", [{}, {"on_crash": "restart", "max_restarts": None}])
def test_a_factory_that_fails_is_not_blamed_on_the_items(options, tmp_path):
    (weights := tmp_path / "weights").touch()
    with ProxyPool(lambda: Checker(weights.read_text()), 1, **options) as pool:
        weights.unlink()
        outcomes = pool.map("check", [1, kill_self, 2, 3], return_exceptions=True)
        assert kinds(itertools.islice(outcomes, 2)) == [1, WorkerDied]
        with pytest.raises(WorkerDied, match="start-up raised FileNotFoundError"):
            next(outcomes)


def test_the_window_stays_bounded_and_the_sources_error_is_raised():
    def source():
        yield from [1, "text"]
        raise KeyError

    with ProxyPool(Checker, 2) as pool:
        taken = itertools.count()
        outcomes = pool.map("check", map(str, taken), return_exceptions=True)
        assert kinds(itertools.islice(outcomes, 20)) == [TypeError] * 20
        assert next(taken) <= 20 + 8
        seen = []
        with pytest.raises(KeyError):
            seen.extend(pool.map("check", source(), return_exceptions=True))
        assert kinds(seen) == [1, TypeError]
        with pytest.raises(TypeError, match="return_exceptions must be True or False"):
            pool.map("check", [], return_exceptions="no")
    with pytest.raises(ClosedError):
        list(outcomes)


@pytest.mark.posix
def test_an_item_that_ignores_its_soft_timeout_is_killed():
    def stubborn():
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])
        hang()

    with ProxyPool(Checker, 1, soft_timeout=0.5) as pool:
        gentle, stuck, good = pool.map("check", [hang, stubborn, 1], return_exceptions=True)
    assert (gentle.killed, stuck.killed, good) == (False, True, 1)
    assert "within 0.5 s and was killed" in str(stuck)


@pytest.mark.smoke
def test_as_completed_gives_each_future_once_as_it_ends(backend, tmp_path):
    with ChildProxy(Thing, backend=backend()) as slow, ProxyPool(Thing, 1) as pool:
        last = slow.call("wait_for", tmp_path / "go", "last")
        local = LocalProxy(Thing).call("echo", "local")
        failing = pool.call("fail", KeyError())
        futures = as_completed(iter([last, local, failing, local]))
        assert [next(futures), next(futures)] == [local, failing] and not last.done()
        (tmp_path / "go").touch()
        assert list(futures) == [last] and slow.result() == "last"
        assert type(failing.exception()) is KeyError
    assert list(as_completed([])) == []


def test_as_completed_times_out_and_the_futures_can_still_be_collected(tmp_path):
    with ProxyPool(Thing, 2) as pool:
        slow, quick = pool.call("wait_for", tmp_path / "go", 1), pool.call("echo", 2)
        quick.result()
        for timeout in 0, 0.05:
            futures = as_completed([slow, quick], timeout)
            assert next(futures) is quick
            with pytest.raises(TimeoutError, match=r"1 \(of 2\) futures unfinished"):
                next(futures)
        (tmp_path / "go").touch()
        assert [future.result() for future in as_completed([slow], timeout=30)] == [1]


def test_as_completed_goes_on_after_crashes_hangs_callbacks_and_cancels():
    with ProxyPool(Checker, 2, timeout=1, on_crash="restart") as pool:
        items = [hang, kill_self, lend(lambda: 7), *range(50)]
        futures = [pool.call("check", item) for item in items]
        done = list(as_completed(futures))
        assert len(done) == len(set(done)) == 53
        outcomes = [future.exception() or future.result() for future in futures]
        assert kinds(outcomes) == [CallTimeout, WorkerDied, 7, *range(50)]

        stuck = pool.with_options(timeout=None).call("check", hang)
        with ThreadPoolExecutor() as threads:
            threads.submit(lambda: time.sleep(0.05) or stuck.cancel())
            assert [type(each.exception()) for each in as_completed([stuck])] == [CallCancelled]


def test_as_completed_lets_go_of_what_it_has_given():
    with ProxyPool(Thing, 1) as pool:
        futures = as_completed([pool.call("echo", number) for number in range(3)])
        given = weakref.ref(next(futures))
        gc.collect()
        assert given() is None and len(list(futures)) == 2


def test_as_completed_refuses_bad_input_at_once():
    with pytest.raises(TypeError, match=r"as_completed\(\) takes remoteobj futures, not 0"):
        as_completed(itertools.count())
    with pytest.raises(TypeError, match="timeout must be a number"):
        as_completed([], timeout="1")
