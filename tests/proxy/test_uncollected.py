"""Replies and errors that nobody collects take bounded memory, and are never mixed up."""

import gc
import time
import weakref

import pytest

from remoteobj import AsyncBatch, ChildProxy, ProxyPool
from tests.support.envs import Echo
from tests.support.objects import Thing
from tests.support.processes import eventually


def test_any_number_of_queued_calls_can_be_collected(make_proxy):
    proxy = make_proxy(Thing)
    for number in range(3000):
        proxy.call("echo", number)
    assert proxy.call_sync("echo", -1) == proxy.live.echo(-1) == -1
    assert [proxy.result() for _ in range(3000)] == list(range(3000))


@pytest.mark.parametrize(("count", "size"), [(1500, 1), (100, 2**20)])
def test_replies_that_are_passed_over_are_let_go_and_result_says_so(count, size):
    with ChildProxy(Thing) as proxy:
        kept = proxy.call("echo", "first")
        calls = weakref.WeakSet()
        for _ in range(count):
            calls.add(proxy.apply(lambda _: bytes(size))._call)
            proxy.call_sync("echo")
        assert len(calls) < 0.7 * count and kept.result() == "first"
        with pytest.raises(RuntimeError, match="let go"):
            proxy.result()


def test_futures_that_are_collected_out_of_order_leave_result_working():
    with ChildProxy(Thing) as proxy:
        futures = []
        for number in range(1200):
            futures.append(proxy.call("echo", number))
            proxy.call_sync("echo")
        assert [future.result() for future in reversed(futures)] == list(range(1200))[::-1]
        proxy.call("echo", "next")
        assert proxy.result() == "next"


def test_the_failure_of_a_dropped_future_is_logged_soon(caplog):
    with ChildProxy(Thing) as proxy, ProxyPool(Thing, 1) as pool:
        held = proxy.call("fail", KeyError("held"))
        proxy.call("fail", KeyError("passed over"))
        proxy.call_sync("echo")
        pool.call("fail", KeyError("in a pool"))
        pool.call("echo").result()
        assert len(caplog.records) == 2 and "held" not in caplog.text
        del held
        assert "held" in caplog.text
        proxy.call("fail", KeyError("never waited for"))
        assert eventually(
            lambda: proxy.call("echo") and not time.sleep(0.1) and "never waited" in caplog.text
        )


class Hungry(Echo):
    """Notes the locals of its failed calls."""

    def __init__(self):
        super().__init__()
        gc.disable()
        self.locals = weakref.WeakSet()

    def fail(self):
        self.locals.add(big := Thing())
        try:
            raise KeyError(big.value)
        except KeyError as error:
            raise MemoryError from error

    async def fail_later(self):
        self.fail()

    def step(self, action):
        self.fail()

    def count(self):
        return len(self.locals)


def test_a_failed_command_frees_its_locals_at_once():
    with ChildProxy(Hungry) as proxy, AsyncBatch([Hungry]) as batch:
        batch.reset()
        for target in proxy, batch.envs[0]:
            for method in "fail", "fail_later":
                error = target.call(method).exception()
                assert type(error) is MemoryError and "KeyError" in str(error.__cause__)
                assert target.call_sync("count") == 0
        with pytest.raises(MemoryError):
            batch.step([0])
        assert batch.call("count") == [0]
